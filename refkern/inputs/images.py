"""An image file as a model's input: oriented, resized, laid out and normalized."""

from pathlib import Path

import numpy as np

from refkern import limits
from refkern.errors import RefkernError
from refkern.inputs.options import InputOptions
from refkern.ir.graph import Tensor
from refkern_kernels._arrays import Array, is_float

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's mode for each channel count.


def decode_image(path: Path, tensor: Tensor, options: InputOptions, notes: list[str]) -> Array:
    from PIL import Image, ImageOps

    sizes, layout = _find_layout(path, tensor)
    with Image.open(path, formats=["PNG", "JPEG", "BMP", "WEBP"]) as stored:
        limits.require_size(stored.size)
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # `convert` would clip these to 255.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    mode, size = _MODES[sizes.get("C", 1)], (sizes["W"] or image.width, sizes["H"] or image.height)
    limits.require_size((sizes.get("N", 1), *size, len(mode)))
    pixels = np.atleast_3d(np.asarray(image.convert(mode).resize(size, Image.Resampling.BILINEAR)))
    x, normalization = _normalize_pixels(pixels, tensor, options)
    resizing = f"resized bilinearly to {size[0]}x{size[1]}" if sizes["W"] or sizes["H"] else "not resized"
    notes.append(f"Input '{tensor.name}' was decoded from an image: {mode}, {resizing}, {layout}, {normalization}.")
    x = x.transpose(2, 0, 1) if layout.endswith("CHW") else x if "C" in layout else x[..., 0]
    return np.repeat(x[None], sizes["N"] or 1, axis=0) if "N" in layout else np.ascontiguousarray(x)


def _find_layout(path: Path, tensor: Tensor) -> tuple[dict[str, int], str]:
    """The size of each axis by its letter, 0 if it is dynamic, and the letters in order."""
    shape = [size if isinstance(size, int) else 0 for size in tensor.shape or ()]
    candidates = {4: ["NHWC", "NCHW"], 3: ["HWC", "NHW", "CHW"], 2: ["HW"]}.get(len(shape), [])
    layouts = [(dict(zip(layout, shape)), layout) for layout in candidates]
    valid = [
        (sizes, layout)
        for sizes, layout in layouts
        if sizes.get("C", 1) in _MODES and 1 not in (sizes["H"], sizes["W"]) and (layout != "NHW" or sizes["N"] < 2)
    ]
    if not valid:
        raise RefkernError(
            f"{path} is an image, but input '{tensor.name}' is {tensor}, expected a height, a width and 1, 3 or 4 "
            "channels. Preprocess the image, and save it as a .npy."
        )
    return valid[0]


def _normalize_pixels(pixels: Array, tensor: Tensor, options: InputOptions) -> tuple[Array, str]:
    """The values for the model, and a description of the mapping."""
    is_specified = any(value is not None for value in (options.image_range, options.mean, options.std))
    if not is_float(tensor.dtype or np.float32) and not (tensor.quantization and is_specified):
        if tensor.dtype == np.uint8 or (not tensor.quantization and tensor.dtype != np.int8):
            return pixels, "pixel values unchanged"
        if tensor.dtype == np.int8 and not tensor.normalization:
            return (pixels.astype(np.int16) - 128).astype(np.int8), "pixel values minus 128"
    if tensor.normalization and not is_specified:
        (low, high), (mean, std), origin = (0.0, 255.0), map(np.array, tensor.normalization), " from the metadata"
    else:
        mean = np.atleast_1d(0.0 if options.mean is None else options.mean)
        std = np.atleast_1d(1.0 if options.std is None else options.std)
        # A mean or deviation above 1 can only be meant for unscaled pixels.
        low, high = (0, 255 if max(*mean, *std) > 1 else 1) if options.image_range is None else options.image_range
        origin = "" if is_specified else " by default; set --image-range, --mean and --std to match its training"
    if {mean.size, std.size} - {1, pixels.shape[-1]}:
        raise RefkernError(f"mean has {mean.size} values and std {std.size}, expected 1 or {pixels.shape[-1]}.")
    x = ((low + pixels * ((high - low) / 255) - mean) / std).astype(np.float32)
    mean_text, std_text = (",".join(f"{value:g}" for value in values) for values in (mean, std))
    return x, f"range {low:g} to {high:g}, mean {mean_text}, std {std_text}{origin}"
