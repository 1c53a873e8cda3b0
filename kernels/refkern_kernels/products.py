"""Matrix products: in float64 for floating point, and exact for integers."""

from refkern_kernels._arrays import Array
from refkern_kernels._backend.contraction import contract, multiply_matrices
from refkern_kernels._backend.packing import Weights, exact_carrier, largest_magnitude
from refkern_kernels.bounded import sums_products
from refkern_kernels.output_stage import OutputStage

__all__ = ["dense", "exact_carrier", "largest_magnitude", "matmul"]


@sums_products(lambda x, w: w.shape[1])
def dense(x: Array, w: Weights, bias: Array | None = None, *, stage: OutputStage | None = None) -> Array:
    """A fully connected layer: each output is a weighted sum of the last axis.

        y[..., o] = bias[o] + sum over i of x[..., i] * w[o, i]

    x is [..., inputs] and w is [outputs, inputs]. Floats give float64 and integers give exact int64,
    unless an output `stage` converts the accumulators.

    TFLite stores w like this; ONNX and TensorFlow store its transpose.

    >>> import numpy as np
    >>> dense(np.array([[1, 2]]), np.array([[3, 4], [5, 6]]), np.array([100, 200]))
    array([[111, 217]])
    """
    if len(w.shape) != 2 or x.shape[-1:] != w.shape[1:]:
        raise ValueError(
            f"x has shape {x.shape} and w has shape {w.shape}, expected [..., inputs] and [outputs, inputs]"
        )
    return contract(x, w, bias, stage)  # stage(x @ w.T + bias)


def matmul(a: Array, b: Array) -> Array:
    """The matrix product of the last two axes; the axes before them broadcast.

        y[..., i, j] = sum over k of a[..., i, k] * b[..., k, j]

    Floats give float64 and integers give exact int64. A vector counts as one row of a or one column of b.

    >>> import numpy as np
    >>> matmul(np.array([[1, 2]]), np.array([[3], [4]]))
    array([[11]])
    """
    return multiply_matrices(a, b)  # a @ b
