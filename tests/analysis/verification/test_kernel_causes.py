"""`check` names and locates the common faults of a hand-written kernel, and names no cause that it cannot reproduce."""

import math

import numpy as np
import onnx.parser
import pytest

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model
from refkern.formats.tflite import builder as tflite
from refkern.formats.tflite.writer import write
from tests.support import DataGenerator
from tests.support import integer_kernels as kernels
from tests.support.golden_vectors import VECTORS, get_model_path, read_arrays, run_layer

LAYERS = [name for name, vector in VECTORS.items() if vector["family"] == "layers"] + ["tflite/conv_2d_int8"]
ON_PADDING = "Where: only where the window overlaps the padding"


def describe_error(name, y):
    (error,) = refkern.check(get_model_path(name), read_arrays(name, "input"), against={"y0": y}).errors
    return error.message


@pytest.mark.parametrize("name", LAYERS)
def test_truncation_is_named(name):
    for rounding, direction in (kernels.truncate_by_shift, "-infinity"), (kernels.truncate_by_cast, "zero"):
        message = describe_error(name, run_layer(name, rounding=rounding))
        assert "truncation in place of rounding" + ("." if "relu" in name else f" (toward {direction}") in message


@pytest.mark.parametrize("name", [name for name in LAYERS if "conv" in name and "int8" in name])
def test_padding_with_zero_is_named_and_located(name):
    message = describe_error(name, run_layer(name, pads_with_zero=True))
    assert "padding with 0 in place of the input's zero point" in message and ON_PADDING in message


@pytest.mark.parametrize("name", [name for name in LAYERS if "per_tensor" not in name])
@pytest.mark.parametrize("channel", [0, 3])
def test_one_multiplier_for_all_channels_is_named(name, channel):
    message = describe_error(name, run_layer(name, multiplier_index=channel))
    assert f"one multiplier for all channels (that of channel {channel})" in message
    if name == "tflite/conv_2d_int8":
        assert f"Where: in every channel except {channel}." in message


@pytest.mark.parametrize("name", LAYERS)
def test_a_missing_clamp_is_named_and_located(name):
    message = describe_error(name, run_layer(name, clamps=False))
    assert "wrap around" in message and "Where: only where the expected value saturates" in message
    if "relu" in name:
        assert "missing clamp: the fused activation RELU" in describe_error(
            name, run_layer(name, applies_activation=False)
        )


@pytest.mark.parametrize(
    "fault",
    [{"pads_with_zero": True}, {"multiplier_index": 0}, {"clamps": False}, {"rounding": kernels.truncate_by_shift}],
)
def test_a_cause_that_misses_one_element_is_not_named(fault):
    name = "tflite/conv_2d_int8_per_channel"
    y = run_layer(name, **fault)
    y[0, 2, 2, 4] ^= 16
    assert "Cause" not in describe_error(name, y)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"pads_with_zero": True}, "padding with 0 in place of the input's zero point, -37"),
        ({"multiplier_index": 4}, "one multiplier for all channels (that of channel 4)"),
        ({"clamps": False}, "wrap around"),
    ],
)
def test_a_fault_is_named_in_a_fused_qdq_layer(fault, cause):
    name = "onnx/qlinearconv_int8_per_channel"
    constants = read_arrays(name, "weights")
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (int8[1, 3, 5, 6] x0) => (int8[1, 10, 5, 6] y0) {
        x = DequantizeLinear(x0, x1, x2)
        w = DequantizeLinear<axis = 0>(x3, x4, x5)
        b = DequantizeLinear<axis = 0>(x8, bias_scale)
        y = Conv<pads = [1, 0, 1, 2]>(x, w, b)
        y0 = QuantizeLinear(y, x6, x7) }""")
    constants["bias_scale"] = constants["x1"] * constants["x4"]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, key) for key, x in constants.items())
    feed = read_arrays(name, "input")
    assert not refkern.check(model, feed, against={"y0": run_layer(name)}).errors
    y = run_layer(name, **fault)
    assert cause in refkern.check(model, feed, against={"y0": y}).errors[0].message
    y[0, 2, 2, 2] ^= 16
    assert "Cause" not in refkern.check(model, feed, against={"y0": y}).errors[0].message


def test_an_unknown_fault_on_the_padding_is_located():
    name = "onnx/conv_float32"
    y = read_arrays(name, "expected")["y0"]
    y[:, :, 0] += DataGenerator().floats(*y[:, :, 0].shape)
    y[:, :, :, -1] += DataGenerator(1).floats(*y[:, :, :, -1].shape)
    message = describe_error(name, y)
    assert ON_PADDING in message and "Cause" not in message


def test_padding_with_zero_is_named_in_an_int32_convolution():
    data = DataGenerator()
    x, w = data.quantized(1, 2, 4, 4, dtype=np.uint8), data.quantized(3, 2, 3, 3)
    model, feed = build_op_model("ConvInteger", [x, Constant(w), Constant(np.uint8(100))], pads=[1] * 4)
    padded = np.pad(x.astype(np.int32), [(0, 0), (0, 0), (1, 1), (1, 1)]) - 100
    y = np.einsum("ncyxij,ocij->noyx", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)), w)
    assert "zero point, 100" in refkern.check(model, feed, against={"y0": y}).errors[0].message


def test_a_missing_clamp_is_named_in_an_elementwise_op():
    x = np.arange(-200, 200, 7, dtype=np.float32)
    model, feed = build_op_model("QuantizeLinear", [x, Constant(np.float32(1)), Constant(np.int8(0))])
    (error,) = refkern.check(model, feed, against={"y0": x.astype(int).astype(np.int8)}).errors
    assert "outside [-128, 127] wrap around" in error.message


def test_an_ignored_attribute_is_named():
    x = DataGenerator().floats(20)
    model, feed = build_op_model("Elu", [x], alpha=0.5)
    (error,) = refkern.check(model, feed, against={"y0": np.where(x < 0, np.expm1(x), x)}).errors
    assert "ignores the attribute alpha=0.5" in error.message


X = DataGenerator().floats(6, 40)
ERF_GELU = X / 2 * (1 + np.vectorize(math.erf)(X / math.sqrt(2)))
TANH_GELU = X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X.astype(float) ** 3)))
DECOMPOSED_GELU = """<ir_version: 8, opset_import: ["": 17]> gelu (float[6, 40] x0) => (float[6, 40] y0)
<float root = {1.4142135}, float one = {1}, float half = {0.5}>
{ a = Div(x0, root) b = Erf(a) c = Add(b, one) d = Mul(x0, c) y0 = Mul(d, half) }"""


def build_tflite_gelu(approximate):
    output = tflite.make_output(np.float32, shape=X.shape)
    return write(tflite.build_op_model("GELU", [tflite.make_input(X)], [output], approximate=approximate)[0])


@pytest.mark.parametrize(
    ("model", "is_approximate"),
    [
        (build_op_model("Gelu", [X])[0], False),
        (build_op_model("Gelu", [X], approximate="tanh")[0], True),
        (build_op_model("FastGelu", [X], domain="com.microsoft")[0], True),
        (onnx.parser.parse_model(DECOMPOSED_GELU), False),
        (build_tflite_gelu(False), False),
        (build_tflite_gelu(True), True),
    ],
    ids=["onnx-erf", "onnx-tanh", "FastGelu", "decomposed", "tflite-erf", "tflite-tanh"],
)
def test_the_other_form_of_gelu_is_named(model, is_approximate):
    y = (ERF_GELU if is_approximate else TANH_GELU).astype(np.float32)
    (error,) = refkern.check(model, {"x0": X}, against={"y0": y}).errors
    actual_form = "the exact GELU (erf)" if is_approximate else "GELU's tanh approximation"
    assert f"Cause: the values match {actual_form} in place of" in error.message
    (error,) = refkern.check(model, {"x0": X}, against={"y0": y + np.float32(1e-4)}).errors
    assert "GELU (erf)" not in error.message
