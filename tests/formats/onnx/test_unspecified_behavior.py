"""Where the standard leaves a result unspecified, `check` accepts each valid one and still rejects a wrong one."""

import numpy as np
import pytest
from onnx import TensorProto

import refkern
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.node_verifier import verify_node
from refkern.formats.onnx.builder import build_op_model
from tests.support.onnx_runtimes import run_onnxruntime


def compute_verdict(proto, feed, actual):
    model = refkern.load(proto)
    with np.errstate(all="ignore"):
        policy = TolerancePolicy(model.format, "onnxruntime")
        return verify_node(policy, model.graph, model.graph.nodes[0], list(feed.values()), actual).verdict


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_window_rounding_is_accepted_and_shift_is_wrong(op, periodic):
    proto, feed = build_op_model(op, [np.int64(1024)], periodic=periodic)
    (actual,) = run_onnxruntime(proto.SerializeToString(), feed)
    assert compute_verdict(proto, feed, [actual]) != "wrong"
    assert compute_verdict(proto, feed, [np.roll(actual, 1)]) == "wrong"


@pytest.mark.parametrize(
    ("x", "to", "valid", "wrong", "expected"),
    [
        (np.float32([1.5, 300]), TensorProto.UINT8, np.uint8([1, 255]), np.uint8([2, 255]), "unchecked"),
        (np.float32([1e20]), TensorProto.STRING, np.array(["1e+20"], object), np.array(["1e+21"], object), "rounding"),
        (np.float64([2049 + 1e-9]), TensorProto.FLOAT16, np.float16([2048]), np.float16([2052]), "rounding"),
    ],
)
def test_casts(x, to, valid, wrong, expected):
    proto, feed = build_op_model("Cast", [x], to=to)
    assert (compute_verdict(proto, feed, [valid]), compute_verdict(proto, feed, [wrong])) == (expected, "wrong")


@pytest.mark.parametrize(("op", "sign"), [("ArgMax", 1), ("ArgMin", -1)])
def test_only_half_precision_may_pick_another_of_equal_values(op, sign):
    x = sign * np.float32([[7, 1, 7]])
    half, single = (build_op_model(op, [x.astype(dtype)], axis=1) for dtype in (np.float16, np.float32))
    assert [compute_verdict(*half, [np.int64([[i]])]) for i in range(3)] == ["exact", "wrong", "rounding"]
    assert compute_verdict(*single, [np.int64([[2]])]) == "wrong"


def test_float16_grid_sample_with_large_reflected_coordinates_is_unchecked():
    random = np.random.default_rng(0)
    x, grid = random.normal(size=(1, 2, 32, 32)), random.normal(0, 300, (1, 16, 16, 2))
    options = {"mode": "cubic", "padding_mode": "reflection"}
    proto, feed = build_op_model("GridSample", [np.float32(x), np.float32(grid)], **options)
    (actual,) = run_onnxruntime(proto.SerializeToString(), feed)
    half = build_op_model("GridSample", [np.float16(x), np.float16(grid)], **options)
    assert compute_verdict(*half, [np.float16(actual)]) == "unchecked"
    assert compute_verdict(*half, [np.float16(actual + 30)]) == "wrong"


def test_dequantizing_may_multiply_before_it_subtracts():
    x, scale, zero = np.arange(256, dtype=np.uint8), np.float32(0.0123), np.uint8(131)
    model = build_op_model("DequantizeLinear", [x, scale, zero])
    assert compute_verdict(*model, [x * scale - zero * scale]) == "rounding"
    assert compute_verdict(*model, [(x * scale - zero * scale) * np.float32(1.00001)]) == "wrong"


def test_empty_string_may_split_into_no_substring():
    proto, feed = build_op_model("StringSplit", [np.array(["a,b", ""], object)], results=2, delimiter=",")
    substrings, counts = run_onnxruntime(proto.SerializeToString(), feed)
    assert (
        compute_verdict(proto, feed, [substrings, counts]),
        compute_verdict(proto, feed, [substrings, counts * 0]),
    ) == ("rounding", "wrong")


def test_a_classifier_may_pick_either_of_two_equal_scores():
    x = np.float32([[1, 1], [2, 1]])
    options = {"coefficients": [1.0, 0.0, 0.0, 1.0], "classlabels_ints": [7, 9]}
    proto, feed = build_op_model("LinearClassifier", [x], domain="ai.onnx.ml", opset=1, results=2, **options)
    assert [compute_verdict(proto, feed, [np.int64(labels), x]) for labels in ([9, 7], [9, 9])] == [
        "unchecked",
        "wrong",
    ]
