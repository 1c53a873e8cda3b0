"""Known faults of kernels, each as a hypothesis that is accepted only if it reproduces the actual values."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch
from refkern.analysis.numerics.precision import BFLOAT16, FLOAT16, TF32
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.accumulators import has_int32_overflow, has_pair_sum_saturation
from refkern.analysis.verification.gelu_forms import match_gelu_form
from refkern.analysis.verification.graph_verifier import GraphVerifier
from refkern.analysis.verification.integer_causes import ACTIVATION_ATTRIBUTE, INTEGER_HYPOTHESES
from refkern.analysis.verification.node_verifier import verify_node
from refkern.analysis.verification.qdq_causes import build_wrong_output, match_product_fault
from refkern.analysis.verification.qdq_layer import find_qdq_layer
from refkern.analysis.verification.wrong_output import Cause, Hypothesis, WrongOutput
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Node, is_float_array
from refkern.ir.traits import LINEAR
from refkern.runtimes import SATURATION
from refkern_kernels._arrays import Array, is_float


def find_cause(verifier: GraphVerifier, node: Node, *, may_rerun: bool) -> Cause | None:
    """The first known fault that explains a wrong node. Costly hypotheses are tested only if `may_rerun`."""
    mismatch, outputs = verifier.results[node].mismatch, verifier.get_actual_outputs(node)
    if not mismatch or mismatch.expected.dtype.kind != "f":
        return None
    if not isinstance(output := outputs[mismatch.output_index], np.ndarray):
        return None
    if is_float(output.dtype):
        names = dict.fromkeys(name for other in (*verifier.covered_nodes.get(node, ()), node) for name in other.inputs)
        if cause := match_gelu_form(mismatch, map(verifier.values.get, names)):
            return cause
    if node in verifier.covered_nodes:
        with contextlib.suppress(RefkernError):
            return _find_qdq_cause(verifier, node, mismatch, output.dtype)
        return None
    hypotheses = list(_ACCUMULATOR_HYPOTHESES)
    if output.dtype.kind in "iu":
        hypotheses += [*INTEGER_HYPOTHESES, _match_ignored_attribute, _match_spatial_shift]
    elif is_float(output.dtype) and may_rerun:
        hypotheses += _FLOAT_HYPOTHESES
    executor = NodeExecutor(node, verifier.graph, verifier.policy.create_context())
    wrong = WrongOutput(verifier.policy, executor, verifier.get_operands(node), outputs, mismatch, output.dtype)
    return _test_hypotheses(wrong, hypotheses)


def _find_qdq_cause(verifier: GraphVerifier, node: Node, mismatch: Mismatch, dtype: np.dtype) -> Cause | None:
    layer = find_qdq_layer(verifier.policy, verifier.graph, verifier.values, node.outputs[0])
    if not layer or layer.output.dtype.kind not in "iu" or layer.output.shape != mismatch.mask.shape:
        return None
    hypotheses: list[Hypothesis] = [
        _match_pair_sum_saturation,
        functools.partial(match_product_fault, layer),
        *INTEGER_HYPOTHESES,
    ]
    return _test_hypotheses(build_wrong_output(layer, mismatch, dtype), hypotheses)


def _test_hypotheses(wrong: WrongOutput, hypotheses: Iterable[Hypothesis]) -> Cause | None:
    for match in hypotheses:
        with contextlib.suppress(RefkernError):
            if cause := match(wrong):
                return cause
    return None


def _match_int32_overflow(wrong: WrongOutput) -> Cause | None:
    if not (wrong.integer_layer and has_int32_overflow(wrong.integer_layer, wrong.mismatch)):
        return None
    return Cause(
        "int32 accumulator overflow. The model's own sum of products and bias is outside the int32 range at the wrong "
        "elements, so the runtime is not at fault. Requantize the layer with a larger weight scale, or leave it float",
        "quantizer",
    )


def _match_pair_sum_saturation(wrong: WrongOutput) -> Cause | None:
    if not (wrong.integer_layer and has_pair_sum_saturation(wrong.integer_layer, wrong.mismatch, wrong.dtype)):
        return None
    return Cause(f"the values match {SATURATION}; weights quantized to 7 bits avoid it")


# The label of each conversion, the --arithmetic that allows it, and the conversion.
_NARROW_TYPES: list[tuple[str, str, Callable[[Array], Array]]] = [
    ("float16 (or TF32, which has as many bits)", "tf32", FLOAT16.round),
    ("TF32", "tf32", TF32.round),
    ("TF32", "tf32", lambda x: TF32.round(np.nextafter(x, 2 * x))),  # Ties away from zero.
    ("TF32, by truncation", "tf32", lambda x: TF32.round(x, np.trunc)),
    ("bfloat16", "bfloat16", BFLOAT16.round),
    ("bfloat16, by truncation", "bfloat16", lambda x: BFLOAT16.round(x, np.trunc)),
]


def _match_narrow_operands(wrong: WrongOutput) -> Cause | None:
    if wrong.is_gross:
        return None
    floats = tuple(index for index, x in enumerate(wrong.operands) if is_float_array(x))
    # Where two subsets are equal, the later name is used.
    subsets = {
        floats[1:2]: "its weights",
        floats[1:]: "its weights and bias",
        floats[:2]: "its factors",
        floats: "its operands",
    }
    subsets.pop((), None)
    for indices, subset_name in subsets.items():
        for type_name, arithmetic, narrow in _NARROW_TYPES:
            operands = [
                narrow(x).astype(x.dtype) if index in indices and is_float_array(x) else x
                for index, x in enumerate(wrong.operands)
            ]
            if not wrong.verify_with(replace(wrong.policy, arithmetic="float32"), operands).is_wrong:
                is_mode = wrong.executor.node.category in LINEAR and indices[:2] == floats[:2]
                hint = f"; if the runtime is meant to do that, say so with --arithmetic {arithmetic}" if is_mode else ""
                return Cause(f"the values match {subset_name} rounded to {type_name}{hint}")
    return None


def _match_float16_arithmetic(wrong: WrongOutput) -> Cause | None:
    # In an op with 8-bit weights, such errors more likely come from how it quantizes its input.
    is_hybrid = any(isinstance(x, np.ndarray) and x.dtype in (np.int8, np.uint8) for x in wrong.operands)
    is_reduced = wrong.policy.float16 or wrong.policy.precision
    if wrong.is_gross or is_reduced or is_hybrid or not _resembles_float16(wrong.mismatch):
        return None
    policy = TolerancePolicy(wrong.policy.format, wrong.policy.runtime, float16=True)
    result = wrong.verify_with(policy, wrong.operands)
    if result.is_wrong or result.error_ratio < 0.005:
        return None
    return Cause(
        "float16 arithmetic would explain the errors; if the runtime is meant to use it, say so with --float16"
    )


def _resembles_float16(mismatch: Mismatch) -> bool:
    """Float16's bounds cover nearly any error near 0, so the values must be float16 ones, or the errors widespread."""
    actual = mismatch.actual[mismatch.mask]
    is_widespread = actual.size > np.count_nonzero(mismatch.expected) / 4 and np.median(np.abs(actual)) > 1e-3
    return bool(is_widespread) or np.array_equal(actual.astype(np.float16), actual)


def _match_gain_or_offset(wrong: WrongOutput) -> Cause | None:
    mismatch = wrong.mismatch
    expected, actual, error_bound = (
        x[mismatch.mask] for x in (mismatch.expected, mismatch.actual, mismatch.error_bound)
    )
    if expected.size < 4:
        return None
    gain, offset = float(np.median(actual / expected)), float(np.median(actual - expected))
    tolerance = 4 * error_bound + 1e-6 * np.abs(actual)

    def is_explained_by(predicted: Array) -> bool:
        """The tolerance alone would cover errors just outside the bound, so the residual must shrink too."""
        residual = np.abs(actual - predicted)
        return bool(np.all(residual <= tolerance) and residual.sum() < np.abs(actual - expected).sum() / 4)

    if gain and abs(gain - 1) > 1e-5 and is_explained_by(gain * expected):
        return Cause(f"each wrong value is {gain:.6g} times the expected one")
    if is_explained_by(expected + offset):
        return Cause(f"each wrong value is off by {offset:+.6g}")
    return None


def _match_ignored_attribute(wrong: WrongOutput) -> Cause | None:
    node, graph = wrong.executor.node, wrong.executor.graph
    for name, default in (wrong.executor.adapter.function.__kwdefaults__ or {}).items():
        value = node.attributes.get(name, default)
        if not isinstance(value, str | int | float) or value == default:
            continue
        with contextlib.suppress(RefkernError):
            variant = wrong.build_executor(**{name: default}).node
            if verify_node(wrong.policy, graph, variant, wrong.operands, wrong.actual_outputs).is_verified:
                if name != ACTIVATION_ATTRIBUTE:
                    return Cause(f"the values match a kernel that ignores the attribute {name}={value!r}")
                return Cause(
                    f"the values match a missing clamp: the fused activation {value} is not applied",
                    location=f"only where the expected value saturates at a limit of {value}",
                )
    return None


def _match_spatial_shift(wrong: WrongOutput) -> Cause | None:
    mismatch, rank = wrong.mismatch, wrong.mismatch.mask.ndim
    long_axes = [axis for axis in range(1, rank) if mismatch.mask.shape[axis] > 3]
    adjacent_pairs = [[axis, axis + 1] for axis in long_axes if axis + 1 in long_axes]
    for axes in [*([axis] for axis in long_axes), *adjacent_pairs]:
        tail, head = (
            tuple(part if axis in axes else slice(None) for axis in range(rank)) for part in (slice(1, None), slice(-1))
        )
        for target, source in (tail, head), (head, tail):
            matches = np.abs(mismatch.actual[target] - mismatch.expected[source]) <= mismatch.error_bound[source]
            if mismatch.mask[target].mean() > 0.2 and matches.all():
                listed = " and ".join(map(str, axes))
                return Cause(
                    f"the values are the expected ones shifted by 1 along axis {listed}, as from wrong padding"
                )
    return None


# In the order in which they are tested.
_ACCUMULATOR_HYPOTHESES: list[Hypothesis] = [_match_int32_overflow, _match_pair_sum_saturation]
_FLOAT_HYPOTHESES: list[Hypothesis] = [
    _match_ignored_attribute,
    _match_narrow_operands,
    _match_gain_or_offset,
    _match_spatial_shift,
    _match_float16_arithmetic,
]
