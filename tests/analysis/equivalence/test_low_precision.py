import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import refkern
from tests.support.models import build_onnx_model, get_kinds, get_node_names

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((8, 64), np.float32), RANDOM.standard_normal((64, 64), np.float32)
QDQ = "{0}_q = QuantizeLinear({0}, {1}, zero)  {2} = DequantizeLinear({0}_q, {1}, zero)"
ZERO = np.int8(0)


def build_contrib_model(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return refkern.load(model)


def test_max_output_error_sets_the_limit():
    """Rounding to multiples of 0.5 errs by 0.5 / sqrt(12), which is 14% of a standard normal."""
    source = build_onnx_model("(float[8,64] x) => (y) { y = Identity(x) }")
    converted = build_onnx_model(f"(float[8,64] x) => (y) {{ {QDQ.format('x', 's', 'y')} }}", s=0.5, zero=ZERO)
    report = refkern.diff(source, converted, X)
    assert not report.errors
    assert report.to_json()["output_errors"]["y"] == pytest.approx(0.5 / 12**0.5, rel=0.1)
    (error,) = refkern.diff(source, converted, X, max_output_error=0.05).errors
    assert (error.kind, error.attribution, get_node_names(error)) == ("quantization-loss", "quantizer", ["x_q"])
    with pytest.raises(refkern.RefkernError, match="max_output_error is '5%'"):
        refkern.diff(source, converted, X, max_output_error="5%")


def test_mask_that_sets_a_scale_is_named():
    text = "(float[8,64] x) => (y) { masked = Add(x, mask)  %s  y = Softmax(d) }"
    mask = np.float32(np.where(np.arange(64) < 40, 0, -3e38))
    source = build_onnx_model(text % "d = Identity(masked)", mask=mask)
    converted = build_onnx_model(text % QDQ.format("masked", "s", "d"), mask=mask, s=3e38 / 255, zero=np.int8(127))
    (error,) = refkern.diff(source, converted, X).errors
    assert get_node_names(error)[0] == "masked"
    assert "mask value of -3e+38" in error.message


def test_scale_shared_by_a_concatenation_is_named():
    text = "(float[8,64] x) => (y) { boxes = Mul(x, size)  scores = Sigmoid(x)  %s  y = Concat <axis = 1> (%s) }"
    source = build_onnx_model(text % ("", "boxes, scores"), size=100)
    quantizers = f"{QDQ.format('boxes', 's', 'b')}  {QDQ.format('scores', 's', 'p')}"
    converted = build_onnx_model(text % (quantizers, "b, p"), size=100, s=3, zero=ZERO)
    error = refkern.diff(source, converted, X, max_output_error=0.001).errors[0]
    assert get_node_names(error)[0] == "scores_q"
    assert "Concat 'y' joins them" in error.message


def test_float16_overflow_is_called_an_overflow():
    text = """(float[8,64] x) => (y) { h = Cast <to = %d> (x)
        square = Mul(h, h)  mean = ReduceMean(square)  rms = Sqrt(mean)  n = Div(h, rms)  y = Cast <to = 1> (n) }"""
    source, converted = build_onnx_model(text % 1), build_onnx_model(text % 10)
    assert not get_kinds(refkern.diff(source, converted, X))
    report = refkern.diff(source, converted, 200 * X)
    assert report.format_headline().startswith("The converted model overflows float16 at op 1 Mul.")


@pytest.mark.parametrize("fault", [None, "all scales", "one scale"])
def test_scales_of_4_bit_weights_are_compared(fault):
    blocks = W.T.reshape(64, 2, 32)
    scales = np.abs(blocks).max(-1) / np.float32(7)
    quantized = np.uint8(np.rint(blocks / scales[..., None]) + 8)
    scales *= np.float32(1.05 if fault == "all scales" else 1)
    scales[5, 1] *= 2 if fault == "one scale" else 1
    body = "y = com.microsoft.MatMulNBits <K = 64, N = 64, bits = 4, block_size = 32> (x, packed, scales)"
    packed = quantized[..., ::2] | quantized[..., 1::2] << 4
    converted = build_contrib_model(f"(float[8,64] x) => (y) {{ {body} }}", packed=packed, scales=scales)
    report = refkern.diff(build_onnx_model("(float[8,64] x) => (y) { y = MatMul(x, w) }", w=W), converted, X)
    assert get_kinds(report) == [("error", "divergence")] * bool(fault)


@pytest.mark.parametrize("gain", [1, 1.05])
def test_quantized_lstm_weights_are_compared(gain):
    w, r = W[None, :, :16] / 4, W[None, :, 16:32] / 4
    signature = "(float[32,1,16] x) => (y)"
    source = build_onnx_model(f"{signature} {{ y = LSTM <hidden_size = 16> (x, w, r) }}", w=w, r=r)
    constants = {"zero": np.int8([0])}
    for name, weights, factor in ("w", w, 1), ("r", r, gain):
        scale = np.abs(weights).max() / 127
        constants |= {name: np.int8(np.rint(weights / scale)).swapaxes(1, 2), f"{name}s": np.float32([scale * factor])}
    body = "y = com.microsoft.DynamicQuantizeLSTM <hidden_size = 16> (x, w, r, , , , , , ws, zero, rs, zero)"
    report = refkern.diff(source, build_contrib_model(f"{signature} {{ {body} }}", **constants), X.reshape(32, 1, 16))
    assert [error.to_json()["tensor"] for error in report.errors] == ["r"] * (gain != 1)


@pytest.mark.parametrize("gain", [1, 1.05])
def test_gain_is_found_in_an_int8_layer_with_coarse_activations(gain):
    """The activations' rounding alone costs about 8%."""
    scale = np.abs(W).max() / 127
    body = """q = QuantizeLinear(x, xs, zero)  m = QLinearMatMul(q, xs, zero, w, ws, zero, ys, zero)
        y = DequantizeLinear(m, ys, zero)"""
    constants = {"xs": 0.2, "ys": 1.5, "ws": scale * np.float32(gain), "w": np.int8(np.rint(W / scale)), "zero": ZERO}
    converted = build_onnx_model(f"(float[8,64] x) => (y) {{ {body} }}", **constants)
    report = refkern.diff(build_onnx_model("(float[8,64] x) => (y) { y = MatMul(x, w) }", w=W), converted, X)
    assert [get_node_names(error) for error in report.errors] == [["m"]] * (gain != 1)


def test_every_integer_op_of_onnx_runtime_matches_its_source(tmp_path):
    from onnxruntime import quantization

    text = """(float[2,4,8,8] x) => (float[2,8] y) {
        c = Conv <pads = [1,1,1,1]> (x, w, b)  l = LeakyRelu(c)  g = Sigmoid(l)  m = Mul(l, g)  a = Add(m, x)
        p = AveragePool <kernel_shape = [2,2], strides = [2,2]> (a)
        q = MaxPool <kernel_shape = [2,2], strides = [2,2]> (a)
        j = Concat <axis = 1> (p, q)  n = GlobalAveragePool(j)  f = Flatten(n)
        d = Gemm <transB = 1> (f, v, e)  t = MatMul(d, u)  y = Softmax(t) }"""
    weights = {"w": W[:4, :36].reshape(4, 4, 3, 3) / 6, "b": W[5, :4], "v": W[8:16, :8] / 3, "e": W[6, :8]}
    source, x = build_onnx_model(text, u=W[16:24, :8], **weights), X.reshape(2, 4, 8, 8)
    (tmp_path / "source.onnx").write_bytes(source.format.write(source.file, source.graph))

    class Reader(quantization.CalibrationDataReader):
        samples = iter([{"x": x}])

        def get_next(self):
            return next(self.samples, None)

    options = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        tmp_path / "source.onnx", tmp_path / "int8.onnx", Reader(), per_channel=True, **options
    )
    converted = refkern.load(tmp_path / "int8.onnx")
    assert {"QLinearConv", "QLinearConcat", "QGemm", "QLinearSoftmax"} <= {node.op for node in converted.graph.nodes}
    report = refkern.diff(source, converted, x)
    assert (get_kinds(report), report.to_json()["aligned"]["share"]) == ([], 1)
