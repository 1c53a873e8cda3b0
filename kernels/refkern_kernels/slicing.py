"""Reading and writing rectangular slices of a tensor."""

from collections.abc import Sequence
from typing import Any

from refkern_kernels._arrays import Array


def slice_box(x: Array, begin: Sequence[int], size: Sequence[int]) -> Array:
    """The slice that starts at `begin` and spans `size`, where a size of -1 means all the rest.

        y[i, j, ...] = x[begin[0] + i, begin[1] + j, ...]

    The slice must lie inside x. ONNX's Slice clamps instead, and so is a `strided_slice`.

    >>> import numpy as np
    >>> slice_box(np.arange(6).reshape(2, 3), [1, 1], [1, -1])
    array([[4, 5]])
    """
    if not len(begin) == len(size) == x.ndim:
        raise ValueError(f"begin has {len(begin)} elements and size {len(size)}, expected {x.ndim} each (one per axis)")
    ends = [n if count == -1 else start + count for start, count, n in zip(begin, size, x.shape)]
    if not all(0 <= start <= end <= n for start, end, n in zip(begin, ends, x.shape)):
        raise ValueError(f"the slice of size {list(size)} at {list(begin)} is out of bounds for shape {list(x.shape)}")
    box: Any = (*map(slice, begin, ends), ...)
    return x[box]


def strided_slice(
    x: Array,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    """Python's x[a, b, ...], with the subscripts encoded as numbers.

    Subscript i is begin[i]:end[i]:strides[i], unless bit i is set in one of the masks. The first that applies wins:

        ellipsis_mask           ...
        new_axis_mask           None
        shrink_axis_mask        the single index begin[i], which removes the axis
        begin_mask, end_mask    that end is left open

    As in Python, negative positions count from the end and ranges are clamped. A single index must exist.
    In TFLite `begin_mask` turns it into 0, as here; TensorFlow ignores that bit.

    >>> import numpy as np
    >>> strided_slice(np.arange(6).reshape(2, 3), [1, 0], [0, 0], [1, -1], begin_mask=2, end_mask=2, shrink_axis_mask=1)
    array([5, 4, 3])
    """
    if not len(begin) == len(end) == len(strides):
        raise ValueError(
            f"begin, end and strides must have the same length, got {len(begin)}, {len(end)} and {len(strides)}"
        )
    subscripts: list[Any] = []
    for i, (start, stop, stride) in enumerate(zip(begin, end, strides)):
        bit = 1 << i
        if ellipsis_mask & bit:
            subscripts.append(...)
        elif new_axis_mask & bit:
            subscripts.append(None)
        elif shrink_axis_mask & bit:
            subscripts.append(0 if begin_mask & bit else start)
        else:
            subscripts.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, stride))
    # A trailing ellipsis selects nothing more, but keeps a single element an array.
    return x[tuple(subscripts) if ... in subscripts else (*subscripts, ...)]


def update_slice(x: Array, update: Array, begin: Sequence[int]) -> Array:
    """A copy of x with `update` written at `begin`, which is clamped so that the update is in bounds.

        y[b[0] + i, b[1] + j, ...] = update[i, j, ...],  with b = clamp(begin, 0, x.shape - update.shape)

    >>> import numpy as np
    >>> update_slice(np.zeros(4, int), np.array([1, 2]), [9])
    array([0, 0, 1, 2])
    """
    if not x.ndim == update.ndim == len(begin) or any(m > n for m, n in zip(update.shape, x.shape)):
        raise ValueError(
            f"update has shape {list(update.shape)} and begin is {list(begin)}, "
            f"expected rank {x.ndim} and sizes within {list(x.shape)}"
        )
    starts = [min(max(start, 0), n - m) for start, n, m in zip(begin, x.shape, update.shape)]
    y = x.copy()
    slice_box(y, starts, update.shape)[...] = update
    return y
