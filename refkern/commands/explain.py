"""`refkern explain`: an op's semantics, or the derivation of one output element."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from refkern.analysis.explanation.element_report import explain_element
from refkern.analysis.explanation.op_report import explain_op
from refkern.errors import RefkernError
from refkern.inputs.binding import bind_inputs
from refkern.inputs.options import InputOptions
from refkern.model import load
from refkern.reporting.report import FailOn, Report

_MODEL_SUFFIXES = (".tflite", ".onnx", ".pb", ".keras")


def explain(
    subject: Any,
    inputs: Any = None,
    *,
    op: str | int | None = None,
    at: str | Sequence[int] | None = None,
    dim: Mapping[str, int] | None = None,
    image_range: Sequence[float] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    like: str | None = None,
    signature: str | None = None,
    fail_on: FailOn = "error",
) -> Report:
    """Explain an op, given its name in any format; or, given a model, element `at` of the output of node `op`."""
    has_inputs = inputs is not None and not (isinstance(inputs, list) and not inputs)
    may_be_op_name = isinstance(subject, str) and os.sep not in subject and not subject.endswith(_MODEL_SUFFIXES)
    if may_be_op_name and op is None and at is None and not has_inputs:
        try:
            return replace(explain_op(subject), fail_on=fail_on)
        except RefkernError:
            if not os.path.exists(subject):
                raise
    model = load(subject, signature=signature)
    model.get_context(like)  # Raises if `like` names no profile.
    options = InputOptions(dim=dim, image_range=image_range, mean=mean, std=std)
    feed = bind_inputs(model.graph, inputs, options, model.format)
    return replace(explain_element(model, feed, op, at, like), fail_on=fail_on)
