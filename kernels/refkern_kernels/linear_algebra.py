"""Einstein sums and determinants."""

import math
from typing import Any

import numpy as np

from refkern_kernels._arrays import MIN_CHECKED_ELEMENTS, Array, check_allocation_size, widen
from refkern_kernels.accuracy import sum_error
from refkern_kernels.bounded import Bounded, arithmetic_of, bounded_by, error_of, is_inexact, value_of


def _bound_einsum(kernel: Any, equation: str, *operands: Any) -> Bounded:
    arithmetic, sizes = arithmetic_of(*operands), [np.abs(value_of(x)) for x in operands]
    y, magnitude = kernel(equation, *map(value_of, operands)), kernel(equation, *sizes)
    terms = kernel(equation, *map(np.ones_like, sizes)).max(initial=0) + len(operands)
    error = sum_error(y, magnitude, terms, arithmetic)
    if any(map(is_inexact, operands)):
        error = error + kernel(equation, *(size + error_of(x) for size, x in zip(sizes, operands))) - magnitude
    return Bounded(y, error, arithmetic)


def einsum_shape(equation: str, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The sizes of the axes of `einsum`'s result, in no particular order.

    >>> einsum_shape("...ij,jk", [(5, 2, 3), (3, 4)])
    (5, 2, 4)
    """
    terms, arrow, output_letters = equation.replace(" ", "").partition("->")
    sizes, unnamed = dict[str, int](), []
    for term, shape in zip(terms.split(","), shapes):
        before, _, after = term.partition("...")
        unnamed.append(shape[len(before) : len(shape) - len(after)])
        axes = {*zip(before, shape), *zip(after[::-1], shape[::-1])}
        if len(axes) > len(dict(axes)):
            raise ValueError(
                f"'{term}' takes a diagonal of shape {list(shape)}, expected equal sizes for a repeated letter"
            )
        for letter, size in sorted(axes):
            sizes[letter] = max(size, sizes.get(letter, 0))
    named = (
        size for letter, size in sizes.items() if (letter in output_letters if arrow else terms.count(letter) == 1)
    )
    return *np.broadcast_shapes(*unnamed), *named


@bounded_by(_bound_einsum)
def einsum(equation: str, *operands: Array) -> Array:
    """Multiply operands whose axes are named by letters, and sum over the letters that the result lacks.

    Floats give float64, and integers wrap around in their own type.

    >>> einsum("ij,j->i", np.array([[1, 2], [3, 4]]), np.array([10, 1]))
    array([12, 34])
    """
    # NumPy lets an empty axis share a diagonal with a longer one, and then reads past the array.
    if not 0 < math.prod(x.size for x in operands) <= MIN_CHECKED_ELEMENTS:
        check_allocation_size(einsum_shape(equation, [x.shape for x in operands]))
    return np.asarray(np.einsum(equation.replace(" ", ""), *map(widen, operands), optimize=len(operands) > 1))


def _bound_determinant(kernel: Any, x: Bounded) -> Bounded:
    # Elimination is exact for a matrix that is off by about n·u·|x| (Higham, Accuracy and Stability of Numerical
    # Algorithms, 9.3). That moves no singular value further, and their product is the determinant's magnitude.
    singular = np.linalg.svd(np.where(np.isfinite(x.value), x.value, 0), compute_uv=False)
    shift = 2 * x.shape[-1] * x.arithmetic.unit * singular[..., :1] + np.linalg.norm(x.error, axis=(-2, -1))[..., None]
    error = np.prod(singular + shift, axis=-1) - np.prod(singular, axis=-1)
    return Bounded(kernel(x.value), error + x.arithmetic.smallest, x.arithmetic)


@bounded_by(_bound_determinant)
def determinant(x: Array) -> Array:
    """The determinant of each matrix of x [..., n, n], in float64.

    >>> determinant(np.array([[[1.0, 2.0], [3.0, 4.0]]])).round(12)
    array([-2.])
    """
    return np.linalg.det(widen(x))
