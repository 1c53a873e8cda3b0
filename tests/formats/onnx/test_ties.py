"""Where ONNX allows several results, an adapter's `tie` accepts the valid ones and rejects the others."""

import numpy as np
import pytest

import refkern
from refkern.formats.onnx.builder import build_op_model
from refkern_kernels.accuracy import Arithmetic

f32, i64 = np.float32, np.int64
RAMP = np.arange(6, dtype=f32)
FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
TRAINING = [f32([1, 2]), f32(0.5), np.array(True)]


def capture_executor(op, operands, **options):
    proto, feed = build_op_model(op, operands, **options)
    calls = []
    refkern.load(proto).run(
        feed, observer=lambda executor, operands, results, frame: calls.append((executor, operands))
    )
    return calls[0]


@pytest.mark.parametrize(
    ("op", "operands", "options", "outputs", "accepted"),
    [
        # Output 2 of 4 lies at 2 * 6 / 4 = 3, which a float32 scale can turn into 2.9999998.
        ("Resize", [RAMP, None, None, i64([4])], FLOOR, [f32([0, 1, 2, 4])], True),
        ("Resize", [RAMP, None, None, i64([4])], FLOOR, [f32([0, 2, 3, 4])], False),
        ("Resize", [RAMP, None, None, i64([3])], FLOOR, [f32([0, 1, 4])], False),
        ("Resize", [RAMP, None, f32([0.5])], {}, [f32([1, 3, 5])], False),
        ("Resize", [np.uint8([0, 7]), None, f32([2])], {"mode": "linear"}, [np.uint8([0, 1, 5, 7])], True),
        ("Resize", [np.uint8([0, 7]), None, f32([2])], {"mode": "linear"}, [np.uint8([0, 3, 7, 7])], False),
        ("Upsample", [RAMP[:2], f32([3])], {"opset": 9}, [f32([0, 0, 0, 0, 1, 1])], True),
        ("Upsample", [RAMP[:2], f32([2])], {"opset": 9}, [f32([0, 0, 0, 1])], False),
        ("TopK", [f32([5, 9, 5]), i64([2])], {}, [f32([9, 5]), i64([1, 2])], True),
        ("TopK", [f32([5, 9, 5]), i64([2])], {}, [f32([5, 9]), i64([0, 1])], False),
        ("TopK", [f32([5, 9, 5]), i64([2])], {"sorted": 0}, [f32([5, 9]), i64([0, 1])], True),
        ("TopK", [f32([5, 5, 1]), i64([2])], {}, [f32([5, 5]), i64([0, 0])], False),
        ("Dropout", [RAMP], {"opset": 10}, [RAMP, np.zeros(6, bool)], True),
        ("Dropout", [RAMP], {"opset": 10}, [RAMP / 2, np.ones(6, bool)], False),
        ("Dropout", TRAINING, {}, [f32([0, 4])], True),
        ("Dropout", TRAINING, {}, [f32([0, 2])], False),
        ("Dropout", TRAINING[:2], {}, [f32([0, 4])], False),
    ],
)
def test_tie(op, operands, options, outputs, accepted):
    executor, operands = capture_executor(op, operands, results=len(outputs), **options)
    assert executor.adapter.tie(executor, outputs, *operands, **executor.node.attributes) == accepted


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_bound_detects_float16(mode):
    x = np.random.default_rng(0).standard_normal((20, 20)).astype(f32)
    executor, operands = capture_executor("Resize", [x, None, None, i64([33, 47])], mode=mode)
    (bound,) = executor.compute_bounds(operands, Arithmetic.of(f32))
    assert (np.abs(bound.value.astype(np.float16) - bound.value) > bound.error).mean() > 0.5
