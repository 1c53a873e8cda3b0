"""Resizing: read a tensor at fractional positions, one axis at a time.

Formats differ mostly in where each output lies in the input, so the kernels take those coordinates as they
are: one vector per resized axis, in which input i lies at coordinate i.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array, check_allocation_size
from refkern_kernels._backend.parallel import Tile, parallel_for
from refkern_kernels.bounded import Bounded, arithmetic_of, slack, value_of
from refkern_kernels.shapes import on_axis

Coordinates = Mapping[int, Array]
Rounding = Callable[[Array], Array]
Alignment = Literal["asymmetric", "half_pixel", "align_corners"]
_MAX_TILE_ELEMENTS = 1 << 16  # Outputs per tile, so that intermediate results stay in the cache.


def source_coordinates(length: float, count: int, *, alignment: Alignment, scale: float | None = None) -> Array:
    """Where each of `count` outputs lies among `length` inputs. The scale is count / length unless given.

        asymmetric      o / scale                       the first pixels coincide
        half_pixel      (o + 1/2) / scale - 1/2         the outer edges coincide
        align_corners   o * (length - 1) / (count - 1)  the first pixels and the last pixels coincide

    TFLite and TensorFlow are asymmetric unless told otherwise; ONNX is half_pixel from opset 11.

    >>> source_coordinates(2, 4, alignment="half_pixel")
    array([-0.25,  0.25,  0.75,  1.25])
    """
    outputs = np.arange(count, dtype=np.float64)
    if alignment == "align_corners":
        return outputs * (length - 1) / max(count - 1, 1)
    half = 0.5 if alignment == "half_pixel" else 0.0
    # Dividing last keeps a coordinate that is an integer or a half-integer exact.
    return ((outputs + half) * length / count if scale is None else (outputs + half) / scale) - half


def half_up(coordinates: Array) -> Array:
    """The nearest integer, with ties toward +infinity."""
    return np.floor(coordinates + 0.5)


def half_down(coordinates: Array) -> Array:
    """The nearest integer, with ties toward -infinity."""
    return np.ceil(coordinates - 0.5)


def coordinate_error(coordinates: Array) -> Array:
    """The error bound of a runtime's coordinates, from a float32 scale, its inverse, a product and two sums.

    A spacing that is a power of two, as in 2x upsampling, is exact in float32 too, so its bound is zero.
    """
    is_dyadic = np.array_equal(coordinates * 256, np.rint(coordinates * 256))
    if is_dyadic and len(coordinates) > 1 and abs(math.frexp(coordinates[1] - coordinates[0])[0]) in (0, 0.5):
        return np.zeros(len(coordinates))
    exact_origin = (np.arange(len(coordinates)) == 0) & (coordinates == 0)
    return np.where(exact_origin, 0, 5 * 2.0**-24 * (np.abs(coordinates) + 0.5))


def _gather_nearest(x: Array, coordinates: Coordinates, rounding: Rounding) -> Array:
    for axis, along_axis in coordinates.items():
        if not _is_identity(along_axis, x.shape[axis]):
            x = np.take(x, rounding(along_axis).clip(0, x.shape[axis] - 1).astype(np.intp), axis)
    return x


def _enumerate_tie_results(x: Array, coordinates: Coordinates, rounding: Rounding) -> list[Array]:
    """Every result that coordinates within `coordinate_error` can give."""
    choices = []
    for exact in coordinates.values():
        low, high = exact - coordinate_error(exact), exact + coordinate_error(exact)
        choices.append([exact] if np.array_equal(rounding(low), rounding(high)) else [low, high])
    return [_gather_nearest(x, dict(zip(coordinates, chosen)), rounding) for chosen in itertools.product(*choices)]


def nearest(x: Array, coordinates: Coordinates, *, rounding: Rounding) -> Array:
    """Copy the input that each coordinate rounds to, or else the one at the edge.

        y[..., o, ...] = x[..., clamp(rounding(coordinates[axis][o])), ...]

    TFLite and TensorFlow round with `np.floor` when asymmetric, and otherwise with `half_up`. ONNX lets the
    model choose. On `Bounded` input the bound covers the other pixel of a tie.

    >>> nearest(np.array([10, 20]), {0: np.array([-0.25, 0.25, 0.5, 1.75])}, rounding=half_up)
    array([10, 10, 20, 20])
    """
    y = _gather_nearest(x, coordinates, rounding)

    def compute_tie_error() -> Array:
        others = np.array(_enumerate_tie_results(value_of(x), coordinates, rounding))
        return np.fmax.reduce(np.abs(others - value_of(y)), initial=0) / arithmetic_of(x).unit

    return slack(y, compute_tie_error)


def is_nearest(y: Array, x: Array, coordinates: Coordinates, *, rounding: Rounding) -> bool:
    """Whether y is `nearest` of x, up to ties that float32 coordinates can break either way.

    >>> is_nearest(np.array([1, 1]), np.array([1, 2]), {0: np.array([1 / 3, 1])}, rounding=np.floor)
    True
    """
    candidates = _enumerate_tie_results(x, coordinates, rounding)
    return y.shape == candidates[0].shape and bool(
        np.any([(y == p) | (y != y) & (p != p) for p in candidates], axis=0).all()
    )


@dataclass(frozen=True)
class Filter:
    """The weight of an input as a function of its distance, which is 0 from `radius` on."""

    radius: int
    weight: Callable[[Array], Array]


LINEAR = Filter(1, lambda distance: np.maximum(1 - distance, 0))


def cubic(a: float) -> Filter:
    """Keys' cubic, whose slope at distance 1 is `a`: -0.75 in PyTorch and OpenCV, -0.5 in Pillow.

    >>> cubic(-0.5).weight(np.array([0.0, 0.5, 1.5]))
    array([ 1.    ,  0.5625, -0.0625])
    """

    def weight(d: Array) -> Array:
        return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0))

    return Filter(2, weight)


def interpolate(
    x: Array,
    coordinates: Coordinates,
    *,
    filter: Filter = LINEAR,
    stretch: Mapping[int, float] | None = None,
    exclude_outside: bool = False,
    dtype: DTypeLike = np.float64,
) -> Array:
    """Average the inputs around each coordinate, weighted by their distance from it. The result has a float `dtype`.

        y[..., o, ...] = sum over i of weight(|i - coordinates[axis][o]| / stretch[axis]) * x[..., clamp(i), ...]

    The weights are scaled to add up to 1, after `exclude_outside` has dropped those beyond the edge. Two
    `LINEAR` axes make bilinear resizing. Stretching the filter by the factor of a reduction is antialiasing.

    >>> interpolate(np.array([0.0, 8.0]), {0: np.array([-0.25, 0.25, 0.75, 1.25])})
    array([0., 2., 6., 8.])
    """
    passes = [
        _AxisInterpolation(axis % x.ndim, axis_coordinates, filter, factor, exclude_outside)
        for axis, axis_coordinates in coordinates.items()
        if (factor := (stretch or {}).get(axis, 1.0)) != 1 or not _is_identity(axis_coordinates, x.shape[axis])
    ]
    if isinstance(x, Bounded):
        return functools.reduce(_interpolate_with_bound, passes, x)
    return _interpolate_in_tiles(np.ascontiguousarray(x), passes, dtype) if passes else x.astype(dtype)


@dataclass(frozen=True)
class _AxisInterpolation:
    """The interpolation along one axis."""

    axis: int
    coordinates: Array
    filter: Filter
    stretch: float
    exclude_outside: bool

    def compute_taps(self, x: Array, shift: Any = 0) -> tuple[Array, Array]:
        """[taps, outputs]: which inputs each output reads, and with what weights."""
        coordinates, reach, last = (
            self.coordinates + shift,
            math.ceil(self.filter.radius * self.stretch),
            x.shape[self.axis] - 1,
        )
        check_allocation_size((2 * reach, len(coordinates)))
        inputs = np.floor(coordinates) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self.filter.weight(np.abs(inputs - coordinates) / self.stretch)
        if self.exclude_outside:
            weights = np.where((inputs < 0) | (inputs > last), 0, weights)
        weights = (weights / weights.sum(axis=0)).reshape(*inputs.shape, *[1] * (x.ndim - 1 - self.axis))
        return inputs.clip(0, last).astype(np.intp), weights

    def blend(self, x: Array, inputs: Array, weights: Array) -> Array:
        gathered = (np.take(x, positions, self.axis).astype(np.float64, copy=False) for positions in inputs)
        return functools.reduce(operator.iadd, map(operator.imul, gathered, weights))


def _interpolate_in_tiles(x: Array, passes: list[_AxisInterpolation], dtype: DTypeLike) -> Array:
    """Apply all passes to one tile of the first pass's outputs at a time, while it is in the cache."""
    counts = {axis_pass.axis: len(axis_pass.coordinates) for axis_pass in passes}
    shape = tuple(counts.get(axis, size) for axis, size in enumerate(x.shape))
    y, (first, *others) = np.empty(check_allocation_size(shape), dtype), passes
    (inputs, weights), other_taps = first.compute_taps(x), [axis_pass.compute_taps(x) for axis_pass in others]

    def compute_tile(tile: Tile) -> None:
        strip = first.blend(x, inputs[:, tile[0]], weights[:, tile[0]])
        for axis_pass, pass_taps in zip(others, other_taps):
            strip = axis_pass.blend(strip, *pass_taps)
        y[on_axis(first.axis, tile[0])] = strip

    if y.size:
        parallel_for(
            compute_tile,
            first.coordinates.shape,
            max_size=max(1, _MAX_TILE_ELEMENTS * len(first.coordinates) // y.size),
            cost=32 * y.size,
        )
    return y


def _interpolate_with_bound(x: Array, axis_pass: _AxisInterpolation) -> Array:
    inputs, weights = axis_pass.compute_taps(x)
    y = axis_pass.blend(x, inputs, weights)

    def compute_error_units() -> Array:
        values, error = value_of(x), coordinate_error(axis_pass.coordinates)
        shifted = (axis_pass.blend(values, *axis_pass.compute_taps(x, sign * error)) for sign in (-1, 1))
        drift = np.fmax(*(np.abs(other - value_of(y)) for other in shifted))
        # A weight errs by a few u however small it is, and a cubic's terms reach 12 before they cancel.
        nearby = sum(np.take(np.abs(values), positions, axis_pass.axis) for positions in inputs) / axis_pass.stretch
        return drift / arithmetic_of(x).unit + 3 * axis_pass.filter.radius**3 * nearby

    return slack(y, compute_error_units)


def _is_identity(coordinates: Array, length: int) -> bool:
    return len(coordinates) == length and np.array_equal(coordinates, np.arange(length))
