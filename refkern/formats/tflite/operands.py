"""Read and validate the operands of TFLite ops."""

from collections.abc import Sequence

from refkern import limits
from refkern.ir.graph import Tensor
from refkern_kernels._arrays import Array

FLOATS = "float16 bfloat16 float32"


def read_integers(x: Array) -> list[int]:
    """An operand that holds sizes, axes or indices."""
    if x.dtype.kind not in "iu":
        raise ValueError(f"expected integers for sizes, axes or indices, got {x.dtype}")
    return x.ravel().tolist()


def read_integer(x: Array) -> int:
    if x.size != 1:
        raise ValueError(f"expected an operand with 1 element, got {x.size}")
    return read_integers(x)[0]


def read_shape(x: Array) -> list[int]:
    """An operand that gives the shape of the output."""
    shape = read_integers(x)
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} has a negative size")
    limits.require_size(shape)
    return shape


def require_same_dtype(tensors: Sequence[Tensor]) -> None:
    """Unlike NumPy, TFLite does not promote operands to a common dtype."""
    for tensor in tensors:
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"expected operands of one type, got {tensors[0].type_name} and {tensor.type_name}")
