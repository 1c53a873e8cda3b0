"""Arithmetic between tensors, element by element."""

import functools
from collections.abc import Sequence

import numpy as np

from refkern_kernels._arrays import Array, check_broadcast_size, is_float, widen
from refkern_kernels.bounded import slack, value_of


def add(a: Array, b: Array) -> Array:
    """Add two tensors, repeating either along the axes where it has size 1.

        y[i, j, ...] = a[i, j, ...] + b[i, j, ...]

    This is broadcasting: align the shapes at their last axis, and count missing leading axes as size 1. Each
    pair of sizes must be equal, or one of them 1. So [2, 1] and [3] give [2, 3]:

    >>> add(np.array([[10], [20]]), np.array([1, 2, 3]))
    array([[11, 12, 13],
           [21, 22, 23]])

    The sum stays in the operands' type. Integers wrap around, and a float sum is the exact sum rounded once, as
    IEEE 754 defines it. Going through float64 would give the same, as it would for subtraction, multiplication,
    division and the square root. From 2^24 on, float32 has no odd numbers:

    >>> add(np.int8([127]), np.int8([1])), add(np.float32([2**24]), np.float32([1])) == 2**24
    (array([-128], dtype=int8), array([ True]))

    All three formats broadcast alike. TFLite can clamp the result in the same op, and its quantized ADD is an
    algorithm of its own, `quantized_arithmetic.add`. ONNX and TensorFlow leave the clamp to another op.
    """
    return np.add(a, b)


def fold(combine: np.ufunc, operands: Sequence[Array]) -> Array:
    """Combine any number of tensors from left to right, with broadcasting.

    >>> fold(np.maximum, [np.array([1, 5]), np.array(2), np.array([0, 7])])
    array([2, 7])
    """
    check_broadcast_size(*operands)  # Before the first two make a huge tensor that the third does not broadcast with.
    return functools.reduce(combine, operands)


def add_all(terms: Sequence[Array]) -> Array:
    """The sum of any number of tensors, with broadcasting. Floats give float64.

    >>> add_all([np.array([1, 2]), np.array(10), np.array(100)])
    array([111, 112])
    """
    y = fold(np.add, [widen(term) for term in terms])
    # Three or more terms may be added in another order.
    return slack(y, lambda: max(len(terms) - 2, 0) * sum(np.abs(value_of(term)) for term in terms))


def _validate_divisor(b: Array) -> None:
    if not is_float(b.dtype) and not np.all(b):
        raise ValueError("integer division by zero")


def divide(a: Array, b: Array) -> Array:
    """a / b. Integers round towards zero as in C, and their division by zero is an error.

    >>> divide(np.array([7, -7]), np.array(2))
    array([ 3, -3])
    """
    if is_float(a.dtype) or a.dtype.kind == "c":
        return a / b
    return (a - truncated_mod(a, b)) // b


def floor_divide(a: Array, b: Array) -> Array:
    """a / b, rounded down. Floats round the quotient to their own type first, so that 1 / 0.1 gives 10.

    >>> floor_divide(np.array([7, -7]), np.array(2))
    array([ 3, -4])
    """
    _validate_divisor(b)
    return np.floor(a / b) if is_float(a.dtype) else a // b


def floor_mod(a: Array, b: Array) -> Array:
    """a - floor(a / b) * b, which has the sign of b, as in Python.

    >>> floor_mod(np.array([7, -7]), np.array(3))
    array([1, 2])
    """
    _validate_divisor(b)
    return np.remainder(a, b)


def truncated_mod(a: Array, b: Array) -> Array:
    """a - trunc(a / b) * b, which has the sign of a, as in C.

    >>> truncated_mod(np.array([7, -7]), np.array(3))
    array([ 1, -1])
    """
    _validate_divisor(b)
    return np.fmod(a, b)


def squared_difference(a: Array, b: Array) -> Array:
    """(a - b)^2. For complex numbers it is |a - b|^2, still of a complex type.

    >>> squared_difference(np.array([3 + 4j]), np.array([0j]))
    array([25.+0.j])
    """
    d = a - b
    return (np.square(d.real) + np.square(d.imag)).astype(d.dtype) if d.dtype.kind == "c" else np.square(d)


def power(base: Array, exponent: Array) -> Array:
    """base ^ exponent: in float64 if either is a float, and otherwise in the base's type, wrapping around.

    An integer to a negative power is rounded towards zero, which leaves 0 unless the base is 1 or -1.

    >>> power(np.array([2, 2, -1]), np.array([3, -1, -3]))
    array([ 8,  0, -1])
    """
    if is_float(base.dtype) or is_float(exponent.dtype):
        return np.power(widen(base), widen(exponent))
    negative = exponent < 0
    _validate_divisor(np.where(negative, base, 1))
    y = np.power(base.astype(np.uint64), np.where(negative, exponent & 1, exponent).astype(np.uint64))
    return np.where(negative & (base != 1) & (base != -1), 0, y).astype(base.dtype)


def shift(a: Array, bits: Array, *, left: bool) -> Array:
    """a << bits or a >> bits, with the count clamped between 0 and the highest bit. ONNX shifts all bits out instead.

    >>> shift(np.uint8([255]), np.uint8([9]), left=False)
    array([1], dtype=uint8)
    """
    return (np.left_shift if left else np.right_shift)(a, bits.clip(0, 8 * a.itemsize - 1))
