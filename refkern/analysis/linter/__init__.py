"""Find faults in a model without running it. Each module holds a group of rules with their finding classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from refkern.analysis.linter.batch_statistics import find_batch_statistics
from refkern.analysis.linter.biases import find_bias_overflows
from refkern.analysis.linter.coarse_scales import (
    CoarseScale,
    MaskScale,
    SharedConcatScale,
    find_mask_scales,
    find_shared_concat_scales,
)
from refkern.analysis.linter.connectivity import find_cycles, find_missing_tensors, find_repeated_tensors
from refkern.analysis.linter.conversion import find_dynamic_batch_loops
from refkern.analysis.linter.quantization import (
    BadQuantization,
    ImpossibleScale,
    InvalidQuantization,
    find_invalid_axes,
    find_invalid_parameters,
)
from refkern.analysis.linter.scope import build_scopes
from refkern.analysis.linter.selects import find_selects_as_products
from refkern.analysis.linter.training import (
    BatchNormTrainingMode,
    LiveDropout,
    RandomOp,
    find_random_ops,
    find_training_batch_norms,
    find_training_outputs,
)
from refkern.analysis.linter.unsupported_ops import UnsupportedOp, find_unsupported_ops
from refkern.analysis.linter.weights import MissingVariance, find_invalid_variances, find_non_finite_weights
from refkern.model import Model
from refkern.reporting.findings import SEVERITIES, Finding, NodeRef, Severity

__all__ = [
    "BadQuantization",
    "BatchNormTrainingMode",
    "CoarseScale",
    "ImpossibleScale",
    "InvalidQuantization",
    "LiveDropout",
    "MaskScale",
    "MissingVariance",
    "RandomOp",
    "SharedConcatScale",
    "Symptom",
    "UnsupportedOp",
    "find_related_lint",
    "find_unsupported_ops",
    "lint_model",
]

_CONNECTIVITY_RULES = (find_missing_tensors, find_cycles, find_repeated_tensors)
# These take all scopes at once, and report one finding for the whole model.
_TRAINING_RULES = (find_training_batch_norms, find_random_ops, find_batch_statistics, find_training_outputs)
_VALUE_RULES = (
    find_non_finite_weights,
    find_invalid_variances,
    find_invalid_parameters,
    find_invalid_axes,
    find_bias_overflows,
    find_shared_concat_scales,
    find_mask_scales,
    find_selects_as_products,
    find_dynamic_batch_loops,
)


@dataclass(frozen=True)
class Symptom:
    """What another command observed at `nodes`. A lint finding of `cause_types` explains it from any node."""

    severity: Severity
    nodes: Sequence[NodeRef]
    cause_types: tuple[type[Finding], ...] = ()

    def is_explained_by(self, cause: Finding) -> bool:
        nodes = {replace(node, iteration=None) for node in self.nodes}
        return isinstance(cause, self.cause_types) or not nodes.isdisjoint(cause.nodes)


def lint_model(model: Model) -> list[Finding]:
    """The findings of all rules, the most severe first."""
    scopes = build_scopes(model)
    findings = [finding for rule in _CONNECTIVITY_RULES for scope in scopes for finding in rule(scope)]
    findings += [finding for rule in _TRAINING_RULES for finding in rule(scopes)]
    findings += [finding for rule in _VALUE_RULES for scope in scopes for finding in rule(scope)]
    findings += find_unsupported_ops(model)
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def find_related_lint(model: Model, observed: Iterable[Symptom | Finding]) -> list[Finding]:
    """The lint findings that explain the observed errors and warnings, capped at the severity of what they explain."""
    symptoms = [
        item if isinstance(item, Symptom) else Symptom(item.severity, item.nodes)
        for item in observed
        if item.severity != "note"
    ]
    causes = []
    for cause in lint_model(model) if symptoms else ():
        if ranks := [SEVERITIES.index(symptom.severity) for symptom in symptoms if symptom.is_explained_by(cause)]:
            rank = max(SEVERITIES.index(cause.severity), min(ranks))
            causes.append(replace(cause, severity=SEVERITIES[rank]))
    return causes
