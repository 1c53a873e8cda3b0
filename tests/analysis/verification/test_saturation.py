"""uint8 times int8 on AVX2 without VNNI: worked out here, and live wherever Valgrind can emulate such a CPU."""

import platform
import shutil
import sys

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model
from refkern.formats.tflite import builder
from refkern.formats.tflite.writer import write
from refkern.runtimes.session import Session
from tests.support.models import build_onnx_model

RANDOM = np.random.default_rng(0)
X, ZERO_POINT = RANDOM.integers(0, 256, (1, 6, 5, 5), np.uint8), np.uint8(100)
W, SCALES = RANDOM.integers(-127, 128, (4, 3, 3, 3), np.int8), np.float32([0.01, 0.02, 0.015, 0.012])
WINDOW = {"group": 2, "pads": [1] * 4}
CAUSE = "16-bit saturation of pair sums"


def compute_saturated_accumulators(order):
    padded, sums = (
        np.pad(X[0], [(0, 0), (1, 1), (1, 1)], constant_values=ZERO_POINT).astype(int),
        np.zeros((1, 4, 5, 5)),
    )
    for channel, row, column in np.ndindex(4, 5, 5):
        first = channel // 2 * 3
        products = padded[first : first + 3, row : row + 3, column : column + 3] * W[channel]
        pairs = np.append(products.transpose(order), 0).reshape(-1, 2).sum(axis=1)
        sums[0, channel, row, column] = pairs.clip(-32768, 32767).sum() - int(ZERO_POINT) * W[channel].sum()
    return sums


def build_qlinear_conv():
    constants = [np.float32(0.1), ZERO_POINT, W, SCALES, np.zeros(4, np.int8), np.float32(1.5), np.uint8(128)]
    return build_op_model("QLinearConv", [X, *map(Constant, constants)], **WINDOW)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_saturation_is_named_in_integer_convolutions(order):
    sums = compute_saturated_accumulators(order)
    quantized = np.rint(sums * 0.1 * SCALES[:, None, None] / 1.5 + 128).clip(0, 255).astype(np.uint8)
    conv_integer = build_op_model("ConvInteger", [X, Constant(W), Constant(ZERO_POINT)], **WINDOW)
    for case, y in (conv_integer, sums.astype(np.int32)), (build_qlinear_conv(), quantized):
        assert CAUSE in refkern.check(*case, against={"y0": y}).errors[0].message
        assert CAUSE not in refkern.check(*case, against={"y0": y[..., ::-1]}).errors[0].message


def test_saturation_is_named_in_every_layer_that_has_it():
    model, feed = build_op_model("ConvInteger", [X, Constant(W), Constant(ZERO_POINT)], **WINDOW)
    names = [f"y{index}" for index in range(8)]
    for name in names[1:]:
        model.graph.node.append(model.graph.node[0])
        model.graph.node[-1].output[0] = model.graph.node[-1].name = name
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT32, None))
    errors = refkern.check(
        model, feed, against=dict.fromkeys(names, compute_saturated_accumulators((0, 1, 2)).astype(np.int32))
    ).errors
    assert [CAUSE in error.message for error in errors] == [True] * 8


def build_qdq_layer(body, output_scale, **weights):
    return build_onnx_model(
        f"""(uint8[] x) => (float[] y) {{
            a = DequantizeLinear(x, x_scale, x_zero_point)  {body}
            q = QuantizeLinear(c, y_scale, y_zero_point)  y = DequantizeLinear(q, y_scale, y_zero_point)
        }}""",
        x_scale=0.1,
        x_zero_point=ZERO_POINT,
        y_scale=output_scale,
        y_zero_point=np.uint8(128),
        **weights,
    )


@pytest.mark.parametrize("captured", ["q", "y", "ay"])
@pytest.mark.parametrize("has_relu", [False, True])
@pytest.mark.parametrize("output_scale", [1.5, 20])  # With 20, no value is over 3 LSB off.
def test_saturation_is_named_in_a_captured_qdq_convolution(output_scale, has_relu, captured):
    body = "b = DequantizeLinear<axis = 0>(w, scales)  p = Conv<group = 2, pads = [1, 1, 1, 1]>(a, b)"
    body = f"{body}  c = Relu(p)" if has_relu else body.replace(" p = ", " c = ")
    model, scale = build_qdq_layer(body, output_scale, w=W, scales=SCALES), np.float32(output_scale)
    unrounded = compute_saturated_accumulators((1, 2, 0)) * 0.1 * SCALES[:, None, None] / output_scale + 128

    def check_capture(q):
        tensors = {"q": q, "y": (np.float32(q) - 128) * scale, "a": (np.float32(X) - 100) * np.float32(0.1)}
        return refkern.check(model, X, against={name: tensors[name] for name in captured})

    q = np.rint(unrounded).clip(128 * has_relu, 255).astype(np.uint8)
    assert CAUSE in check_capture(q).errors[0].message
    assert CAUSE not in check_capture(q[..., ::-1]).errors[0].message


@pytest.mark.parametrize("product", ["MatMul", "Gemm<transB = 1>"])
def test_saturation_is_named_in_a_captured_qdq_matrix_product(product):
    random = np.random.default_rng(1)
    x, w = random.integers(0, 256, (9, 8), np.uint8), random.integers(-127, 128, (7, 8), np.int8)
    pairs = (x.astype(int)[:, None] * w).reshape(9, 7, 4, 2).sum(axis=3)
    sums = pairs.clip(-32768, 32767).sum(axis=2) - 100 * w.sum(axis=1, dtype=int)
    body = f"b = DequantizeLinear(w, scale)  c = {product}(a, b)"
    model = build_qdq_layer(body, 1.0, w=w.T if product == "MatMul" else w, scale=0.01)
    (error,) = refkern.check(model, x, against={"q": np.rint(sums / 1000 + 128).astype(np.uint8)}).errors
    assert CAUSE in error.message


@pytest.fixture(scope="module")
def avx2_python(tmp_path_factory):
    if not shutil.which("valgrind") or platform.machine() != "x86_64":
        pytest.skip("needs Valgrind on x86")
    python = tmp_path_factory.mktemp("avx2") / "python"
    python.write_text(f'#!/bin/sh\nexec valgrind --tool=none -q "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return python


@pytest.fixture(scope="module")
def avx2_session(avx2_python):
    with Session("onnxruntime", python=avx2_python) as session:
        yield session


def test_onnx_runtimes_own_values_are_reproduced(avx2_session):
    (error,) = refkern.check(*build_qlinear_conv(), against=avx2_session).errors
    assert f"the values match {CAUSE}" in error.message


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        ("FULLY_CONNECTED", [(3, 40), (16, 40), (3, 16)], {}),
        ("CONV_2D", [(1, 6, 6, 5), (16, 3, 3, 5), (1, 6, 6, 16)], {"stride_h": 1, "stride_w": 1}),
    ],
)
def test_openvinos_values_are_reproduced_in_tflite_layers(avx2_python, op, shapes, options):
    x, w = (np.random.default_rng(1).integers(-127, 128, shape, np.int8) for shape in shapes[:2])
    operands = [
        builder.make_input(x, builder.make_quantization(0.1, -5)),
        builder.make_constant(w, builder.make_quantization(0.01)),
    ]
    results = [builder.make_output(np.int8, builder.make_quantization(1.5, -100), shapes[2])]
    graph, feed = builder.build_op_model(op, operands, results, fused_activation_function="RELU", **options)
    (error,) = refkern.check(write(graph), feed, against="openvino", python=avx2_python).errors
    assert f"the values match {CAUSE}" in error.message


def test_a_fused_layer_that_is_at_most_3_lsb_off_is_found(avx2_session):
    body = "b = DequantizeLinear(w, scale, zero)  c = Conv<group = 2, pads = [1, 1, 1, 1]>(a, b)"
    model = build_qdq_layer(body, 20, w=W, scale=0.01, zero=np.int8(0))
    (error,) = refkern.check(model, X, against=avx2_session).errors
    assert CAUSE in error.message
    assert abs(error.mismatch.actual - error.mismatch.expected) <= 3 * 20


def test_a_fused_layer_is_found_though_the_output_hardly_changes(avx2_session):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17]> graph (uint8[1, 6, 5, 5] x) => (float[1, 4, 1, 1] y)
        <float s = {0.1}, float t = {0.01}, float u = {1.5}, uint8 z = {100}, int8 none = {0}> {
            a = DequantizeLinear(x, s, z)  b = DequantizeLinear(w, t, none)
            c = Conv <group = 2, pads = [1, 1, 1, 1]> (a, b)
            d = QuantizeLinear(c, u, z)  e = DequantizeLinear(d, u, z)  y = GlobalAveragePool(e)
        }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    (error,) = refkern.check(model, X, against=avx2_session).errors
    assert error.nodes[0].op == "Conv"
    assert CAUSE in error.message


@pytest.mark.parametrize("op", ["FULLY_CONNECTED", "BATCH_MATMUL"])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float16])
def test_saturation_is_named_in_tflite_products_whatever_their_output(op, dtype):
    random, is_quantized = np.random.default_rng(1), dtype == np.int8
    x, w = random.integers(-128, 128, (9, 8), np.int8), random.integers(-127, 128, (7, 8), np.int8)
    pairs = ((x.astype(int) + 128)[:, None] * w).reshape(9, 7, 4, 2).sum(axis=3)
    unrounded = (pairs.clip(-32768, 32767).sum(axis=2) - 128 * w.sum(axis=1, dtype=int)) / 512
    operands = [
        builder.make_input(x, builder.make_quantization(1 / 16)),
        builder.make_constant(w, builder.make_quantization(1 / 32)),
    ]
    results = [builder.make_output(dtype, builder.make_quantization(1.0) if is_quantized else None)]
    graph, feed = builder.build_op_model(op, operands, results, **({"adj_y": True} if op == "BATCH_MATMUL" else {}))
    y = (np.rint(unrounded).clip(-128, 127) if is_quantized else unrounded).astype(dtype)
    assert CAUSE in refkern.check(write(graph), feed, against={"y0": y}).errors[0].message
    assert CAUSE not in refkern.check(write(graph), feed, against={"y0": y[::-1]}).errors[0].message
