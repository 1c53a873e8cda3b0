"""The rounding error of a convolution that is computed by FFT, which spreads each pixel's error over the image."""

import numpy as np

from refkern.analysis.numerics.comparison import VerificationResult
from refkern.analysis.numerics.discrimination import is_negligible
from refkern.analysis.numerics.windows import record_windowed_call
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Value
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array
from refkern_kernels.convolution import conv
from refkern_kernels.window import Window

# In float32 roundings, since libraries transform 16-bit tensors in float32 too. With PocketFFT, dense, sparse and
# constant images reach 5 for one element, or 28 at a prime length, and an RMS of 4.
_ERROR_FACTOR = 32 * 2.0**-24
_MAX_RMS_RATIO = 1 / 4  # Of errors to their bounds.


def compute_fft_error(executor: NodeExecutor, operands: list[Value], shape: tuple[int, ...]) -> Array | None:
    """A bound that broadcasts to the op's output of `shape`. None for an op that the algorithm does not apply to.

    error = 32 * u * sqrt(sum over channels c of (largest x[c]^2 in the image) * |w[o, c]|^2)
    """
    if executor.node.category is not OpCategory.CONVOLUTION or executor.adapter.kind == "quantized":
        return None
    if np.asarray(operands[0]).dtype == np.float64 or not (windowed := record_windowed_call(executor, operands)):
        return None
    if max(windowed.window.size) == 1 or windowed.to_op_layout(windowed.call.result).shape != shape:
        return None
    x, w = windowed.input.astype(float), windowed.weights.astype(float)
    axes = tuple(range(1, x.ndim - 1))
    peaks, norms = np.max(x**2, axes, keepdims=True, initial=0), np.sum(w**2, axes, keepdims=True)
    error = _ERROR_FACTOR * np.sqrt(conv(peaks, norms, window=Window.of([1] * len(axes))))
    return windowed.to_op_layout(error) if np.isfinite(error).all() else None


def verify_fft_convolution(
    executor: NodeExecutor, operands: list[Value], result: VerificationResult
) -> VerificationResult:
    """Revise the verdict `wrong` of a direct convolution, if FFT explains its errors."""
    mismatch = result.mismatch
    if not mismatch or (fft_error := compute_fft_error(executor, operands, mismatch.mask.shape)) is None:
        return result
    errors = np.abs(mismatch.actual - mismatch.expected)
    ratios = np.maximum(errors - mismatch.error_bound, 0) / (fft_error + 1e-300)
    if not (ratios.max() <= 1 and np.sqrt(np.mean(ratios**2)) <= _MAX_RMS_RATIO):
        return result
    if not is_negligible(float(errors[mismatch.mask].max()), mismatch.expected):
        return VerificationResult("unchecked", "its errors may be an FFT convolution's, from far larger pixels")
    return VerificationResult("rounding", "float rounding, as in an FFT convolution", float(ratios.max()))
