"""Estimate the accumulated rounding error across ops whose intermediate tensors were not captured.

Worst-case bounds grow tenfold per layer, so the error is measured: the reference runs again with every op's result
perturbed by that op's error bound, in random directions.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refkern.analysis.numerics.comparison import VerificationResult, compare_values, select_worst
from refkern.analysis.numerics.discrimination import pool_errors
from refkern.analysis.numerics.fft_convolution import compute_fft_error
from refkern.analysis.numerics.precision import flush_subnormals
from refkern.analysis.numerics.quantized import (
    compute_quantized_bound,
    compute_rule_error,
    compute_unrounded_outputs,
    iter_known_rules,
)
from refkern.analysis.numerics.reduced_products import NEAREST, TRUNCATION, emulate_product, is_float32_product
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame, run_graph
from refkern.ir.graph import Graph, Value, is_float_array, is_float_or_complex
from refkern.ir.subgraph import find_constant_nodes
from refkern.ir.traits import WEIGHTED, OpCategory
from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels.bounded import Bounded

_TRIAL_COUNT = 6
_FIRST_RARE_TRIAL = 4  # From here on, trials include the errors of uncommon kernels, which cost more to estimate.
_SAFETY_FACTOR = 3  # A few trials do not find the largest error.
_MIN_DITHER = 0.02  # In LSB. A fused integer kernel rounds its bias and its multiplier.
_WINOGRAD_FRACTION = 1 / 24  # Of that algorithm's bound. Doubled, and with the safety factor, it covers F(4x4, 3x3).
_UNSTABLE_SHAPE = "rounding alone can change its shape"

type SignSampler = Callable[[Array], Array]  # Draws +1 or -1 for each element of an array.


def verify_with_propagated_error(
    policy: TolerancePolicy,
    graph: Graph,
    feed: Mapping[str, Value],
    actual: Mapping[str, Value],
    state: dict[Any, Any] | None = None,
) -> tuple[dict[str, VerificationResult], dict[str, Value]]:
    """The verdict on each tensor in `actual` that the graph produces, and its expected value.

    The nodes after such a tensor continue from its actual value.
    """
    initial_state = dict(state or {})
    expected, failure = _run_reference(policy, graph, feed, actual, {} if state is None else state, trial=None)
    is_quantized = _has_quantized_op(policy, graph)
    perturbed: dict[str, list[Value]] = {name: [] for name in expected}
    results = {name: _verify_tensor(policy, expected[name], actual[name], [], is_quantized) for name in expected}
    for trial in range(_TRIAL_COUNT):
        if not (failing := [name for name, result in results.items() if result.is_wrong]):
            break
        # A perturbed run may stop early, since rounding may change a shape or an index.
        values, _ = _run_reference(policy, graph, feed, actual, dict(initial_state), trial)
        for name in failing:
            perturbed[name].append(values.get(name))
            results[name] = _verify_tensor(policy, expected[name], actual[name], perturbed[name], is_quantized)
    for name, y in expected.items():
        if _has_constant_offset(y, actual[name]):
            results[name] = compare_values(y, actual[name])
    # A wrong tensor may be why a later op fails, and that failure must not hide it.
    if failure and not any(result.is_wrong for result in results.values()):
        raise failure
    return results, expected


def compute_output_bounds(policy: TolerancePolicy, graph: Graph, values: Mapping[str, Array]) -> dict[str, Array]:
    """The error bound of each output of the graph. `values` has the expected value of every tensor."""
    feed, expected = ({name: values[name] for name in names} for names in (graph.inputs, graph.outputs))
    bounds = _compute_single_op_bounds(policy, graph, values)
    if unbounded := [name for name in expected if name not in bounds]:
        runs = [_run_reference(policy, graph, feed, expected, {}, trial)[0] for trial in range(_TRIAL_COUNT)]
        is_quantized = _has_quantized_op(policy, graph)
        for name in unbounded:
            error = _estimate_error(expected[name], [run[name] for run in runs if name in run], is_quantized)
            minimum = float(graph.get_tensor(name).quantization is not None)  # A quantized output may be 1 LSB off.
            bounds[name] = np.inf if error is None else np.maximum(_SAFETY_FACTOR * error, minimum)
    return {name: np.asarray(bounds[name] + policy.compute_copy_error(y)) for name, y in expected.items()}


def _verify_tensor(
    policy: TolerancePolicy, expected: Value, actual: Value, perturbed: Sequence[Value], is_quantized: bool
) -> VerificationResult:
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        sequences = [y for y in perturbed if isinstance(y, list) and len(y) == len(expected)]
        if len(sequences) < len(perturbed):
            return VerificationResult("unchecked", _UNSTABLE_SHAPE)
        return select_worst(
            _verify_tensor(policy, expected_item, actual_item, perturbed_items, is_quantized)
            for expected_item, actual_item, *perturbed_items in zip(expected, actual, *sequences)
        )
    if (error := _estimate_error(expected, perturbed, is_quantized)) is None:
        return VerificationResult("unchecked", _UNSTABLE_SHAPE)
    return compare_values(expected, actual, lambda y: _SAFETY_FACTOR * error + policy.compute_copy_error(y))


def _has_constant_offset(expected: Value, actual: Value) -> bool:
    """Accumulated rounding scatters 8-bit values. It does not add one offset to most of many distinct values."""
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return False
    if not all(x.dtype in (np.int8, np.uint8) for x in (expected, actual)) or expected.shape != actual.shape:
        return False
    is_unsaturated = ~np.isin(expected, get_integer_range(expected.dtype))
    if len(np.unique(expected[is_unsaturated])) < 16:
        return False
    errors = actual[is_unsaturated].astype(np.int16) - expected[is_unsaturated]
    offset = np.median(errors)
    return bool(offset and np.count_nonzero(errors == offset) > 0.75 * errors.size)


def _run_reference(
    policy: TolerancePolicy,
    graph: Graph,
    feed: Mapping[str, Value],
    overrides: Mapping[str, Value],
    state: dict[Any, Any],
    trial: int | None,
) -> tuple[dict[str, Value], RefkernError | None]:
    """The value computed for each tensor before `overrides` replaces it, and the error that ended the run, if any.

    With a `trial` number, every result is perturbed.
    """
    computed: dict[str, Value] = {}
    # Trials come in pairs with opposite signs, so that each near-tie goes the other way in one of them.
    random, sign = np.random.default_rng((trial or 0) // 2), (-1) ** (trial or 0)
    context, previous_state = replace(policy.create_context(), state=state), dict(state)

    def draw_signs(y: Array) -> Array:
        return sign * (random.integers(0, 2, y.shape, np.int8) * 2 - 1)

    def observe(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
        if executor.adapter.is_partly_unspecified and frame.parent is None:
            rerun = NodeExecutor(executor.node, executor.graph, context)
            rerun.captured_outputs = [overrides.get(name) for name in executor.node.outputs]
            results[:] = rerun(operands)
        if trial is not None and executor.adapter.kind in ("rounded", "native", "quantized"):
            rerun = NodeExecutor(executor.node, executor.graph, replace(context, state=dict(previous_state)))
            results[:] = _perturb_results(policy, rerun, operands, results, draw_signs, trial)
        previous_state.update(state)
        for index, name in enumerate(executor.node.outputs if frame.parent is None else ()):
            if name in overrides:
                y = computed[name] = results[index]
                if isinstance(y, np.ndarray) and getattr(overrides[name], "shape", None) == y.shape:
                    results[index] = overrides[name]

    try:
        run_graph(graph, feed, context, observer=observe)
    except RefkernError as error:
        return computed, error
    return computed, None


def _perturb_results(
    policy: TolerancePolicy,
    executor: NodeExecutor,
    operands: list[Value],
    results: list[Value],
    draw_signs: SignSampler,
    trial: int,
) -> Sequence[Value]:
    if executor.adapter.kind == "quantized" and not all(map(is_float_or_complex, results)):
        return _perturb_quantized(policy, executor, operands, list(map(np.asarray, results)), draw_signs)
    if not any(map(is_float_or_complex, [*operands, *results])):
        return results
    if executor.adapter.kind == "quantized" and policy.runtime not in policy.format.profiles:
        # A hybrid op's result depends on how the kernel quantizes its input, so the trials go through the known ways.
        rules = list(iter_known_rules(policy, executor, operands))
        rule = rules[(trial + 1) % len(rules)]
        executor, results = rule.executor, list(rule.outputs)
    perturbed, fft_error = list(results), None
    if trial >= _FIRST_RARE_TRIAL and executor.node.category in WEIGHTED:
        operands = flush_subnormals(operands, policy.get_arithmetic([*operands, *results]).smallest) or operands
        fft_error = compute_fft_error(executor, operands, getattr(results[0], "shape", ()))
    for index, (y, bound) in enumerate(zip(results, _compute_trial_bounds(policy, executor, operands, results, trial))):
        if isinstance(bound, Bounded) and isinstance(y, np.ndarray):
            # Twice the bound for floats, or a perturbation of half an ULP would be rounded away again.
            factor = 2 if is_float_or_complex(y) else 1
            value = bound.value + factor * np.nan_to_num(bound.error, posinf=0) * draw_signs(y) * (bound.value != 0)
            keeps_sign = value.real * bound.value.real > 0
            value = np.where(keeps_sign, value, y)
            if fft_error is not None and index == 0:  # It reaches results that are exactly 0, too.
                value = value + fft_error / 2 * draw_signs(y)
            perturbed[index] = np.asarray(value).astype(y.dtype)
    return perturbed


def _compute_trial_bounds(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], results: list[Value], trial: int
) -> Sequence[Value | Bounded]:
    """Narrowed factors are emulated: weights err alike at every pixel, which random signs would average out."""
    # Float16 kernels often add in float16 too, and the bound of that covers the factors.
    if not policy.precision or policy.storage_type == "float16" or not is_float32_product(executor, operands):
        return policy.compute_bounds(executor, operands, results)
    is_stored = policy.storage_type is not None
    policy = replace(policy, winograd_unit=_WINOGRAD_FRACTION * policy.precision.unit)
    return [emulate_product(policy, executor, operands, TRUNCATION if trial % 2 else NEAREST, is_stored=is_stored)]


def _perturb_quantized(
    policy: TolerancePolicy,
    executor: NodeExecutor,
    operands: list[Value],
    results: list[Array],
    draw_signs: SignSampler,
) -> list[Array]:
    known = _compute_known_outputs(policy, executor, operands)
    unrounded = compute_unrounded_outputs(policy, executor, operands, results)
    # A softmax fused with its quantization multiplies by a truncated 1 / scale, which costs up to 1 LSB in 255.
    producer, x = executor.graph.producers.get(executor.node.inputs[0]), operands[0]
    is_softmax = producer and producer.category is OpCategory.SOFTMAX
    if is_softmax and unrounded[0] is not None and is_float_array(x) and not (x < 0).any():  # Not a log-softmax.
        unrounded[0] = np.asarray(unrounded[0] + x * draw_signs(results[0]))
    return [_dither(y, values, outputs, draw_signs(y)) for y, values, outputs in zip(results, unrounded, known)]


def _dither(y: Array, unrounded: Array | None, known: Sequence[Array], signs: Array) -> Array:
    if is_float_or_complex(y) or y.dtype.kind == "b":
        return y
    if unrounded is None:
        return known[-1]
    amplitude = np.maximum(compute_rule_error(unrounded, known) - 0.5, _MIN_DITHER)
    dithered = np.where(unrounded == np.rint(unrounded), unrounded, np.rint(unrounded + amplitude * signs))
    return np.asarray(np.clip(np.where(np.isnan(dithered), y, dithered), *get_integer_range(y.dtype))).astype(y.dtype)


def _compute_known_outputs(
    policy: TolerancePolicy, executor: NodeExecutor, operands: Sequence[Value]
) -> Iterable[Sequence[Array]]:
    """For each output of the op, its value under each known rounding rule."""
    return zip(*(rule.outputs for rule in iter_known_rules(policy, executor, operands)))


def _has_quantized_op(policy: TolerancePolicy, graph: Graph) -> bool:
    nodes = ((node, subgraph) for subgraph in graph.walk() for node in subgraph.nodes)
    return any(policy.format.get_adapter(node, subgraph).kind == "quantized" for node, subgraph in nodes)


def _estimate_error(expected: Value, perturbed: Sequence[Value], is_quantized: bool) -> Array | float | None:
    """The largest change of each element in the `perturbed` runs. None if they change the shape."""
    if not perturbed:
        return 0.0
    expected, *perturbed = (
        np.array([y[key] for key in sorted(y)]) if isinstance(y, dict) else y for y in (expected, *perturbed)
    )
    if not isinstance(expected, np.ndarray):
        return 0.0
    arrays = [y for y in perturbed if isinstance(y, np.ndarray) and y.shape == expected.shape]
    if len(arrays) < len(perturbed):
        return None
    if expected.dtype.kind in "OSU":
        return 0.0
    dtype = complex if expected.dtype.kind == "c" else float
    distances = np.fmax.reduce([np.abs(np.subtract(expected, y, dtype=dtype)) for y in arrays])
    errors = pool_errors(distances, expected if is_float_or_complex(expected) else None)
    if not is_quantized or not errors.any():
        return errors
    # The smallest change is at least 1 LSB, and any element may be near a rounding boundary.
    return np.maximum(errors, errors[errors > 0].min() if is_float_or_complex(expected) else 1)


def _compute_single_op_bounds(
    policy: TolerancePolicy, graph: Graph, values: Mapping[str, Array]
) -> dict[str, Array | float]:
    """The derived bounds of a one-op graph, so that whatever `check` calls wrong lies outside them."""
    constant_nodes = find_constant_nodes(graph)
    nodes = [node for node in graph.nodes if node not in constant_nodes]
    if len(nodes) != 1:
        return {}
    (node,) = nodes
    executor = NodeExecutor(node, graph, policy.create_context())
    operands, results = ([values[name] for name in names] for names in (node.inputs, node.outputs))
    bounds: dict[str, Array | float] = {}
    if executor.adapter.kind in ("rounded", "native"):
        for name, y, bound in zip(node.outputs, results, policy.compute_bounds(executor, operands, results)):
            if isinstance(bound, Bounded):
                bounds[name] = np.nan_to_num(bound.error + np.abs(bound.value - y), nan=np.inf)
    elif executor.adapter.kind == "quantized":
        known = _compute_known_outputs(policy, executor, operands)
        unrounded = compute_unrounded_outputs(policy, executor, operands, results)
        for name, y, expected, outputs in zip(node.outputs, results, unrounded, known):
            if expected is not None and y.dtype.kind in "iu":
                bounds[name] = np.floor(compute_quantized_bound(executor, expected, outputs) + np.abs(expected - y))
    return bounds
