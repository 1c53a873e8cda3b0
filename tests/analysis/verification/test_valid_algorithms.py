"""Correct kernels whose errors differ from those of a direct sum: flushed subnormal numbers, and FFT convolution."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model
from tests.support.models import build_onnx_model


def get_verdict(op, operands, actual, *, float16=False, **attributes):
    report = refkern.check(*build_op_model(op, operands, **attributes), against={"y0": actual}, float16=float16)
    return report.ops[0]["verdict"]


def flush_to_zero(x):
    x = x.astype(np.float16).astype(float)
    return np.where(np.abs(x) < 2.0**-14, 0, x)


def multiply_with_flushing(x, w, *, is_fused):
    """A float16 kernel that flushes each subnormal operand, partial sum and, without fused multiply-add, product."""
    total = 0
    for column, row in zip(flush_to_zero(x).T, flush_to_zero(w)):
        products = column[:, None] * row
        total = flush_to_zero(total + (products if is_fused else flush_to_zero(products)))
    return total


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("lowest", [-1, 0])
@pytest.mark.parametrize("length", [9, 64, 1024])
@pytest.mark.parametrize(("x_scale", "w_scale"), [(0.01, 0.01), (0.02, 0.02), (0.1, 0.02), (1e-4, 1), (30, 1e-4)])
def test_flushing_every_subnormal_number_is_not_wrong(x_scale, w_scale, length, lowest, is_fused):
    random = np.random.default_rng(0)
    x = (x_scale * random.uniform(lowest, 1, (32, length))).astype(np.float16)
    w = (w_scale * random.uniform(lowest, 1, (length, 32))).astype(np.float16)
    actual = multiply_with_flushing(x, w, is_fused=is_fused)
    for dtype in np.float16, np.float32:
        operands = [x.astype(dtype), Constant(w.astype(dtype))]
        assert get_verdict("MatMul", operands, actual.astype(dtype), float16=dtype == np.float32) != "wrong"
    model = build_onnx_model("(float16[] x) => (float16[] y) { t = MatMul(x, w)  y = Neg(t) }", w=w)
    assert not refkern.check(model, x, against={"y": np.float16(-actual)}).errors


@pytest.mark.parametrize("gain", [0, 0.7])
def test_flushing_does_not_explain_the_loss_of_normal_terms(gain):
    random = np.random.default_rng(0)
    x, w = (random.normal(0, 0.05, shape).astype(np.float16) for shape in [(32, 512), (512, 32)])
    assert get_verdict("MatMul", [x, Constant(w)], np.float16(gain * (x.astype(float) @ w))) == "wrong"


def convolve_by_fft(x, w):
    """In float32, without padding."""
    axes, shape = tuple(range(2, x.ndim)), x.shape[2:]
    spectrum = np.einsum("nc...,oc...->no...", np.fft.rfftn(x, shape, axes), np.fft.rfftn(w, shape, axes).conj())
    y = np.fft.irfftn(spectrum, shape, axes)
    assert y.dtype == np.float32
    return y[(..., *(slice(size - taps + 1) for size, taps in zip(shape, w.shape[2:])))]


def generate_convolution(kind, image_shape, taps):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(2, 3, *image_shape)), random.normal(size=(4, 3, *[taps] * len(image_shape)))
    is_left = np.arange(image_shape[-1]) < image_shape[-1] // 3
    images = {
        "dense": x,
        "constant": np.full_like(x, 1.3),
        "half empty": x * is_left,
        "half quiet": x * np.where(is_left, 1, 1e-2),
        "impulses": x * (random.random(x.shape) < 0.002),
    }
    return np.float32(images[kind]), np.float32(w)


@pytest.mark.parametrize("kind", ["dense", "constant", "half empty", "half quiet", "impulses"])
@pytest.mark.parametrize(("image_shape", "taps"), [((48, 48), 3), ((61, 61), 7), ((4096,), 31)])
def test_fft_convolution_is_rounding_and_small_faults_are_still_wrong(kind, image_shape, taps):
    x, w = generate_convolution(kind, image_shape, taps)
    model = build_onnx_model("(float[] x) => (float[] y) { t = Conv(x, w)  y = Neg(t) }", w=w)

    def count_errors(t):
        """With the convolution's output captured, and without."""
        return [len(refkern.check(model, x, against=tensors).errors) for tensors in ({"t": t, "y": -t}, {"y": -t})]

    y = convolve_by_fft(x, w)
    assert get_verdict("Conv", [x, Constant(w)], y) == "rounding"
    assert count_errors(y) == [0, 0]
    assert count_errors(y * np.float32(1.001)) == [1, 1]
    assert count_errors(convolve_by_fft(x, np.float32(np.float16(w)))) == [1, 1]


def test_a_huge_pixel_leaves_an_fft_convolution_unchecked():
    x, w = generate_convolution("dense", (256,), 7)
    x[..., 0] = 1e7
    y = np.einsum("ncpt,oct->nop", sliding_window_view(x.astype(float), 7, axis=2), w)
    y[..., 100] *= 1.01
    assert get_verdict("Conv", [x, Constant(w)], np.float32(y)) == "unchecked"
    assert get_verdict("Conv", [x, Constant(w)], convolve_by_fft(x, w)) == "unchecked"
