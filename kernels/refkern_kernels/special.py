"""Special functions that NumPy lacks."""

import math

import numpy as np

from refkern_kernels._arrays import Array, widen
from refkern_kernels.activation import erf
from refkern_kernels.bounded import accurate_to


# OpenCL's 16 ULP. In the tail, the rounding of x^2 is magnified by exp.
@accurate_to(lambda r, x: r * (32 + 4 * np.minimum(x * x, 1e3)))
def erfc(x: Array) -> Array:
    """1 - erf(x), which stays accurate where erf(x) is nearly 1. From 2 on it is Laplace's continued fraction:

        erfc(x) = exp(-x^2) / sqrt(pi) / (x + (1/2) / (x + (2/2) / (x + (3/2) / (x + ...))))

    >>> np.allclose(erfc(np.array([-1.0, 2.0, 9.0])), [math.erfc(x) for x in (-1, 2, 9)], rtol=1e-14, atol=0)
    True
    """
    y, is_tail = np.asarray(1 - erf(x)), x >= 2
    fraction = tail = widen(x)[is_tail]
    for k in range(60, 0, -1):
        fraction = tail + k / 2 / fraction
    y[is_tail] = np.exp(-tail * tail) / math.sqrt(math.pi) / fraction
    return y
