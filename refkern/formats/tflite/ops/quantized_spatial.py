"""Quantized pooling and resizing. Like LiteRT, these assume that the output has the input's scale and zero point."""

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import read_integers
from refkern.formats.tflite.ops import QUANTIZED, register
from refkern.formats.tflite.profiles import get_rule
from refkern.formats.tflite.quantized import saturate
from refkern.formats.tflite.spatial import build_window
from refkern.ir.traits import OpCategory
from refkern_kernels import quantized_resize
from refkern_kernels._arrays import Array
from refkern_kernels.pooling import max_pool
from refkern_kernels.quantized_reduction import average_pool

_INTEGER_TYPES = f"{QUANTIZED} int8 uint8 int16"  # The scales are not used, so unquantized integers are accepted too.


@register(
    "AVERAGE_POOL_2D",
    kind="quantized",
    types=_INTEGER_TYPES,
    category=OpCategory.POOL,
    kernel=average_pool,
    rules="activation_limits",
)
@register(
    "MAX_POOL_2D",
    kind="quantized",
    types=_INTEGER_TYPES,
    category=OpCategory.POOL,
    kernel=max_pool,
    rules="activation_limits",
)
def pool_2d(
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
    """The rounded mean or the maximum of each window, excluding the padding."""
    window = build_window(x, (filter_height, filter_width), padding, (stride_h, stride_w))
    pool = max_pool if op.node.op == "MAX_POOL_2D" else average_pool
    return saturate(op, pool(x, window=window), fused_activation_function)


@register(
    "RESIZE_BILINEAR",
    kind="quantized",
    types=_INTEGER_TYPES,
    kernel=(quantized_resize.bilinear_with_10_bit_steps, quantized_resize.bilinear_in_float32),
    rules="resize resize_uint8",
)
def resize_bilinear(
    op: OpContext, x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """The image at a new height and width, each pixel interpolated from the four nearest."""
    if x.ndim != 4 or size.size != 2 or size.min() < 1 or (align_corners and half_pixel_centers):
        raise ValueError(
            "expected a 4-D input, two positive sizes, and at most one of align_corners and half_pixel_centers"
        )
    height, width = read_integers(size)
    limits.require_size((len(x), height, max(width, x.shape[2]), x.shape[3]))
    return saturate(
        op, get_rule(op, "resize")(x, (height, width), align_corners=align_corners, half_pixel=half_pixel_centers)
    )
