"""Decoding image files."""

import io

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.ops import register
from refkern_kernels._arrays import Array

FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@register("ImageDecoder", kind="exact", since=20)
def image_decoder(op: OpContext, encoded: Array, *, pixel_format: str = "RGB") -> Array:
    """The pixels of an image file, as [height, width, channels]. An undecodable file gives an empty image."""
    if pixel_format not in ("RGB", "BGR", "Grayscale"):
        raise NotImplementedError(f"pixel_format {pixel_format}")
    from PIL import Image

    mode, channels = ("L", 1) if pixel_format == "Grayscale" else ("RGB", 3)
    try:
        image = Image.open(io.BytesIO(encoded.tobytes()), formats=FORMATS)
        limits.require_size((*image.size, channels))
        pixels = np.atleast_3d(np.array(image.convert(mode)))
    except OSError:
        return np.empty((0, 0, channels), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
