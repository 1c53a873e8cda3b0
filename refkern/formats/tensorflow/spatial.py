"""TensorFlow's attributes for layouts and sliding windows."""

from collections.abc import Callable, Sequence

from refkern_kernels._arrays import Array, to_channels_first, to_channels_last
from refkern_kernels.window import Window

Ints = Sequence[int]


def is_channels_first(data_format: str) -> bool:
    if data_format not in ("NHWC", "NDHWC", "CHANNELS_LAST", "NCHW", "NCDHW", "CHANNELS_FIRST"):
        raise NotImplementedError(f"data_format {data_format}")
    return data_format.startswith("NC") or data_format == "CHANNELS_FIRST"


def apply_channels_last(data_format: str, x: Array, compute: Callable[[Array], Array]) -> Array:
    """Apply a channels-last computation to a tensor of either layout."""
    return to_channels_first(compute(to_channels_last(x))) if is_channels_first(data_format) else compute(x)


def get_spatial_values[T](values: Sequence[T], data_format: str, neutral: T | None = None) -> Sequence[T]:
    """The entries of a per-axis attribute for the spatial axes. Those for batch and channels must be `neutral`."""
    if not values:
        return values
    channels_first = is_channels_first(data_format)
    if neutral is not None and (values[0], values[1 if channels_first else -1]) != (neutral, neutral):
        raise NotImplementedError(f"a window along the batch or channel axis ({list(values)})")
    return values[2:] if channels_first else values[1:-1]


def build_window(
    shape: Ints,
    size: Ints,
    strides: Ints,
    padding: str,
    data_format: str,
    dilations: Ints = (),
    explicit_paddings: Ints = (),
) -> Window:
    """`size` has one entry per spatial axis. The other sequences cover every axis, in `data_format` order."""
    if padding not in ("SAME", "VALID", "EXPLICIT"):
        raise NotImplementedError(f"padding {padding}")
    pairs = list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True)) if padding == "EXPLICIT" else []
    window = Window.of(
        size,
        strides=get_spatial_values(strides, data_format, 1),
        dilations=get_spatial_values(dilations, data_format, 1),
        padding=get_spatial_values(pairs, data_format, (0, 0)),
    )
    return window.same(get_spatial_values(shape, data_format)) if padding == "SAME" else window
