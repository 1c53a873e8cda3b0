"""The discrete Fourier transform."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size, widen
from refkern_kernels.bounded import Bounded, arithmetic_of, bounded_by, error_of, value_of


def _bound_dft(kernel: Callable[..., Any], *parts: Any, **options: Any) -> tuple[Bounded, ...]:
    """Every input reaches an output through log2(n) butterflies, each a product with a rounded root and a sum.

    That costs under 7u a stage (Higham, Accuracy and Stability of Numerical Algorithms, 24.1).
    """
    arithmetic, results = arithmetic_of(*parts), kernel(*map(value_of, parts), **options)
    count = math.prod(options["lengths"])
    per_unit = 7 * (math.log2(count) + 1) * arithmetic.unit
    weights = sum(per_unit * np.abs(value_of(part)) + error_of(part) for part in parts if part is not None)
    # The term of frequency zero adds up just the inputs that the transform reads, with the same scaling.
    totals = kernel(weights, **options)[0]
    for axis in options["axes"]:
        totals = totals.take([0], axis)
    return tuple(Bounded(y, totals + count * arithmetic.smallest, arithmetic) for y in results)


@bounded_by(_bound_dft)
def dft(
    real: Array,
    imaginary: Array | None = None,
    *,
    axes: Sequence[int],
    lengths: Sequence[int],
    inverse: bool = False,
    onesided: bool = False,
) -> tuple[Array, Array]:
    """The real and imaginary parts of a signal's spectrum along each of `axes`.

        y[k] = sum over t < n of x[t] * exp(-2 pi i k t / n)

    The signal is first cropped, or padded with zeros, to n = `lengths`. The `inverse` has +i in the exponent and
    divides by n. A real signal's spectrum is conjugate-symmetric, so `onesided` keeps only k <= n / 2 of the last axis.

    ONNX stores the two parts along a last axis of size 2; TFLite and TensorFlow have complex types.

    >>> dft(np.array([1.0, 2, 0]), axes=[0], lengths=[4], onesided=True)
    (array([ 3.,  1., -1.]), array([ 0., -2.,  0.]))
    """
    signal = widen(real) if imaginary is None else widen(real) + 1j * widen(imaginary)
    y = (np.fft.ifftn if inverse else np.fft.fftn)(signal, lengths, axes)
    if onesided:
        y = y.take(np.arange(lengths[-1] // 2 + 1), axes[-1])
    return y.real, y.imag


def real_dft(x: Array, lengths: Sequence[int]) -> Array:
    """The complex, one-sided `dft` of a real signal over its last axes.

    >>> real_dft(np.array([1.0, 2, 0]), [4])
    array([ 3.+0.j,  1.-2.j, -1.+0.j])
    """
    check_allocation_size((max(math.prod(x.shape[: -len(lengths)]), 1), *lengths))
    real, imaginary = dft(x, axes=range(-len(lengths), 0), lengths=lengths, onesided=True)
    return real + 1j * imaginary


def mirror_counts(bins: int, length: int) -> Array:
    """How many bins of a real signal's full spectrum each bin of the one-sided spectrum represents.

    Bins 0 and length / 2 are their own mirror image. With these weights, the inverse's real part is the signal.

    >>> mirror_counts(4, 4)
    array([1., 2., 1., 0.])
    """
    doubled = 2 * np.arange(bins)
    return np.select([doubled > length, (doubled == 0) | (doubled == length)], [0.0, 1.0], 2.0)
