"""One row per op: its worst verdict over all samples, and where the runtime executed it."""

from dataclasses import asdict, dataclass
from typing import Any

from refkern.analysis.numerics.comparison import ExactMatch, Verdict, VerificationResult
from refkern.analysis.verification.findings import CheckFinding
from refkern.analysis.verification.results import ModelResult
from refkern.ir.graph import Node
from refkern.reporting.findings import NodeRef
from refkern.reporting.report import Coverage


@dataclass(frozen=True)
class OpResult:
    node: NodeRef
    verdict: Verdict
    reason: str
    error_ratio: float
    magnitude: float | None
    covered_by: int | None
    provider: str | None  # None unless a provider was requested.
    is_delegated: bool | None  # None unless the runtime has a delegate.
    exact_match: ExactMatch | None  # None unless one profile reproduces a quantized op on every verified sample.

    def to_json(self) -> dict[str, Any]:
        required = {"verdict": self.verdict, "error_ratio": self.error_ratio, "magnitude": self.magnitude}
        optional = {
            "provider": self.provider,
            "delegated": self.is_delegated,
            "covered_by": self.covered_by,
            "reason": self.reason or None,
            "bit_exact": asdict(self.exact_match) if self.exact_match else None,
        }
        return self.node.to_json() | required | {key: value for key, value in optional.items() if value is not None}


def build_op_results(model_result: ModelResult, nodes: list[Node]) -> list[OpResult]:
    return [_build_op_result(model_result, node) for node in nodes]


def compute_coverage(op_results: list[OpResult]) -> Coverage:
    return Coverage(sum(op.verdict != "unchecked" for op in op_results), len(op_results))


def _build_op_result(model_result: ModelResult, node: Node) -> OpResult:
    worst = model_result.node_results.get(node) or VerificationResult("unchecked", "it was not run")
    placement, delegated_nodes, magnitude = model_result.placement, model_result.delegated_nodes, worst.magnitude
    if placement and worst.is_verified and (reason := placement.get_fallback_reason(node)):
        worst = VerificationResult("unchecked", reason)
    return OpResult(
        node=NodeRef.from_node(node),
        verdict=worst.verdict,
        reason=worst.reason,
        error_ratio=min(worst.error_ratio, CheckFinding.MAX_ERROR_RATIO),
        magnitude=magnitude,
        covered_by=worst.covered_by,
        provider=placement.get_provider(node) if placement else None,
        is_delegated=None if delegated_nodes is None else node in delegated_nodes,
        exact_match=worst.exact_match if worst.is_verified else None,
    )
