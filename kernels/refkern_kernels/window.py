"""The sliding window under convolution and pooling, for any number of spatial axes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size

Sizes = tuple[int, ...]
Region = tuple[slice, ...]


@dataclass(frozen=True)
class Window:
    """Where each output reads its inputs. Along every spatial axis, tap t of output o reads position

        o * stride + t * dilation - padding_before

    and a position outside the input is padding.

    >>> Window.of([3], strides=[2]).same([6]).padding
    ((0, 1),)
    """

    size: Sizes
    strides: Sizes
    dilations: Sizes
    padding: tuple[tuple[int, int], ...]

    @staticmethod
    def of(
        size: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        padding: Sequence[Sequence[int]] | None = None,
    ) -> Window:
        """Build a window. Strides and dilations default to 1, and padding to 0."""
        ones = (1,) * len(size)
        pairs = tuple(map(tuple, padding)) if padding else ((0, 0),) * len(size)
        return _build_window(tuple(size), tuple(strides or ones), tuple(dilations or ones), pairs)

    def __post_init__(self) -> None:
        if not len(self.size) == len(self.strides) == len(self.dilations) == len(self.padding):
            raise ValueError(f"expected one stride, dilation and padding per axis, got {self}")
        if min(self.size + self.strides + self.dilations, default=0) < 1:
            raise ValueError(f"window sizes, strides and dilations must be positive, got {self}")

    @property
    def reach(self) -> Sizes:
        """The effective window size: (size - 1) * dilation + 1."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations))

    @functools.cached_property
    def is_padded(self) -> bool:
        return any(map(any, self.padding))

    def same(self, spatial: Sequence[int], *, extra_before: bool = False) -> Window:
        """Pad for ceil(input / stride) outputs. An odd padding element goes after, unless `extra_before`."""
        return self._pad_same(tuple(spatial), extra_before)

    @functools.lru_cache(maxsize=1024)  # noqa: B019 - a window is a few integers
    def _pad_same(self, spatial: Sizes, extra_before: bool) -> Window:
        totals = (max(0, (n - 1) // s * s + reach - n) for n, s, reach in zip(spatial, self.strides, self.reach))
        halves = [(total // 2, total - total // 2) for total in totals]
        padding = tuple((b, a) if extra_before else (a, b) for a, b in halves)
        return Window(self.size, self.strides, self.dilations, padding)

    def padded_shape(self, spatial: Sequence[int]) -> Sizes:
        if len(spatial) != len(self.size):
            raise ValueError(
                f"the input has {len(spatial)} spatial axes, expected {len(self.size)} (one per window axis)"
            )
        return tuple(before + n + after for n, (before, after) in zip(spatial, self.padding))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def output_shape(self, spatial: Sizes) -> Sizes:
        spans = zip(self.padded_shape(spatial), self.reach, self.strides)
        return tuple(max(0, (n - reach) // stride + 1) for n, reach, stride in spans)

    def pad(self, x: Array, fill: Any) -> Array:
        """A contiguous [N, *padded, C] copy of x. Negative padding crops."""
        if not self.is_padded:
            return np.ascontiguousarray(x)
        shape, source, target, borders = self._compute_regions(x.shape)
        padded = np.empty(check_allocation_size(shape), x.dtype)
        for border in borders:
            padded[border] = fill
        padded[target] = x[source]
        return padded

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def _compute_regions(self, shape: Sizes) -> tuple[Sizes, Region, Region, list[Region]]:
        """The padded shape, the source region of the input, its target region, and the borders around that."""
        source, target, borders = [slice(None)], [slice(None)], []
        for n, (before, after) in zip(shape[1:-1], self.padding):
            start, length = max(before, 0), max(0, n + min(before, 0) + min(after, 0))
            borders += [(*target, slice(start))] * (before > 0) + [(*target, slice(start + length, None))] * (after > 0)
            source.append(slice(start - before, start - before + length))
            target.append(slice(start, start + length))
        return (shape[0], *self.padded_shape(shape[1:-1]), shape[-1]), tuple(source), tuple(target), borders

    def view(self, x: Array, fill: Any) -> Array:
        """Every window of x [N, *spatial, C] as [N, *output, *size, C], without copying the overlaps."""
        padded = self.pad(x, fill)
        shape, byte_strides = self._compute_view_layout(x.shape, padded.strides)
        return np.ndarray(shape, x.dtype, padded, 0, byte_strides)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def _compute_view_layout(self, shape: Sizes, padded_strides: Sizes) -> tuple[Sizes, Sizes]:
        """The shape and byte strides of `view`."""
        batch, *byte_strides, channel = padded_strides
        outputs = (byte_stride * stride for byte_stride, stride in zip(byte_strides, self.strides))
        taps = (byte_stride * dilation for byte_stride, dilation in zip(byte_strides, self.dilations))
        return (shape[0], *self.output_shape(shape[1:-1]), *self.size, shape[-1]), (batch, *outputs, *taps, channel)

    def taps(self) -> Iterator[Sizes]:
        check_allocation_size((*self.size, 256))  # One Python iteration costs as much as a few hundred elements.
        return itertools.product(*map(range, self.size))


_build_window = functools.lru_cache(maxsize=1024)(Window)  # Adapters ask for the same windows on every run.
