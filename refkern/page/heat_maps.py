"""Reduce a mask of wrong elements, of any rank and size, to a few small images."""

import base64
import struct
import zlib
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from refkern_kernels._arrays import Array

MAX_CELLS = 64  # Along one side of an image.
_RED = bytes([226, 58, 46])  # Stands out on a light and on a dark background.
_OPACITIES = bytes([0, 64, 90, 116, 142, 168, 194, 220])  # The first step is large, so that one wrong element shows.


@dataclass
class HeatMap:
    row_axis: int | None  # The axes of the mask that the rows and the columns follow.
    column_axis: int | None
    fractions: Array  # Of each cell's elements, how many are wrong, from 0 to 1.

    def encode_png(self, peak: float) -> str:
        """A pixel per cell, in base64. A fraction of `peak` gets the strongest red."""
        levels = np.ceil(self.fractions / peak * (len(_OPACITIES) - 1)).astype(np.uint8)
        chunks = [
            b"IHDR" + struct.pack(">IIBBBBB", *levels.shape[::-1], 8, 3, 0, 0, 0),  # 8 bits of palette index.
            b"PLTE" + _RED * len(_OPACITIES),
            b"tRNS" + _OPACITIES,
            b"IDAT" + zlib.compress(np.pad(levels, [(0, 0), (1, 0)]).tobytes()),  # A row starts with its filter, 0.
            b"IEND",
        ]
        framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()


@dataclass
class HeatMaps:
    shape: tuple[int, ...]
    count: int
    views: list[HeatMap]
    wrong_indices: dict[int, str]  # For each axis along which some indices are all correct, the other indices.

    @property
    def peak(self) -> float:
        return max(view.fractions.max() for view in self.views)


def build_heat_maps(mask: Array | None) -> HeatMaps | None:
    """A view of each two neighbouring axes, which in any layout includes the image plane and the channels."""
    if mask is None or not (count := int(np.count_nonzero(mask))):
        return None
    mask = np.asarray(mask, bool)
    axes = [axis for axis, size in enumerate(mask.shape) if size > 1]
    views = [
        HeatMap(row_axis, column_axis, _compute_fractions(mask, [row_axis, column_axis]))
        for row_axis, column_axis in pairwise(axes)
    ]
    views = views or [HeatMap(None, axes[0] if axes else None, _compute_fractions(mask, axes).reshape(1, -1))]
    is_wrong_by_axis = {axis: np.moveaxis(mask, axis, 0).any(axis=tuple(range(1, mask.ndim))) for axis in axes}
    wrong_indices = {
        axis: ranges
        for axis, is_wrong in is_wrong_by_axis.items()
        if (ranges := _format_index_ranges(np.asarray(is_wrong)))
    }
    return HeatMaps(mask.shape, count, views, wrong_indices)


def _compute_fractions(mask: Array, axes: list[int]) -> Array:
    """The mean over all other axes, and over up to MAX_CELLS even intervals of each of these."""
    others = [axis for axis in range(mask.ndim) if axis not in axes]
    for axis in sorted(axes, key=lambda axis: -mask.shape[axis]):  # Longest first, so that no large copy is made.
        cells = min(mask.shape[axis], MAX_CELLS)
        intervals = np.split(mask, np.arange(1, cells) * mask.shape[axis] // cells, axis)
        mask = np.concatenate([interval.mean(axis=(axis, *others), keepdims=True) for interval in intervals], axis)
    return mask.squeeze().astype(float)


def _format_index_ranges(is_wrong: Array) -> str:
    """The true indices, as in "0, 5–7", since a cell may cover many. Empty if all are, or too many to list."""
    changes = np.diff(is_wrong, prepend=False, append=False)
    if is_wrong.all() or np.count_nonzero(changes) > 12:
        return ""
    ranges = np.flatnonzero(changes).reshape(-1, 2)
    return ", ".join(f"{start}" if stop == start + 1 else f"{start}–{stop - 1}" for start, stop in ranges)
