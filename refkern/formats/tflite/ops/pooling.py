"""Pooling on floats."""

from collections.abc import Callable

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tflite.fused_activation import apply_activation
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.spatial import build_window
from refkern.ir.traits import OpCategory, OpKind
from refkern_kernels._arrays import Array
from refkern_kernels.pooling import average_pool, max_pool
from refkern_kernels.window import Window


def _register_pool(
    name: str, kind: OpKind, types: str, pool: Callable[..., Array], kernel: Callable[..., Array], description: str
) -> None:
    def adapter(
        op: OpContext,
        x: Array,
        *,
        filter_height: int,
        filter_width: int,
        stride_h: int,
        stride_w: int,
        padding: str = "SAME",
        fused_activation_function: str = "NONE",
    ) -> Array:
        window = build_window(x, (filter_height, filter_width), padding, (stride_h, stride_w))
        limits.require_size((len(x), *window.padded_shape(x.shape[1:-1]), x.shape[-1]))
        return apply_activation(pool(x, window=window), fused_activation_function)

    adapter.__doc__ = f"{description} of each window, excluding the padding."
    register(name, kind=kind, types=types, category=OpCategory.POOL, kernel=kernel)(adapter)


def _l2_pool(x: Array, *, window: Window) -> Array:
    return np.sqrt(average_pool(np.square(x), window=window))


_register_pool("MAX_POOL_2D", "exact", "float32", max_pool, max_pool, "The maximum")
_register_pool("AVERAGE_POOL_2D", "native", "float16 float32", average_pool, average_pool, "The mean")
_register_pool("L2_POOL_2D", "rounded", "float32", _l2_pool, average_pool, "The root mean square")
