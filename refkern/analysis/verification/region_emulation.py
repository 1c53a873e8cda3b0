"""Separate small faults from rounding in the ops between captured tensors, by reproducing the runtime's values.

Propagated error covers 1 LSB and float16 weights, so it cannot tell them from rounding. But a known profile reproduces
a correct integer result bit for bit, and a known fault reproduces a wrong one.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refkern.analysis.numerics.comparison import ExactMatch, Mismatch, VerificationResult
from refkern.analysis.numerics.discrimination import MASK_THRESHOLD, estimate_typical_magnitude, subsample
from refkern.analysis.numerics.precision import FLOAT16
from refkern.analysis.numerics.quantized import compute_unrounded_outputs
from refkern.analysis.numerics.reduced_products import is_float32_product
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.node_verifier import verify_node
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame, run_graph
from refkern.ir.graph import Graph, Node, Value, is_float_array
from refkern.ir.subgraph import build_subgraph, find_constant_nodes
from refkern.ir.traits import LINEAR, OpCategory
from refkern.ir.traversal import find_ancestors
from refkern.text import join_names
from refkern_kernels._arrays import Array, get_integer_range

_MIN_FLOAT_ERROR = FLOAT16.unit / 64  # The median relative error. Float32 rounding is smaller, and costs no more runs.
_MAX_RESIDUAL = 1 / 8  # Of the mean error, for an emulation to explain it.
_MIN_DIFFERING_VALUES = 8  # Distinct ones, since equal values share their rounding. Fewer can match by chance.
_MAX_SINGLE_OPS = 4  # In a region with more ops that can have a fault, it is tried only on all ops of one type.


@dataclass(frozen=True)
class _Fault:
    description: str
    compute: Callable[[TolerancePolicy, NodeExecutor, list[Value], Array], Array | None]  # The op's faulty result.


@dataclass
class _Region:
    policy: TolerancePolicy
    graph: Graph
    feed: Mapping[str, Value]

    def run_profile(self, like: str) -> Value:
        context = replace(self.policy.create_context(), profile=self.policy.format.get_profile(like))
        with contextlib.suppress(RefkernError):
            return run_graph(self.graph, self.feed, context)[self.graph.outputs[0]]
        return None

    def run_fault(self, fault: _Fault, nodes: Sequence[Node], *, must_be_wrong: bool = False) -> Value:
        """With `must_be_wrong`, None unless the fault makes one of `nodes` wrong when it is verified in isolation."""
        verdicts = set()

        def inject(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
            if executor.node not in nodes or not isinstance(results[0], np.ndarray):
                return
            if (y := fault.compute(self.policy, executor, operands, results[0])) is not None:
                results[0] = y
                if must_be_wrong:
                    verdicts.add(verify_node(self.policy, self.graph, executor.node, operands, results).verdict)

        with contextlib.suppress(RefkernError):
            outputs = run_graph(self.graph, self.feed, self.policy.create_context(), observer=inject)
            return None if must_be_wrong and "wrong" not in verdicts else outputs[self.graph.outputs[0]]
        return None


def refine_by_emulation(
    policy: TolerancePolicy,
    graph: Graph,
    values: Mapping[str, Value],
    node: Node,
    name: str,
    expected: Value,
    result: VerificationResult,
) -> VerificationResult:
    """Revise the `result` from propagated error for `node`'s output `name`. `values` has the captured tensors."""
    actual = values[name]
    if result.is_wrong or result.non_finite or not isinstance(actual, np.ndarray):
        return result
    if not isinstance(expected, np.ndarray) or actual.shape != expected.shape or actual.dtype.kind not in "fiu":
        return result
    is_quantized = actual.dtype.kind in "iu" or node.category is OpCategory.DEQUANTIZE
    if is_quantized or _may_have_float16_weights(policy, expected, actual):
        nodes = [*find_ancestors(graph, node.dependencies, stop_at=values), node]
        if _is_stateless(graph, nodes):
            region = _Region(policy, *build_subgraph(graph, nodes, [name], values))
            match = _match_profile(region, actual) if is_quantized else None
            if match := match or _match_fault(region, expected, actual, is_quantized):
                return match
    return replace(result, reason=_describe_resolution(expected, actual)) if result.verdict == "rounding" else result


def _may_have_float16_weights(policy: TolerancePolicy, expected: Array, actual: Array) -> bool:
    if policy.precision or policy.float16 or actual.dtype != np.float32:
        return False
    expected, actual = subsample(expected), subsample(actual)
    return estimate_typical_magnitude(actual - expected) > _MIN_FLOAT_ERROR * estimate_typical_magnitude(expected)


def _is_stateless(graph: Graph, nodes: list[Node]) -> bool:
    operands = (graph.get_tensor(name) for node in nodes for name in node.inputs)
    return all(node.traits.is_pure for node in nodes) and not any(tensor.is_variable for tensor in operands)


def _match_profile(region: _Region, actual: Array) -> VerificationResult | None:
    for like in region.policy.format.profiles:
        if like != region.policy.like and np.array_equal(np.asarray(region.run_profile(like)), actual):
            reason = f"several ops that are bit-exact with profile {like}"
            return VerificationResult("rounding", reason, exact_match=ExactMatch(like, ""))
    return None


def _match_fault(region: _Region, expected: Array, actual: Array, is_quantized: bool) -> VerificationResult | None:
    def compute_distance(y: Value) -> float:
        is_comparable = isinstance(y, np.ndarray) and y.shape == actual.shape
        return float(np.abs(np.asarray(y, float) - actual).mean()) if is_comparable else math.inf

    if len(np.unique(expected[mask := actual != expected])) < _MIN_DIFFERING_VALUES:
        return None
    limit = _MAX_RESIDUAL * compute_distance(expected)
    for nodes in _iter_suspects(region, is_quantized):
        for fault in _INTEGER_FAULTS if is_quantized else _FLOAT_FAULTS:
            # The second run rules out an op whose known rules truncate too.
            if all(compute_distance(region.run_fault(fault, nodes, must_be_wrong=x)) < limit for x in (False, True)):
                ops = join_names(dict.fromkeys(node.op for node in nodes))
                subject = f"every {ops}" if nodes[1:] else f"op {nodes[0].index} {ops}"
                mismatch = Mismatch(mask, expected.astype(float), actual.astype(float), np.zeros(mask.shape))
                return VerificationResult("wrong", f"reproduced by {fault.description} in {subject}", 1.0, mismatch)
    return None


def _iter_suspects(region: _Region, is_quantized: bool) -> Iterator[list[Node]]:
    """A faulty kernel affects all ops of its type, or those of one shape."""
    graph, by_type = region.graph, defaultdict(list)
    constant_nodes = set(find_constant_nodes(graph))
    for node in graph.nodes:
        is_rounding = region.policy.format.get_adapter(node, graph).kind == "quantized"
        is_suspect = (
            is_rounding and node.category is not OpCategory.DEQUANTIZE if is_quantized else node.category in LINEAR
        )
        if is_suspect and node not in constant_nodes:
            by_type[node.op].append(node)
    yield from by_type.values()
    if len(by_type) > 1:
        yield [node for nodes in by_type.values() for node in nodes]
    if sum(map(len, by_type.values())) <= _MAX_SINGLE_OPS:
        yield from ([node] for nodes in by_type.values() if nodes[1:] for node in nodes)


def _describe_resolution(expected: Array, actual: Array) -> str:
    """A fault that changes the tensor by no more than the observed error would have passed too."""
    errors = np.abs(actual.astype(float) - expected)
    largest = float(errors.max(initial=0, where=np.isfinite(errors)))
    if actual.dtype.kind in "iu":
        size = f"{2 ** math.ceil(math.log2(max(largest, 1)))} LSB"
    else:
        peak = float(np.abs(expected).max(initial=0, where=np.isfinite(expected) & (expected > MASK_THRESHOLD)))
        exponent = math.ceil(math.log10(max(largest / (peak or 1), 1e-5)))
        size = f"1e{exponent} of the largest value"
    return f"a difference of at most {size} after several ops, which accumulated rounding can cause"


def _truncate(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], y: Array, *, is_toward_zero: bool
) -> Array | None:
    if y.dtype.kind not in "iu" or (unrounded := compute_unrounded_outputs(policy, executor, operands, [y])[0]) is None:
        return None
    is_negative: Array | bool = False
    if is_toward_zero:
        equivalent = policy.format.get_float_equivalent(executor, operands, [y])
        quantization = equivalent.outputs.get(0) if equivalent else None
        is_negative = unrounded < (quantization.broadcast_parameters(y.shape)[1] if quantization else 0)
    # A limit of a fused activation is an integer, up to float rounding.
    return np.asarray(np.where(is_negative, np.ceil(unrounded - 1e-6), np.floor(unrounded + 1e-6))).astype(y.dtype)


def _add_offset(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], y: Array, *, offset: int
) -> Array | None:
    if y.dtype.kind not in "iu":
        return None
    return np.asarray((y.astype(np.int64) + offset).clip(*get_integer_range(y.dtype))).astype(y.dtype)


def _round_weights(policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], y: Array) -> Array | None:
    if not is_float32_product(executor, operands) or not is_float_array(weights := operands[1]):
        return None
    return np.asarray(executor([operands[0], FLOAT16.round(weights).astype(weights.dtype), *operands[2:]])[0])


_INTEGER_FAULTS = [
    _Fault("truncation in place of rounding", functools.partial(_truncate, is_toward_zero=False)),
    _Fault("truncation toward zero in place of rounding", functools.partial(_truncate, is_toward_zero=True)),
    _Fault("results that are 1 LSB too high", functools.partial(_add_offset, offset=1)),
    _Fault("results that are 1 LSB too low", functools.partial(_add_offset, offset=-1)),
]
_FLOAT_FAULTS = [_Fault("weights rounded to float16", _round_weights)]
