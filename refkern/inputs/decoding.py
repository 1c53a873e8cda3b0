"""Files whose array depends on the input that they are for: images, audio and raw buffers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from refkern import limits
from refkern.errors import RefkernError
from refkern.inputs.images import decode_image
from refkern.inputs.options import InputOptions
from refkern.io.model_files import HEADER_BYTES, reject_placeholder_file
from refkern.io.tensor_files import read_arrays, read_inputs, split_name
from refkern.ir.graph import Tensor, Value, matches_shape
from refkern_kernels._arrays import Array


@dataclass(frozen=True)
class EncodedFile:
    path: Path

    def decode(self, tensor: Tensor, options: InputOptions, notes: list[str]) -> Array:
        try:
            return _DECODERS[self.path.suffix.lower()](self.path, tensor, options, notes)
        except RefkernError:
            raise
        except Exception as error:  # Whatever a decoding library raises for damaged data.
            raise RefkernError(f"{self.path} is truncated, damaged or not of its type. ({error})") from error


def read_input_argument(argument: str) -> Array | EncodedFile | dict[str, Value] | dict[str, EncodedFile]:
    """What an INPUT argument holds. An encoded file is decoded later, once it has been matched to an input."""
    name, path = split_name(argument)
    if path.suffix.lower() not in _DECODERS or not path.is_file():
        return read_inputs(argument)
    with path.open("rb") as file:
        reject_placeholder_file(header := file.read(HEADER_BYTES), str(path))
    if header.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return read_inputs(argument)
    return EncodedFile(path) if name is None else {name: EncodedFile(path)}


def decode_raw(path: Path, tensor: Tensor) -> Array:
    """A little-endian, row-major buffer with the tensor's dtype and shape."""
    if tensor.dtype is None or tensor.dtype.kind == "O":
        raise RefkernError(f"{path} is a raw buffer, but '{tensor.name}' is {tensor}. Save a .npy.")
    element_count, remainder = divmod(byte_count := path.stat().st_size, tensor.dtype.itemsize)
    if remainder or (shape := infer_shape(tensor, element_count)) is None:
        sizes = tensor.shape or ()
        static_bytes = math.prod(size for size in sizes if isinstance(size, int)) * tensor.dtype.itemsize
        is_static = tensor.shape is not None and all(isinstance(size, int) for size in sizes)
        expected = f"expected {static_bytes:,}" if is_static else "which does not determine the shape"
        raise RefkernError(f"{path} has {byte_count:,} bytes, {expected} for '{tensor.name}' {tensor}.")
    limits.require_size(shape)
    return np.fromfile(path, tensor.dtype).reshape(shape)


def infer_shape(tensor: Tensor, element_count: int) -> tuple[int, ...] | None:
    """The shape with that many elements. Of two dynamic dimensions, the first axis is taken as a batch of 1."""
    if tensor.shape is None:
        return None
    sizes = [size if isinstance(size, int) else -1 for size in tensor.shape]
    if sizes.count(-1) > 1 and sizes[0] == -1:
        sizes[0] = 1
    static_count = abs(math.prod(sizes))
    if -1 not in sizes:
        return tuple(sizes) if static_count == element_count else None
    if sizes.count(-1) > 1 or not static_count or not element_count or element_count % static_count:
        return None
    return tuple(element_count // static_count if size == -1 else size for size in sizes)


def reshape_table(tensor: Tensor, table: Array) -> Array:
    """The table's values in row-major order, in the input's shape. Unchanged if its rows do not fit that shape."""
    if tensor.shape is None or matches_shape(table.shape, tensor.shape):
        return table
    shape = infer_shape(tensor, table.size) or table.shape
    if table.ndim < 2 or 1 in table.shape:
        return table.reshape(shape)
    # A transposed table, an extra column or a decimal comma can give a matching element count by accident.
    row_length, block_sizes = table.shape[1], [math.prod(shape[axis:]) for axis in range(len(shape))]
    is_aligned = all(size % row_length == 0 or row_length % size == 0 for size in block_sizes)
    is_static = shape == tensor.shape
    return table.reshape(shape) if row_length in block_sizes or (is_static and is_aligned) else table


def _decode_raw_input(path: Path, tensor: Tensor, options: InputOptions, notes: list[str]) -> Array:
    try:
        x = decode_raw(path, tensor)
    except RefkernError as error:
        try:
            content = read_arrays(path)  # A TensorProto has no fixed suffix.
        except RefkernError:
            raise error from None
        return np.asarray(next(iter(content.values())) if isinstance(content, dict) else content)
    notes.append(f"Input '{tensor.name}' was read from a raw buffer, as little-endian {x.dtype}{list(x.shape)}.")
    return x


def _decode_audio(path: Path, tensor: Tensor, options: InputOptions, notes: list[str]) -> Array:
    """Samples from -1 to 1, or 16-bit PCM for a plain int16 input. Nothing is resampled."""
    import soundfile

    is_pcm = tensor.dtype == np.int16 and not tensor.quantization
    header = soundfile.info(path)
    limits.require_size((header.frames, header.channels))
    frames, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    sizes = [size if isinstance(size, int) else -1 for size in tensor.shape or (-1,)]
    is_static = max(sizes) > max(header.channels, 2)
    time_axis = sizes.index(max(sizes)) if is_static or -1 not in sizes else len(sizes) - 1 - sizes[::-1].index(-1)
    channel_axes = [axis for axis, size in enumerate(sizes) if axis != time_axis and size > 1]
    if len(channel_axes) > 1 or any(sizes[axis] != header.channels for axis in channel_axes):
        raise RefkernError(
            f"{path} is audio with {header.channels} channel(s), but input '{tensor.name}' is {tensor}, which is no "
            "such waveform. Compute the model's features, and save them as a .npy."
        )
    limits.require_size(sizes)
    changes = [f"{sample_rate:,} Hz, not resampled"]
    if not channel_axes and header.channels > 1:
        frames = frames.mean(axis=1, keepdims=True)
        changes.append("mixed to mono")
    if (length := sizes[time_axis]) not in (-1, len(frames)):
        changes.append(f"{'truncated' if len(frames) > length else 'zero-padded'} to {length:,} samples")
        frames = np.pad(frames[:length], [(0, max(length - len(frames), 0)), (0, 0)])
    notes.append(f"Input '{tensor.name}' was decoded from audio: {', '.join(changes)}.")
    shape = [len(frames) if axis == time_axis else max(size, 1) for axis, size in enumerate(sizes)]
    x = (frames.T if channel_axes and channel_axes[0] < time_axis else frames).reshape(shape)
    return np.rint(x * 32768).clip(-32768, 32767).astype(np.int16) if is_pcm else x


_DECODERS: dict[str, Callable[[Path, Tensor, InputOptions, list[str]], Array]] = {
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".bmp", ".webp"], decode_image),
    **dict.fromkeys([".bin", ".raw"], _decode_raw_input),
    ".wav": _decode_audio,
}
