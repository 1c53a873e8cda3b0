"""The ops at the end of an object detector."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.ops import register
from refkern_kernels import detection
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import value_of
from refkern_kernels.layout import pad


def _build_options(
    max_output_size: Array, iou_threshold: Array, score_threshold: Array | float = -np.inf, sigma: Array | float = 0.0
) -> dict[str, Any]:
    thresholds = {
        "iou_threshold": float(iou_threshold),
        "score_threshold": float(score_threshold),
        "sigma": float(sigma),
    }
    if float(sigma) > 0:  # Scores then only decay, however large the overlap.
        thresholds["iou_threshold"] = np.inf
    return {"limit": max_output_size.item(), **thresholds}


def _is_valid_suppression(
    op: OpContext, outputs: Sequence[Array], boxes: Array, scores: Array, *parameters: Array, **_: object
) -> bool:
    selected = outputs[0][: outputs[-1].item()] if len(outputs) > 1 else outputs[0]
    selected_scores = outputs[1] if len(outputs) == 3 else None
    return detection.is_suppression(selected, boxes, scores, reported=selected_scores, **_build_options(*parameters))


@register(
    "NonMaxSuppressionV2",
    "NonMaxSuppressionV3",
    "NonMaxSuppressionV4",
    kind="exact",
    tie=_is_valid_suppression,
    kernel=detection.non_max_suppression,
)
@register("NonMaxSuppressionV5", tie=_is_valid_suppression, kernel=detection.non_max_suppression)
def non_max_suppression(
    op: OpContext, boxes: Array, scores: Array, *parameters: Array, pad_to_max_output_size: bool = False
) -> tuple:
    """Non-maximum suppression: the indices of the selected boxes, in V5 their scores, and their count."""
    options = _build_options(*parameters)
    selected = detection.non_max_suppression(value_of(boxes), value_of(scores), **options)
    padding = [(0, options["limit"] - len(selected) if pad_to_max_output_size else 0)]
    indices, count = pad(selected, padding).astype(np.int32), np.array(len(selected), np.int32)
    if op.node.op != "NonMaxSuppressionV5":
        return indices, count
    selected_scores = detection.decayed_scores(boxes[selected], scores[selected], sigma=options["sigma"])
    return indices, pad(selected_scores, padding), count
