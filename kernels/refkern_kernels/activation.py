"""Activation functions: one output per input element."""

import functools
import math

import numpy as np

from refkern_kernels._arrays import Array, widen
from refkern_kernels._backend.jit import clamp
from refkern_kernels._backend.loops import map_elements
from refkern_kernels._backend.tiling import per_element
from refkern_kernels.accuracy import Function
from refkern_kernels.bounded import accurate_to, slack


def relu(x: Array) -> Array:
    """max(x, 0). NaN propagates.

    >>> relu(np.array([-1.0, 2.0]))
    array([0., 2.])
    """
    return x.clip(0, np.inf) if x.dtype.kind == "f" else np.maximum(x, x.dtype.type(0))


@per_element
def prelu(x: Array, slope: Array | float) -> Array:
    """Keep what is positive, and scale what is negative by a learned slope.

        y = x if x >= 0 else slope * x

    ReLU gives 0 for every negative input, which discards it. PReLU passes a fraction of it, and
    training determines that fraction. Leaky ReLU is the same function with one fixed slope.

    The slope broadcasts against x: one for all, one per channel, or one per element. Here two pixels have two
    channels each, and each channel has its own slope:

    >>> x = np.array([[-4.0, -4.0], [4.0, 4.0]])
    >>> prelu(x, np.array([0.25, -2.0]))
    array([[-1.,  8.],
           [ 4.,  4.]])

    Two common implementations are incorrect. `slope[channel]` reads past the end of a slope that all channels share.
    And max(x, slope * x) is the same function only while the slope is at most 1:

    >>> prelu(x[:, 0], 2.0), np.maximum(x[:, 0], 2.0 * x[:, 0])
    (array([-8.,  4.]), array([-4.,  8.]))

    Slopes align with the last axes. For channels-last TFLite that means [C]; ONNX needs [C, 1, 1].
    TensorFlow has no such op, and Keras writes it as relu(x) - slope * relu(-x).
    """
    return np.where(x < 0, x * slope, x)


@accurate_to(lambda r, x: 4 * r * (1 + np.abs(np.minimum(x, 10))), Function.SIGMOID)  # TOSA's, capped
@per_element
def sigmoid(x: Array) -> Array:
    """The logistic function, 1 / (1 + exp(-x)).

    >>> sigmoid(np.array([0.0, -np.inf]))
    array([0.5, 0. ])
    """
    return 1 / (1 + np.exp(-widen(x)))


@per_element
def softplus(x: Array) -> Array:
    """log(1 + exp(x)), computed so that exp cannot overflow.

    >>> softplus(np.array([1000.0]))
    array([1000.])
    """
    return np.logaddexp(widen(x), 0)


@per_element
def elu(x: Array, *, alpha: float) -> Array:
    """x if x > 0 else alpha * (exp(x) - 1).

    >>> elu(np.array([-np.inf, 3.0]), alpha=2.0)
    array([-2.,  3.])
    """
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(widen(x), 0)))


@per_element
def hard_sigmoid(x: Array, *, slope: float, offset: float) -> Array:
    """A straight line in place of the sigmoid: clamp(slope * x + offset, 0, 1).

    >>> hard_sigmoid(np.array([-5.0, 1.0]), slope=0.25, offset=0.5)
    array([0.  , 0.75])
    """
    # The slack is for a slope such as 1/6, which a runtime has to round.
    return slack(slope * widen(x) + offset, lambda: 2 * slope * x).clip(0, 1)


@per_element
def hard_swish(x: Array) -> Array:
    """x * clamp(x / 6 + 1/2, 0, 1).

    >>> hard_swish(np.array([-4.0, 1.5, 4.0]))
    array([-0.   ,  1.125,  4.   ])
    """
    y = x * hard_sigmoid(x, slope=1 / 6, offset=0.5)
    return slack(y, lambda: 3 * y)  # As x * clamp(x + 3, 0, 6) * (1/6) it rounds even where the clamp is full.


@per_element
def gelu(x: Array, *, approximate: bool) -> Array:
    """x times the probability that a standard normal value lies below x.

        y = x * (1 + erf(x / sqrt(2))) / 2

    The `approximate` form has tanh(sqrt(2 / pi) * (x + 0.044715 x^3)) for the erf. They differ by up to 5e-4.

    >>> gelu(np.array([1.0]), approximate=False).round(6)
    array([0.841345])
    """
    x = widen(x)
    curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)) if approximate else erf(x / math.sqrt(2))
    return x * (1 + curve) / 2


_ERF_POINTS_PER_UNIT, _ERF_END = 512, 6.0  # Past 6, erf is 1 in float64.


@accurate_to(lambda r, x: 10 * np.abs(r), Function.ERF)  # TOSA's 5 ULP
@per_element
def erf(x: Array) -> Array:
    """The error function, 2 / sqrt(pi) times the integral of exp(-t^2) from 0 to x.

    NumPy has none. Five Taylor terms around the nearest multiple of 1/512 reach float64 accuracy.

    >>> bool(abs(erf(np.array([0.3]))[0] - math.erf(0.3)) < 2e-16)
    True
    """
    return map_elements(_compute_erf, widen(x), *_build_erf_table(), dtype=np.float64)


@functools.cache
def _build_erf_table() -> tuple[Array, Array]:
    """erf and its derivative at each expansion point."""
    points = np.arange(_ERF_END * _ERF_POINTS_PER_UNIT + 1) / _ERF_POINTS_PER_UNIT
    return np.array([math.erf(point) for point in points]), 2 / math.sqrt(math.pi) * np.exp(-points * points)


def _compute_erf(x: Array, values: Array, derivatives: Array) -> Array:
    """The Taylor series of erf(|x|) around the nearest expansion point a, at distance d, with the sign of x."""
    magnitude = np.abs(x)
    nearest = np.intp(np.fmin(magnitude, _ERF_END) * _ERF_POINTS_PER_UNIT + 0.5)  # fmin keeps NaN out of the index.
    a = nearest * (1 / _ERF_POINTS_PER_UNIT)
    d, aa = clamp(magnitude, 0.0, _ERF_END) - a, a * a
    tail = (2 * aa - 1) * (1 / 3) + d * (a * (3 - 2 * aa) * (1 / 6) + d * ((4 * aa - 12) * aa + 3) * (1 / 30))
    return np.copysign(values[nearest] + derivatives[nearest] * d * (1 + d * (d * tail - a)), x)
