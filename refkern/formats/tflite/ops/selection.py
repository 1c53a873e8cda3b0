"""Argmax and argmin, top-k, unique and non-maximum suppression."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import read_integer
from refkern.formats.tflite.ops import QUANTIZED, register
from refkern.ir.traits import OpCategory
from refkern_kernels import detection, selection
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import value_of
from refkern_kernels.layout import pad

_ORDERED_TYPES = f"float16 float32 int8 int16 int32 int64 uint8 {QUANTIZED}"


def _compute_arg_extreme(op: OpContext, x: Array, axis: Array) -> Array:
    return selection.arg_extreme(x, axis=read_integer(axis), largest=op.node.op == "ARG_MAX").astype(
        op.outputs[0].dtype
    )


def _is_valid_arg_extreme(op: OpContext, outputs: Sequence[Array], x: Array, axis: Array, **options: Any) -> bool:
    return selection.picks_equal_values(x, _compute_arg_extreme(op, x, axis), outputs[0], axis=read_integer(axis))


@register(
    "ARG_MAX",
    kind="exact",
    types=f"{_ORDERED_TYPES} bool",
    tie=_is_valid_arg_extreme,
    category=OpCategory.EXTREMUM,
    kernel=selection.arg_extreme,
)
def arg_max(op: OpContext, x: Array, axis: Array, *, output_type: Any = None) -> Array:
    """The index of the largest value along `axis`; the first one if there is a tie."""
    return _compute_arg_extreme(op, x, axis)


@register(
    "ARG_MIN",
    kind="exact",
    types=f"{_ORDERED_TYPES} bool",
    tie=_is_valid_arg_extreme,
    category=OpCategory.EXTREMUM,
    kernel=selection.arg_extreme,
)
def arg_min(op: OpContext, x: Array, axis: Array, *, output_type: Any = None) -> Array:
    """The index of the smallest value along `axis`; the first one if there is a tie."""
    return _compute_arg_extreme(op, x, axis)


def _is_valid_top_k(op: OpContext, outputs: Sequence[Array], x: Array, k: Array) -> bool:
    values, indices = outputs
    return selection.is_top_k(values, indices, x, read_integer(k), axis=-1)


@register(
    "TOPK_V2",
    kind="exact",
    types=_ORDERED_TYPES,
    tie=_is_valid_top_k,
    category=OpCategory.EXTREMUM,
    kernel=selection.top_k,
)
def top_k(op: OpContext, x: Array, k: Array) -> tuple[Array, Array]:
    """The k largest values along the last axis, largest first, and their indices."""
    values, indices = selection.top_k(x, read_integer(k), axis=-1)
    return values, indices.astype(op.outputs[1].dtype)


@register("UNIQUE", kind="exact", types=_ORDERED_TYPES, kernel=selection.unique)
def unique(op: OpContext, x: Array, *, idx_out_type: Any = None) -> tuple[Array, Array]:
    """The distinct values of a vector in the order in which they appear, and the index of each element among them."""
    if x.ndim != 1:
        raise ValueError(f"expected a vector, got shape {list(x.shape)}")
    values, _, inverse, _ = selection.unique(x, ascending=False)
    return values, inverse.astype(op.outputs[1].dtype)


def _read_criteria(
    limit: Array, iou_threshold: Array, score_threshold: Array, sigma: Array | None = None
) -> dict[str, Any]:
    iou, score, sigma_value = iou_threshold.item(), score_threshold.item(), 0.0 if sigma is None else sigma.item()
    if read_integer(limit) < 0 or sigma_value < 0:
        raise ValueError("neither the number of boxes nor sigma can be negative")
    return {"limit": read_integer(limit), "iou_threshold": iou, "score_threshold": score, "sigma": sigma_value}


def _is_valid_suppression(
    op: OpContext, outputs: Sequence[Array], boxes: Array, scores: Array, *criteria: Array
) -> bool:
    selected, reported = outputs[0][: read_integer(outputs[-1])], outputs[1] if len(outputs) == 3 else None
    return detection.is_suppression(selected, boxes, scores, reported=reported, **_read_criteria(*criteria))


def _suppress(boxes: Array, scores: Array, criteria: dict[str, Any]) -> tuple[Array, Array, Array]:
    selected = detection.non_max_suppression(value_of(boxes), value_of(scores), inclusive=True, **criteria)
    decayed = detection.decayed_scores(boxes[selected], scores[selected], sigma=criteria["sigma"])
    padding = [(0, criteria["limit"] - len(selected))]
    return pad(selected.astype(np.int32), padding), pad(decayed, padding), np.array(len(selected), np.int32)


@register(
    "NON_MAX_SUPPRESSION_V4",
    kind="exact",
    types="float32",
    tie=_is_valid_suppression,
    kernel=detection.non_max_suppression,
)
def non_max_suppression(
    op: OpContext, boxes: Array, scores: Array, limit: Array, iou_threshold: Array, score_threshold: Array
) -> tuple[Array, Array]:
    """The indices of the boxes that no overlapping box suppresses, zero-padded to `limit`, and their count."""
    selected, _, count = _suppress(boxes, scores, _read_criteria(limit, iou_threshold, score_threshold))
    return selected, count


@register(
    "NON_MAX_SUPPRESSION_V5",
    types="float32",
    tie=_is_valid_suppression,
    kernel=(detection.non_max_suppression, detection.decayed_scores),
)
def soft_non_max_suppression(
    op: OpContext, boxes: Array, scores: Array, limit: Array, iou_threshold: Array, score_threshold: Array, sigma: Array
) -> tuple[Array, Array, Array]:
    """The selected indices, scores and count. With a positive sigma, an overlap also lowers the score of a box."""
    return _suppress(boxes, scores, _read_criteria(limit, iou_threshold, score_threshold, sigma))
