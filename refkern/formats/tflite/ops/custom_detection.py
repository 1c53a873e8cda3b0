"""The postprocessing op of the detection models of TensorFlow's Object Detection API."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.plugins import parse_custom_options
from refkern_kernels._arrays import Array, widen
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded
from refkern_kernels.detection import non_max_suppression


@dataclass(frozen=True)
class _Options:
    max_detections: int
    num_classes: int
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    nms_score_threshold: float = 0.0
    max_classes_per_detection: int = 1
    detections_per_class: int = 100
    use_regular_nms: bool = False

    @staticmethod
    def parse(custom_options: bytes) -> _Options:
        options = parse_custom_options(custom_options)
        # Names that start with an underscore are internal to the converter.
        return _Options(**{name: value for name, value in options.items() if not name.startswith("_")})


def _read_operands(op: OpContext, operands: tuple[Array, ...], options: _Options) -> tuple[Array, Array, Array]:
    """Offsets [boxes, 4], scores [boxes, classes] without the background class, and anchors [boxes, 4]."""
    offsets, scores, anchors = (
        op.cast(tensor.quantization.dequantize(x), np.float32) if tensor.quantization else x
        for tensor, x in zip(op.inputs, operands)
    )
    if offsets.shape[:-1] != (1, len(anchors)) or scores.shape[:-1] != (1, len(anchors)):
        raise ValueError(f"boxes {list(offsets.shape)} and scores {list(scores.shape)} need one row per anchor")
    if scores.shape[2] - options.num_classes not in (0, 1) or options.num_classes < 1:
        raise ValueError(f"{scores.shape[2]} scores per box do not fit {options.num_classes} classes")
    return widen(offsets[0, :, :4]), scores[0, :, -options.num_classes :], widen(anchors)


def _decode_boxes(offsets: Array, anchors: Array, options: _Options) -> tuple[Array, Array]:
    """An anchor is (y, x, height, width). An offset is a translation relative to its size, and a log scale."""
    scaled = offsets / np.array([options.y_scale, options.x_scale, options.h_scale, options.w_scale], np.float32)
    return scaled[:, :2] * anchors[:, 2:] + anchors[:, :2], 0.5 * np.exp(scaled[:, 2:]) * anchors[:, 2:]


def _to_corners(centers: Array, half_sizes: Array) -> Array:
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=1)


def _select_detections(boxes: Array, scores: Array, options: _Options) -> tuple[Array, Array]:
    """The box and the class of each result, as [detections, classes per detection]."""

    def suppress(scores: Array, limit: int) -> Array:
        score_threshold = np.nextafter(
            float(np.float32(options.nms_score_threshold)), -np.inf
        )  # The threshold itself passes.
        iou_threshold = float(np.float32(options.nms_iou_threshold))
        return non_max_suppression(
            boxes, scores, limit=limit, iou_threshold=iou_threshold, score_threshold=score_threshold
        )

    if not options.use_regular_nms:
        selected = suppress(scores.max(axis=1), options.max_detections)
        classes = np.argsort(-scores[selected], axis=1, kind="stable")[:, : options.max_classes_per_detection]
        return np.broadcast_to(selected[:, None], classes.shape), classes
    per_class = [suppress(column, min(options.detections_per_class, options.max_detections)) for column in scores.T]
    selected, classes = np.concatenate(per_class), np.repeat(np.arange(len(per_class)), list(map(len, per_class)))
    best = np.argsort(-scores[selected, classes], kind="stable")[: options.max_detections, None]
    return selected[best], classes[best]


def _compute_output_indices(shape: tuple[int, ...], options: _Options) -> Array:
    stride = 1 if options.use_regular_nms else options.max_classes_per_detection
    return np.add.outer(np.arange(shape[0]) * stride, np.arange(shape[1]))


def _is_valid_detection(op: OpContext, outputs: list[Array], *operands: Array, custom_options: bytes) -> bool:
    """Equal scores may come in any order and boxes may differ by rounding. LiteRT never clears the unused slots."""
    options = _Options.parse(custom_options)
    expected = detection_postprocess(op, *operands, custom_options=custom_options)
    if [y.shape for y in outputs] != [y.shape for y in expected] or outputs[3] != expected[3]:
        return False
    offsets, scores, anchors = _read_operands(op, operands, options)
    # `Bounded` is duck-typed as an array.
    bounded: Any = Bounded(offsets, 0.0, Arithmetic.of(np.float32))
    boxes: Any = _to_corners(*_decode_boxes(bounded, anchors, options))
    classes_per_detection = (
        1 if options.use_regular_nms else min(options.max_classes_per_detection, options.num_classes)
    )
    indices = _compute_output_indices((int(expected[3][0]), classes_per_detection), options).ravel()
    actual_rows = np.column_stack([y[0, indices] for y in outputs[:3]])

    def is_candidate(row: Array) -> bool:
        is_within_bound = (np.abs(boxes.value - row[:4]) <= boxes.error).all(axis=1)
        return row[4] in range(options.num_classes) and row[5] in scores[is_within_bound, int(row[4])]

    expected_rows = np.column_stack([y[0, indices] for y in expected[:3]])
    has_equal_distinct_count = len(np.unique(actual_rows, axis=0)) == len(np.unique(expected_rows, axis=0))
    return (
        np.array_equal(actual_rows[:, 5], expected_rows[:, 5])
        and has_equal_distinct_count
        and all(map(is_candidate, actual_rows))
    )


@register(
    "TFLite_Detection_PostProcess", domain="custom", kind="exact", tie=_is_valid_detection, kernel=non_max_suppression
)
def detection_postprocess(
    op: OpContext, offsets: Array, scores: Array, anchors: Array, *, custom_options: bytes
) -> tuple:
    """Decode boxes from anchors and apply non-maximum suppression. Returns boxes, classes, scores and their count."""
    options = op.memoize("options", lambda: _Options.parse(custom_options))
    offsets, scores, anchors = _read_operands(op, (offsets, scores, anchors), options)
    boxes = _to_corners(*(op.cast(part, np.float32) for part in _decode_boxes(offsets, anchors, options)))
    selected, classes = _select_detections(boxes, scores, options)
    limits.require_size([count := options.max_detections * options.max_classes_per_detection, 6])
    table = np.zeros((1, count, 6), boxes.dtype)
    table[0, _compute_output_indices(selected.shape, options)] = np.dstack(
        [boxes[selected], classes, scores[selected, classes]]
    )
    return table[..., :4].copy(), table[..., 4].copy(), table[..., 5].copy(), np.array([len(selected)], boxes.dtype)
