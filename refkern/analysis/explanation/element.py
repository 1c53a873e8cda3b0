"""Derive one element of a node's output from the kernel calls that its adapter makes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from refkern.analysis.explanation import activations, formulas, integer_steps, reductions
from refkern.analysis.explanation.derivation import Derivation, Scalar, Step, format_value
from refkern.analysis.explanation.integer_kernels import derive_integer_kernel
from refkern.analysis.explanation.recording import Index, bind_arguments, record_calls
from refkern.analysis.explanation.source import Source
from refkern.analysis.numerics.quantized import KnownRule, iter_known_rules
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.execution.float_equivalent import FloatEquivalent
from refkern.execution.format import strip_release
from refkern.execution.registry import Function
from refkern.ir.graph import Value, is_float_array
from refkern.ir.quantization import Quantization
from refkern.ir.traits import LINEAR, OpCategory
from refkern_kernels import (
    activation,
    convolution,
    elementwise,
    normalization,
    pooling,
    probability,
    products,
    reduction,
)
from refkern_kernels._arrays import Array
from refkern_kernels._backend.contraction import multiply_matrices
from refkern_kernels._backend.observation import Call
from refkern_kernels.bounded import Bounded
from refkern_kernels.output_stage import Store

_PRODUCT_KERNELS = (*integer_steps.STAGED_KERNELS, products.matmul, multiply_matrices)
_DERIVATIONS: dict[Function, Callable[[Derivation, Call], None]] = {
    convolution.conv: reductions.derive_conv,
    convolution.conv_transpose: reductions.derive_conv_transpose,
    products.dense: reductions.derive_dense,
    multiply_matrices: reductions.derive_matmul,
    pooling.max_pool: reductions.derive_pool,
    pooling.sum_pool: reductions.derive_pool,
    reduction.mean: reductions.derive_mean,
    normalization.batch_norm: formulas.derive_batch_norm,
    activation.prelu: formulas.derive_prelu,
    probability.softmax: formulas.derive_softmax,
    probability.log_softmax: formulas.derive_softmax,
}


@dataclass
class RuntimeResult:
    """The value that some runtimes give, and their integer steps. The field names are JSON keys."""

    runtimes: list[str]
    rule: str
    value: Scalar
    steps: list[Step]


@dataclass
class ElementExplanation:
    derivation: Derivation | None = None  # None if there is no derivation for the op.
    unrounded: float | None = None  # The result of a quantized op before rounding, in units of its scale.
    runtime_results: list[RuntimeResult] = field(default_factory=list)
    error_bound: float | None = None


def derive_element(
    policy: TolerancePolicy, executor: NodeExecutor, operands: Sequence[Value], y: Array, index: Index
) -> ElementExplanation:
    """Explain `y[index]`, where y is the node's first output."""
    if not executor.is_pure:
        return ElementExplanation()
    # Each operand gets its own memory, so that an address identifies an element inside a kernel's argument.
    operands = [np.array(x, order="C") if isinstance(x, np.ndarray) else x for x in operands]
    outputs, calls = record_calls(executor, operands)
    derivation, explanation = Derivation(executor, operands, calls, y.shape, index), ElementExplanation()
    is_quantized = executor.adapter.kind == "quantized"
    equivalent = policy.format.get_float_equivalent(executor, operands, outputs) if is_quantized else None
    is_rounded_to_integer = is_quantized and y.dtype.kind in "iu"
    if is_rounded_to_integer:
        explanation.unrounded = _compute_unrounded(derivation)

    call = _find_main_call(derivation, y)
    if call and is_rounded_to_integer and is_float_array(call.result):
        call = None  # A float product of blockwise weights is not the op's accumulator.
    is_product = call is not None and call.function in _PRODUCT_KERNELS
    if call:
        _DERIVATIONS[call.function](derivation, call)
        if not (is_rounded_to_integer and is_product):  # Those continue with each runtime's requantization.
            _add_output_steps(derivation, call, y)
    elif equivalent and explanation.unrounded is not None:
        derivation = _derive_float_equivalent(derivation, equivalent, explanation.unrounded)
    else:
        _derive_without_kernel(derivation, np.asarray(outputs[0]))

    explanation.derivation = derivation if derivation.steps else None
    if is_quantized:
        accumulator = derivation.value if is_product else None
        stored = replace(derivation, operands=operands)
        explanation.runtime_results = _compare_runtimes(policy, stored, equivalent, accumulator)
    if is_float_array(y) and executor.adapter.kind != "exact":
        explanation.error_bound = _compute_error_bound(policy, executor, operands, y, index)
    return explanation


def _find_main_call(derivation: Derivation, y: Array) -> Call | None:
    """The kernel call whose result becomes the output, if that kernel has a derivation."""
    adapter, calls = derivation.executor.adapter, derivation.find_calls(*_DERIVATIONS)
    if adapter.category is OpCategory.POOL:  # Later calls count the taps or find the indices of the maxima.
        calls = calls[:1]
    if len(calls) != 1 or np.size(calls[0].result) != y.size or np.iscomplexobj(y):
        return None
    is_product = adapter.category in LINEAR and any(kernel in _PRODUCT_KERNELS for kernel in adapter.kernels)
    if is_product or adapter.category is OpCategory.POOL:  # What follows their kernel is elementwise.
        return calls[0]
    result = derivation.to_output_layout(np.asarray(calls[0].result)).astype(y.dtype)
    return calls[0] if np.array_equal(result, y, equal_nan=is_float_array(y)) else None


def _derive_without_kernel(derivation: Derivation, y: Array) -> None:
    """Derive a global maximum, an elementwise op, a channel bias or a copy."""
    executor, adapter = derivation.executor, derivation.executor.adapter
    if adapter.category is OpCategory.POOL and np.max in adapter.kernels:
        reductions.derive_axis_reduction(derivation, np.asarray(derivation.operands[0]), y.shape, "max")
    elif formulas.is_elementwise(derivation, executor, y):
        quantizations = {i: tensor.quantization for i, tensor in enumerate(executor.inputs) if tensor.quantization}
        dequantized = _dequantize_operands(derivation.operands, quantizations)
        formulas.add_elementwise_operands(derivation, derivation.operands, dequantized)
        _add_op_step(derivation, activations.remove_activation(executor)(derivation.operands)[0])
        _add_output_steps(derivation, None, y)
    elif elementwise.add in adapter.kernels and formulas.derive_channel_bias(derivation, y):
        _add_output_steps(derivation, None, y)
    elif label := derivation.format_label(y, derivation.index):
        derivation.add_step("copied", f"from {label}", y[derivation.index])


def _derive_float_equivalent(stored: Derivation, equivalent: FloatEquivalent, unrounded: float) -> Derivation:
    """Derive the float function that a quantized op approximates."""
    executor, dequantized = stored.executor, _dequantize_operands(stored.operands, equivalent.inputs)
    operands = [dequantized.get(position, x) for position, x in enumerate(stored.operands)]
    if activations.get_activation_range(executor) != activations.UNLIMITED:
        unclamped = activations.remove_activation(executor)
        equivalent = executor.context.format.get_float_equivalent(unclamped, stored.operands, []) or equivalent
    try:
        outputs, calls = record_calls(equivalent.compute, operands)
    except RefkernError:
        return stored
    derivation, y = Derivation(executor, operands, calls, stored.shape, stored.index), np.asarray(outputs[0])
    if call := _find_main_call(derivation, y):
        _DERIVATIONS[call.function](derivation, call)
    elif formulas.is_elementwise(derivation, equivalent.compute, y):
        formulas.add_elementwise_operands(derivation, stored.operands, dequantized)
        _add_op_step(derivation, y)
    else:
        return stored
    _add_clamp(derivation, activations.get_activation_range(executor))
    scale, zero_point = _get_output_parameters(derivation, equivalent)
    how = f"float result / {format_value(scale)} + zero point {format_value(zero_point)}"
    derivation.add_step("unrounded code", how, unrounded)
    return derivation


def _dequantize_operands(operands: Sequence[Value], quantizations: Mapping[int, Quantization]) -> dict[int, Array]:
    return {
        position: np.array(quantizations[position].dequantize(x), order="C").reshape(x.shape)
        for position, x in enumerate(operands)
        if position in quantizations and isinstance(x, np.ndarray)
    }


def _get_output_parameters(derivation: Derivation, equivalent: FloatEquivalent) -> tuple[Scalar, Scalar]:
    """The scale and the zero point of the element."""
    if 0 not in equivalent.outputs:
        return 1, 0
    parameters = equivalent.outputs[0].broadcast_parameters(derivation.shape)
    scale, zero_point = (
        x.item() if x.size == 1 else np.broadcast_to(x, derivation.shape)[derivation.index] for x in parameters
    )
    return scale, zero_point


def _compute_unrounded(derivation: Derivation) -> float | None:
    try:
        outputs = derivation.executor.context.format.compute_unrounded(derivation.executor, derivation.operands)
    except RefkernError:
        return None
    return None if not outputs or outputs[0] is None else np.asarray(outputs[0])[derivation.index]


def _add_op_step(derivation: Derivation, y: Value) -> None:
    executor = derivation.executor
    name = "sum" if executor.adapter.category is OpCategory.ADD else executor.node.op
    derivation.add_step(name, _get_summary(executor), np.asarray(y)[derivation.index])


def _get_summary(executor: NodeExecutor) -> str:
    return Source(executor.adapter.function).summary.removesuffix(".")


def _add_clamp(derivation: Derivation, limits: tuple[float, float]) -> None:
    if limits != activations.UNLIMITED:
        low, high = limits
        clamped = np.clip(derivation.value, low, None if high == np.inf else high)
        derivation.add_step("activation", f"clamp to [{low:g}, {high:g}]", clamped)


def _add_output_steps(derivation: Derivation, call: Call | None, y: Array) -> None:
    """The steps between the kernel's result and the stored value."""
    executor, expected = derivation.executor, y[derivation.index]
    limits: tuple[float, float] = activations.get_activation_range(executor)
    if limits != activations.UNLIMITED and executor.outputs[0].quantization:
        limits = activations.get_quantized_range(executor, y.dtype)
    if call and call.function in integer_steps.STAGED_KERNELS:
        _, _, bias, *_, stage = bind_arguments(call)
        if bias is None:
            _add_gemm_steps(derivation)
        if isinstance(stage, Store) and limits == activations.UNLIMITED:
            limits = stage.low, stage.high
    _add_clamp(derivation, limits)
    if not isinstance(expected, np.generic) or y.dtype.kind in "OSU":
        return
    actual = np.asarray(derivation.value).astype(y.dtype)[()]
    if call and not _is_equal(actual, expected):
        # If the kernel's own result is the output, the difference is only the order of summation.
        kernel_result = derivation.to_output_layout(np.asarray(call.result))[derivation.index].astype(y.dtype)
        if not _is_equal(kernel_result, expected):
            derivation.add_step("rest of the op", _get_summary(executor), expected)
            return
    if np.asarray(derivation.value).dtype != y.dtype and is_float_array(y):
        derivation.add_step("stored", f"rounded to {y.dtype}", actual)
    elif not _is_equal(actual, derivation.value):
        derivation.add_step("stored", f"converted to {y.dtype}", actual)


def _add_gemm_steps(derivation: Derivation) -> None:
    """alpha * sum + beta * c, for an adapter that has both attributes."""
    executor = derivation.executor
    if not {"alpha", "beta"} <= inspect.signature(executor.adapter.function).parameters.keys():
        return
    alpha, beta = executor.node.attributes.get("alpha", 1), executor.node.attributes.get("beta", 1)
    if alpha != 1:
        derivation.add_step("scaled", f"alpha * sum, with alpha {alpha:g}", alpha * derivation.value)
    total, c = derivation.value, [*derivation.operands, None][2]
    if isinstance(c, np.ndarray) and beta:
        bias = derivation.add_operand("bias", c, derivation.shape)
        derivation.add_step(
            "biased sum", f"{format_value(total)} + beta * bias, with beta {beta:g}", total + beta * bias
        )


def _is_equal(a: Scalar, b: Scalar) -> bool:
    return bool(a == b or (a != a and b != b))


def _compare_runtimes(
    policy: TolerancePolicy, derivation: Derivation, equivalent: FloatEquivalent | None, accumulator: Scalar
) -> list[RuntimeResult]:
    """Each runtime's result for the same operands. Runtimes with the same steps share an entry."""
    results: list[RuntimeResult] = []
    for like in dict.fromkeys([policy.like, *policy.format.profiles]):
        rules = iter_known_rules(TolerancePolicy(policy.format, like), derivation.executor, derivation.operands)
        try:
            rule, calls = record_calls(rules.__next__)
        except RefkernError:
            continue
        value, steps = rule.outputs[0][derivation.index], []
        if rule.outputs[0].dtype.kind in "iu" and derivation.steps:
            variant = replace(derivation, executor=rule.executor, calls=calls)
            steps = _derive_integer_steps(variant, rule, equivalent, accumulator)
        for result in results:
            if (result.rule, result.steps) == (rule.description, steps) and _is_equal(result.value, value):
                result.runtimes += [] if strip_release(like) in result.runtimes else [like]
                break
        else:
            results.append(RuntimeResult([like], rule.description, value, steps))
    return results


def _derive_integer_steps(
    derivation: Derivation, rule: KnownRule, equivalent: FloatEquivalent | None, accumulator: Scalar
) -> list[Step]:
    y = rule.outputs[0]
    steps = [] if accumulator is None else integer_steps.derive_output_stage(derivation, accumulator)
    if steps or equivalent is None:
        return steps
    if derivation.executor.adapter.category in (*LINEAR, OpCategory.POOL):
        _, zero_point = _get_output_parameters(derivation, equivalent)
        return integer_steps.derive_requantization(derivation, accumulator, zero_point, y.dtype)
    used_rules = rule.executor.profile.rules.values()
    return derive_integer_kernel(derivation, used_rules, equivalent.compute, y[derivation.index])


def _compute_error_bound(
    policy: TolerancePolicy, executor: NodeExecutor, operands: Sequence[Value], y: Array, index: Index
) -> float | None:
    try:
        bound = policy.compute_bounds(executor, operands, [y])[0]
    except RefkernError:
        return None
    return float(bound.error[index]) if isinstance(bound, Bounded) else None
