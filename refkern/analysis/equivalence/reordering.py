"""Find low-precision weights among the rows of other matrices, as after reordering LSTM gates or fusing projections."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from refkern_kernels._arrays import Array

# These limit the search. They can cost resolution, but decide no verdict.
_MIN_ROW_LENGTH = 16  # A shorter row resembles an unrelated one by chance.
_SAMPLED_COLUMN_COUNT = 32
_SCREENED_ROW_COUNT = 8
_MAX_ROW_ERROR = 0.3  # Relative to a row's norm. Rounding to 4 bits gives about 0.1.
_TILE_ELEMENTS = 1 << 22


def iterate_reordered(value: Array, lsb: Array, sources: Sequence[Array]) -> Iterator[tuple[int, Array]]:
    """`value` with the nearest row of `sources` for each row or column, and the index of the first one's source."""
    matrices = [(i, m) for i, x in enumerate(sources) for shape in _list_splits(x.shape) for m in _list_views(x, shape)]
    for shape in _list_splits(value.shape):
        views = zip(_list_views(value, shape), _list_views(np.broadcast_to(lsb, value.shape), shape))
        for is_transposed, (rows, row_lsb) in enumerate(views):
            pool = [(i, matrix) for i, matrix in matrices if matrix.shape[1] == rows.shape[1] >= _MIN_ROW_LENGTH]
            if pool and (found := _gather_nearest_rows(rows, row_lsb, [matrix for _, matrix in pool])):
                position, gathered = found
                yield pool[position][0], (gathered.T if is_transposed else gathered).reshape(value.shape)


def _list_splits(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The shapes of the matrices that merge the leading axes and the trailing ones."""
    splits = dict.fromkeys((math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape)))
    return [split for split in splits if 1 not in split]


def _list_views(x: Array, shape: tuple[int, int]) -> list[Array]:
    return [matrix := x.reshape(shape), matrix.T]


def _gather_nearest_rows(rows: Array, lsb: Array, matrices: Sequence[Array]) -> tuple[int, Array] | None:
    """Also gives the index of the matrix that has the first row. None if `rows` are not among those of `matrices`."""
    length = rows.shape[1]
    columns = np.linspace(0, length - 1, min(length, _SAMPLED_COLUMN_COUNT)).astype(int)
    keys, pool_keys = (
        rows[:, columns].astype(np.float64),
        np.concatenate([x[:, columns] for x in matrices], dtype=float),
    )
    screened = keys[np.linspace(0, len(keys) - 1, _SCREENED_ROW_COUNT).astype(int)]
    if not np.median(_find_nearest(screened, pool_keys)[1]) < _MAX_ROW_ERROR**2 * np.median(_sum_squares(screened)):
        return None
    nearest, distances, runner_up_distances = _find_nearest(keys, pool_keys)
    gathered = np.concatenate(matrices)[nearest]
    difference = np.abs(rows - gathered)
    is_similar = _sum_squares(difference) < _MAX_ROW_ERROR**2 * _sum_squares(rows)
    is_identified = (is_similar & (4 * distances < runner_up_distances)) | (difference <= lsb).all(1)
    # Any other row may be padding, or come from another matrix. It keeps its noise, and is no evidence of a fault.
    gathered[~is_identified] = rows[~is_identified]
    return int(np.searchsorted(np.cumsum([len(x) for x in matrices]), nearest[0], "right")), gathered


def _find_nearest(keys: Array, pool: Array) -> tuple[Array, Array, Array]:
    """For each key: the index of the nearest row of `pool`, its squared distance, and that of the second nearest."""
    tiles, pool_norms = [], _sum_squares(pool)
    for tile in np.array_split(keys, min(len(keys), 1 + len(keys) * len(pool) // _TILE_ELEMENTS)):
        distances = _sum_squares(tile)[:, None] - 2 * tile @ pool.T + pool_norms
        nearest = np.arange(len(tile)), distances.argmin(1)
        least, distances[nearest] = distances[nearest], np.inf
        tiles.append((nearest[1], least, distances.min(1)))
    indices, least, second = map(np.concatenate, zip(*tiles))
    return indices, least, second


def _sum_squares(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))
