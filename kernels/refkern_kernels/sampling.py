"""Sampling an image at data-dependent coordinates. Pixel i has its centre at coordinate i."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size, widen
from refkern_kernels.bounded import Bounded, arithmetic_of, bounded_by, error_of, is_inexact, value_of
from refkern_kernels.products import dense
from refkern_kernels.resize import LINEAR, Filter
from refkern_kernels.window import Window

# The value outside the image: zeros; the edge pixel; the edge pixel for one pixel's width and then zeros;
# or the reflection about the outer edge, or about the centre, of the last pixel.
Outside = Literal["zeros", "border", "margin", "mirror_edge", "mirror_centre"]


def _fold_coordinates(coordinates: Array, size: int, outside: Outside) -> Array:
    """Map coordinates into the image, by reflection or clamping."""
    if outside.startswith("mirror") and size > 1:
        low, span = (-0.5, size) if outside == "mirror_edge" else (0, size - 1)
        coordinates = low + span - np.abs((coordinates - low) % (2 * span) - span)
    return coordinates.clip(0, size - 1)


def _compute_taps(coordinates: Array, size: int, filter: Filter | None, outside: Outside) -> list[tuple[Array, Array]]:
    """The pixels that each coordinate reads along one axis, with their weights."""
    inside = (coordinates >= -1) & (coordinates <= size) if outside == "margin" else True
    coordinates = coordinates.clip(0, size - 1) if outside == "margin" else coordinates
    if filter is None:
        pixels = [np.rint(coordinates if outside == "zeros" else _fold_coordinates(coordinates, size, outside))]
    else:
        pixels = [np.floor(coordinates) + tap for tap in range(1 - filter.radius, 1 + filter.radius)]
    taps = []
    for pixel in pixels:
        weight = np.ones(coordinates.shape) if filter is None else filter.weight(np.abs(coordinates - pixel))
        counts = (pixel >= 0) & (pixel < size) if outside == "zeros" else inside
        index = np.nan_to_num(_fold_coordinates(pixel, size, outside)).astype(np.intp)
        taps.append((index, np.where(np.isnan(coordinates), np.nan, weight * counts)))
    return taps


def _iter_neighbours(x: Array, points: Array, filter: Filter | None, outside: Outside) -> Iterator[tuple[Array, Array]]:
    """Each neighbouring pixel [N, ..., C] of the points, with its weight [N, ..., 1]."""
    images = np.arange(len(x)).reshape(-1, *[1] * (points.ndim - 2))
    points = points.clip(-(2.0**40), 2.0**40)  # Infinity is just far outside.
    axes = (_compute_taps(points[..., axis], size, filter, outside) for axis, size in enumerate(x.shape[1:-1]))
    for taps in itertools.product(*axes):
        indices, weights = zip(*taps)
        yield x[images, *indices], functools.reduce(np.multiply, weights)[..., None]


def _bound_sample(kernel: Any, x: Any, points: Any, *, filter: Filter | None, outside: Outside, **options: Any) -> Any:
    """Try the corners of the box in which a runtime's point may lie, which also finds the ties of `nearest`."""
    arithmetic, image, centre = arithmetic_of(x, points), value_of(x), value_of(points)
    read = functools.partial(kernel, image, filter=filter, outside=outside, **options)
    point_error = error_of(points)
    if outside.startswith("mirror"):  # Folding takes a few more roundings.
        point_error = point_error + 4 * arithmetic.unit * (np.abs(centre) + image.shape[1:-1])
    y = read(centre)
    corners = itertools.product((-1, 1), repeat=centre.shape[-1])
    error = functools.reduce(np.fmax, (np.abs(read(centre + point_error * signs) - y) for signs in corners))
    # The corners do not bound a box that spans much of a pixel, as far outside a mirrored image.
    is_uncertain = (point_error > 0.25).any(axis=-1, keepdims=True) if outside.startswith("mirror") else False
    error = np.where(is_uncertain, np.abs(y) + 2 * np.abs(image).max(initial=0), error)
    if is_inexact(x):
        error = error + sum(
            pixel * np.abs(weight) for pixel, weight in _iter_neighbours(x.error, centre, filter, outside)
        )
    if filter is not None:
        # A weight errs by a few u however small it is, and by more if it comes from a cubic's cancelling terms.
        nearby = sum(np.abs(pixel) for pixel, _ in _iter_neighbours(image, centre, filter, outside))
        error = error + 4 * filter.radius**3 * arithmetic.unit * nearby + arithmetic.smallest
    return Bounded(y, error, arithmetic)


@bounded_by(_bound_sample)
def sample(x: Array, points: Array, *, filter: Filter | None, outside: Outside, combine: np.ufunc = np.add) -> Array:
    """The image at each point: its neighbouring pixels, weighted by their distance along each axis.

        y[n, p, c] = sum over pixels i of x[n, i, c] * product over axes a of weight(|points[n, p, a] - i[a]|)

    x is [N, *spatial, C] and points is [N, ..., axes]. Without a filter the nearest pixel is taken, with ties
    to even. `combine` replaces the sum.

    ONNX's GridSample lists the axes last to first, and scales coordinates to [-1, 1].

    >>> x, points = np.array([2.0, 6]).reshape(1, 2, 1), np.array([0.25, 1.5]).reshape(1, 2, 1)
    >>> sample(x, points, filter=LINEAR, outside="zeros").ravel()
    array([3., 3.])
    """
    if points.shape[-1] != x.ndim - 2 or len(points) != len(x):
        raise ValueError(
            f"points has shape {points.shape}, "
            f"expected [{len(x)}, ..., {x.ndim - 2}] for a channels-last image of shape {x.shape}"
        )
    check_allocation_size((*points.shape[:-1], x.shape[-1]))
    neighbours = _iter_neighbours(x, widen(points), filter, outside)
    return functools.reduce(combine, (np.where(weight == 0, 0, pixel * weight) for pixel, weight in neighbours))


def _build_grid(*axes: Array) -> Array:
    """Every combination of one coordinate per axis, as [*lengths, axes]."""
    shape = tuple(len(axis) for axis in axes)
    columns = (axis.reshape(-1, *[1] * (len(axes) - 1 - a)) for a, axis in enumerate(axes))
    return np.stack([np.broadcast_to(column, shape) for column in columns], axis=-1)


def roi_align(
    x: Array, start: Array, extent: Array, *, bins: tuple[int, int], samples: tuple[int, int], largest: bool
) -> Array:
    """Divide one region of x [H, W, C] into bins, and average a grid of bilinear samples in each (Mask R-CNN).

        point = start + extent * (bin + (sample + 1/2) / samples) / bins

    With `largest`, a bin instead takes the largest of its samples' weighted pixels. That is ONNX's "max",
    which differs from the largest sample.

    >>> x = np.array([[0.0, 4], [8, 12]])[..., None]
    >>> roi_align(x, np.zeros(2), np.ones(2), bins=(1, 2), samples=(1, 1), largest=False).ravel()
    array([5., 7.])
    """
    if min(samples) < 1:
        return np.zeros((*bins, x.shape[-1]))
    # Runtimes compute the same point with more roundings, from the bin size and the sample spacing.
    sample_indices = [
        np.divmod(np.arange(count * sample_count), sample_count) for count, sample_count in zip(bins, samples)
    ]
    sizes = [extent[axis] / count for axis, count in enumerate(bins)]
    axes = (
        start[a] + sample_indices[a][0] * sizes[a] + (sample_indices[a][1] + 0.5) * sizes[a] / samples[a]
        for a in range(2)
    )
    y = sample(
        x[None], _build_grid(*axes)[None], filter=LINEAR, outside="margin", combine=np.maximum if largest else np.add
    )
    y = y.reshape(bins[0], samples[0], bins[1], samples[1], x.shape[-1])
    return y.max(axis=(1, 3)) if largest else y.mean(axis=(1, 3))


def roi_max_pool(x: Array, first: Array, last: Array, *, bins: tuple[int, int]) -> Array:
    """Divide the pixels `first` to `last` of x [H, W, C] into bins, and take the largest of each (Fast R-CNN).

        bin b spans floor(b * size) to ceil((b + 1) * size), with size = max(last - first + 1, 1) / bins

    The size is a float32, as in Caffe and its successors. A bin outside the image gives 0.

    >>> roi_max_pool(np.array([[[1], [5], [3]]]), np.array([0, 0]), np.array([0, 2]), bins=(1, 2)).ravel()
    array([5, 5])
    """
    for axis, count in enumerate(bins):
        size = np.float32(max(last[axis] - first[axis] + 1, 1)) / np.float32(count)
        edges = np.arange(count + 1, dtype=np.float32) * size
        starts, ends = ((first[axis] + e.astype(int)).clip(0) for e in (np.floor(edges[:-1]), np.ceil(edges[1:])))
        parts = (x[start:end] for start, end in zip(starts, ends))
        x = np.stack([part.max(axis=0) if len(part) else np.zeros(x.shape[1:], x.dtype) for part in parts], axis=1)
    return x


def deform_conv(x: Array, w: Array, bias: Array | None, offsets: Array, mask: Array | None, *, window: Window) -> Array:
    """A convolution whose taps each move by a learned offset, and read the image by linear interpolation.

        y[n, p, o] = bias[o] + sum over t and c of w[o, t, c] * mask[n, p, g, t] *
                     x[n, p * stride + t * dilation - padding_before + offsets[n, p, g, t], first(o) + c]

    x and w are as in `conv`. offsets is [N, *output, G, taps, axes] and mask is [N, *output, G, taps],
    where channel c belongs to the g-th of G equal groups.

    >>> x, half = np.array([2.0, 6]).reshape(1, 2, 1), np.full((1, 2, 1, 1, 1), 0.5)
    >>> deform_conv(x, np.ones((1, 1, 1)), None, half, None, window=Window.of([1])).ravel()
    array([4., 3.])
    """
    output, taps = window.output_shape(x.shape[1:-1]), math.prod(window.size)
    if offsets.shape[1:-3] != output or x.shape[-1] % w.shape[-1]:
        raise ValueError(
            f"filters have shape {w.shape} and offsets {offsets.shape} for an input of shape {x.shape}, "
            f"expected offsets for the output size {output} and channels divisible into groups"
        )
    origins = _build_grid(
        *(np.arange(n) * s - before for n, s, (before, _) in zip(output, window.strides, window.padding))
    )
    tap_positions = origins[..., None, :] + np.array(list(window.taps())) * window.dilations
    parts = []
    for g, channels in enumerate(np.split(x, offsets.shape[-3], axis=-1)):
        part = sample(channels, tap_positions + widen(offsets[..., g, :, :]), filter=LINEAR, outside="zeros")
        parts.append(part if mask is None else part * mask[..., g, :, None])
    groups, width = x.shape[-1] // w.shape[-1], taps * w.shape[-1]
    patches = np.split(np.concatenate(parts, axis=-1), groups, axis=-1)
    biases = [None] * groups if bias is None else np.split(bias, groups)
    layers = zip(patches, np.split(w.reshape(len(w), width), groups), biases)
    return np.concatenate([dense(rows.reshape(len(x), *output, width), f, b) for rows, f, b in layers], axis=-1)
