"""Non-maximum suppression: of several boxes around one object, keep the best."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, widen
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded, error_of, value_of


def intersection_over_union(a: Array, b: Array) -> Array:
    """The area of the intersection of two boxes, divided by the area of their union.

    a and b are [..., 4] and broadcast. A box is two opposite corners, (y1, x1, y2, x2), in either order.
    A box without area overlaps nothing.

    >>> float(intersection_over_union(np.array([0.0, 0, 1, 3]), np.array([1.0, 4, 0, 1])))
    0.5
    """
    return _compute_iou(_compute_edges(a), _compute_edges(b))


def _compute_edges(boxes: Array) -> list[Array]:
    """Top, left, bottom, right and area."""
    y1, x1, y2, x2 = (widen(boxes[..., k]) for k in range(4))
    top, left, bottom, right = np.minimum(y1, y2), np.minimum(x1, x2), np.maximum(y1, y2), np.maximum(x1, x2)
    return [top, left, bottom, right, (bottom - top) * (right - left)]


def _compute_iou(a: list[Array], b: list[Array]) -> Array:
    (a_top, a_left, a_bottom, a_right, a_area), (b_top, b_left, b_bottom, b_right, b_area) = a, b
    height = np.maximum(np.minimum(a_bottom, b_bottom) - np.maximum(a_top, b_top), 0)
    width = np.maximum(np.minimum(a_right, b_right) - np.maximum(a_left, b_left), 0)
    intersection = height * width
    union = a_area + b_area - intersection
    return intersection / np.where(union > 0, union, 1)


def _compute_decay(overlap: Array, sigma: float) -> Array:
    return np.exp(overlap * overlap * (-0.5 / sigma))


def non_max_suppression(
    boxes: Array,
    scores: Array,
    *,
    limit: int,
    iou_threshold: float,
    score_threshold: float = -np.inf,
    inclusive: bool = False,
    sigma: float = 0.0,
) -> Array:
    """The indices of up to `limit` boxes: select the best remaining one, suppress those that overlap it, and repeat.

    boxes is [N, 4] and scores is [N]. Only scores above `score_threshold` count, and ties select the first.
    A box is dropped if its intersection over union exceeds `iou_threshold`. With a positive `sigma` (Soft-NMS,
    Bodla et al. 2017) the scores of those that stay are multiplied by exp(-iou^2 / (2 sigma)).

    TFLite's builtin ops also drop a box that only equals the threshold (`inclusive`); TensorFlow and ONNX keep it.

    >>> boxes = np.array([[0.0, 0, 1, 3], [0, 1, 1, 4], [5, 5, 6, 6]])
    >>> non_max_suppression(boxes, np.array([0.8, 0.9, 0.1]), limit=3, iou_threshold=0.4)
    array([1, 2])
    """
    if scores.ndim != 1 or boxes.shape != (len(scores), 4):
        raise ValueError(
            f"boxes has shape {list(boxes.shape)} and scores {list(scores.shape)}, expected [N, 4] and [N]"
        )
    candidates = np.flatnonzero(widen(scores) > score_threshold)
    edges, scores = _compute_edges(boxes[candidates]), widen(scores[candidates])
    chosen: list[np.intp] = []
    while len(chosen) < min(limit, len(candidates)) and scores[best := scores.argmax()] > score_threshold:
        chosen.append(best)
        overlap = _compute_iou(edges, [edge[best] for edge in edges])
        dropped = overlap >= iou_threshold if inclusive else overlap > iou_threshold
        dropped[best] = True
        if sigma > 0:
            scores = scores * _compute_decay(overlap, sigma)
            dropped |= ~(scores > score_threshold)
        scores = np.where(dropped, -np.inf, scores)
    return candidates[chosen].astype(np.int64)


def decayed_scores(boxes: Array, scores: Array, *, sigma: float) -> Array:
    """The score of each selected box at the time of its selection, given the boxes in selection order.

        y[i] = scores[i] * product over j < i of exp(-iou(boxes[i], boxes[j])^2 / (2 sigma))

    >>> decayed_scores(np.array([[0.0, 0, 1, 3], [0, 1, 1, 4]]), np.ones(2), sigma=0.125).round(3)
    array([1.   , 0.368])
    """
    if not sigma > 0:
        return widen(scores)
    decay = _compute_decay(intersection_over_union(boxes[:, None], boxes), sigma)
    return scores * np.where(np.tri(len(boxes), k=-1, dtype=bool), decay, 1).prod(axis=1)


# An overlap is at most 1 and takes about a dozen float32 roundings.
_OVERLAP_ERROR = 16 * 2.0**-24


def is_suppression(
    chosen: Sequence[int] | Array,
    boxes: Array,
    scores: Array,
    *,
    limit: int,
    iou_threshold: float,
    score_threshold: float = -np.inf,
    sigma: float = 0.0,
    reported: Array | None = None,
) -> bool:
    """Whether `chosen` is a valid result of `non_max_suppression`, up to tied scores and borderline overlaps.

    If scores are `reported` too, they must begin with the `decayed_scores` of the chosen boxes.

    >>> twins, equal = np.array([[0.0, 0, 1, 1], [0, 0, 1, 1]]), np.ones(2)
    >>> [is_suppression(chosen, twins, equal, limit=2, iou_threshold=0.5) for chosen in ([0], [1], [0, 1], [])]
    [True, True, False, False]
    """
    low = high = widen(scores)  # The interval of each score in a runtime.
    possible = certain = high > score_threshold
    edges = _compute_edges(boxes)
    for best in chosen:
        if not (0 <= best < len(scores) and possible[best]) or high[best] < low[certain].max(initial=-np.inf):
            return False
        overlap, others = _compute_iou(edges, [edge[best] for edge in edges]), np.arange(len(scores)) != best
        if sigma > 0:
            decay, error_bound = _compute_decay(overlap, sigma), _OVERLAP_ERROR * (overlap > 0) * (1 + overlap / sigma)
            low, high = decay * (low - error_bound * np.abs(low)), decay * (high + error_bound * np.abs(high))
        possible = possible & others & (overlap <= iou_threshold + _OVERLAP_ERROR) & (high > score_threshold)
        certain = certain & others & (overlap * (1 + _OVERLAP_ERROR) < iou_threshold) & (low > score_threshold)
    if len(chosen) > limit or (len(chosen) < limit and certain.any()):
        return False
    return reported is None or are_decayed_scores(reported[: len(chosen)], boxes[chosen], scores[chosen], sigma=sigma)


def are_decayed_scores(y: Array, boxes: Array, scores: Array, *, sigma: float) -> bool:
    """Whether y is `decayed_scores` of these boxes, within the rounding of y's type.

    >>> are_decayed_scores(np.float32([1, 0.5]), np.array([[0.0, 0, 1, 3], [0, 1, 1, 4]]), np.ones(2), sigma=0.125)
    False
    """
    operands: list[Any] = [Bounded(x, 0.0, Arithmetic.of(y.dtype)) for x in (boxes, scores)]
    expected = decayed_scores(*operands, sigma=sigma)
    return bool((np.abs(y - value_of(expected)) <= error_of(expected)).all())
