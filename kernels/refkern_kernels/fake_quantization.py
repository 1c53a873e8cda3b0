"""Simulated quantization, as in training: floating-point results on the quantization grid."""

from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, check_broadcast_size, widen
from refkern_kernels.bounded import slack


def fake_quantize(x: Array, low: Any, high: Any, *, levels: int) -> Array:
    """Round to the nearest of evenly spaced levels from low to high, once those are shifted so that 0 is a level.

        y = floor((clamp(x, first, last) - first) / scale + 1/2) * scale + first

    `low` and `high` broadcast against x. TFLite and TensorFlow define the scale and the shift in float32.

    >>> fake_quantize(np.array([-9.0, 0.4, 0.6, 9.0]), -1.1, 1.9, levels=4)
    array([-1.,  0.,  1.,  2.])
    """
    low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    check_broadcast_size(x, low, high)
    if levels < 2 or not (low < high).all():
        raise ValueError(f"got {levels} levels from {low} to {high}, expected levels >= 2 and low < high")
    scale = (high - low) / np.float32(levels - 1)
    zero_point, scale = np.floor(widen(np.clip(-low / scale, 0, levels - 1)) + 0.5), widen(scale)
    first, last = -zero_point * scale, (levels - 1 - zero_point) * scale
    # The slack is for runtimes that round both limits to float32.
    offset = slack(widen(x).clip(first, last) - first, lambda: last - first)
    return slack(np.floor(offset / scale + 0.5) * scale + first, lambda: first)
