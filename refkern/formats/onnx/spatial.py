"""Convert ONNX's padding, stride and dilation attributes to a `Window`."""

from collections.abc import Sequence
from dataclasses import replace

from refkern_kernels.window import Window

Ints = Sequence[int] | None


def build_window(
    spatial: Sequence[int], size: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> Window:
    """`pads` lists the padding before every axis, then the padding after every axis."""
    explicit = (
        list(zip(pads[: len(size)], pads[len(size) :], strict=True)) if pads and auto_pad in ("NOTSET", "") else None
    )
    window = Window.of(size, strides=strides, dilations=dilations, padding=explicit)
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        return window.same(spatial, extra_before=auto_pad == "SAME_LOWER")
    if auto_pad not in ("NOTSET", "", "VALID"):
        raise NotImplementedError(f"auto_pad {auto_pad}")
    return window


def require_channels(channel_count: int, channels_per_group: int, group: int) -> None:
    if channel_count != channels_per_group * group:
        raise ValueError(
            f"the input has {channel_count} channels, expected {channels_per_group * group} "
            f"({channels_per_group} per filter, with group {group})"
        )


def apply_ceil_mode(window: Window, spatial: Sequence[int]) -> Window:
    """`ceil_mode`: pad the end for one more, partial window, unless that one would start past the input."""
    padding = []
    for n, stride, reach, (before, after) in zip(spatial, window.strides, window.reach, window.padding, strict=True):
        last_start = -((reach - before - n - after) // stride) * stride
        if last_start >= before + n:
            last_start -= stride
        padding.append((before, last_start + reach - before - n))
    return replace(window, padding=tuple(padding))


def compute_input_shape(window: Window, spatial: Sequence[int]) -> list[int]:
    """The smallest unpadded input shape for which the window's output shape is `spatial`."""
    spans = zip(spatial, window.strides, window.reach, window.padding, strict=True)
    return [(n - 1) * stride + reach - before - after for n, stride, reach, (before, after) in spans]


def build_transposed_window(
    window: Window, spatial: Sequence[int], auto_pad: str, output_padding: Ints, output_shape: Ints
) -> Window:
    """The padding of a ConvTranspose: what it crops, less the `output_padding` that it adds at the end."""
    rank = len(spatial)
    output_padding, target_shape = output_padding or [0] * rank, output_shape[-rank:] if output_shape else None
    if not target_shape and auto_pad.startswith("SAME"):
        target_shape = [n * stride for n, stride in zip(spatial, window.strides)]
    if not target_shape:
        return replace(
            window, padding=tuple((b, a - e) for (b, a), e in zip(window.padding, output_padding, strict=True))
        )
    padding = []
    for n, stride, reach, added, size in zip(
        spatial, window.strides, window.reach, output_padding, target_shape, strict=True
    ):
        total_padding = (n - 1) * stride + reach - size
        before = max(0, (total_padding + added + (auto_pad != "SAME_UPPER")) // 2)
        padding.append((before, total_padding - before))
    return replace(window, padding=tuple(padding))
