"""Find the origin of a run's NaN, overflow or exploding activations."""

from collections.abc import Mapping

import numpy as np

from refkern.analysis.nonfinite.context import DiagnosisContext
from refkern.analysis.nonfinite.float16 import find_out_of_range_operands, find_underflowed_epsilons
from refkern.analysis.nonfinite.growth import ExplodingActivations, detect_exploding_activations
from refkern.analysis.nonfinite.infinities import find_computed_infinities, find_external_infinities
from refkern.analysis.nonfinite.nans import (
    NanFinding,
    find_output_nans,
    find_suppressed_input_nans,
    find_suppressed_nans,
)
from refkern.analysis.nonfinite.observer import NonFiniteObserver
from refkern.analysis.nonfinite.wraparound import find_wraparounds
from refkern.execution.context import Precision
from refkern.inputs.binding import Feed
from refkern.ir.graph import Value
from refkern.model import Model
from refkern.reporting.findings import Finding

__all__ = ["ExplodingActivations", "NanFinding", "NonFiniteObserver", "diagnose_run"]

# The order matters: each skips the ops that an earlier one has reported.
_DIAGNOSES = (
    find_output_nans,
    find_computed_infinities,
    find_external_infinities,
    find_suppressed_nans,
    find_suppressed_input_nans,
)


def diagnose_run(
    model: Model, feed: Feed, observer: NonFiniteObserver, outputs: Mapping[str, Value], precision: Precision
) -> list[Finding]:
    """The findings about a run that `observer` has observed."""
    context = DiagnosisContext(model, feed, observer, outputs)
    with np.errstate(all="ignore"):
        findings = [finding for diagnose in _DIAGNOSES for finding in diagnose(context)]
        if precision == "float16":
            underflows = find_underflowed_epsilons(model.graph, findings)
            findings = [*find_out_of_range_operands(model.graph, feed), *findings, *underflows]
        has_output_nan = any(isinstance(finding, NanFinding) for finding in findings)
        growth = detect_exploding_activations(context, has_output_nan)
        return [*growth, *findings, *find_wraparounds(observer.integer_observer)]
