"""Verify tensors that lie several ops after the last captured ones."""

from collections.abc import Mapping
from typing import Any

from refkern.analysis.numerics.comparison import VerificationResult
from refkern.analysis.numerics.perturbation import verify_with_propagated_error
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.exactness import require_exact_tensors
from refkern.analysis.verification.qdq_layer import verify_qdq_layer
from refkern.analysis.verification.region_emulation import refine_by_emulation
from refkern.ir.graph import Graph, Value
from refkern.ir.traits import OpCategory


def verify_tensors(
    policy: TolerancePolicy,
    graph: Graph,
    feed: Mapping[str, Value],
    actual: Mapping[str, Value],
    state: dict[Any, Any] | None = None,
    *,
    whole_graph: Graph | None = None,
) -> dict[str, VerificationResult]:
    """Verify each tensor in `actual` that `graph` produces: by propagated error, and a sharper test where one applies.

    `whole_graph` is given if `graph` consists of its ops that could not be verified one by one. Only then are they
    searched for small faults, which in any other graph the verification of each op has found.
    """
    results, expected = verify_with_propagated_error(policy, graph, feed, actual, state)
    if policy.exact_like:
        return require_exact_tensors(policy, graph, feed, actual, state, results)
    values, producers = {"": None, **graph.constants, **feed, **actual}, graph.producers
    for name, result in results.items():
        if result.verdict == "exact":
            continue
        node = producers[name]
        is_conversion = node.category in (OpCategory.QUANTIZE, OpCategory.DEQUANTIZE)
        if is_conversion and (layer_result := verify_qdq_layer(policy, whole_graph or graph, values, name)):
            results[name] = layer_result
        elif whole_graph:
            results[name] = refine_by_emulation(policy, graph, values, node, name, expected[name], result)
    return results
