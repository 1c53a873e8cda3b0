"""Convert one array to the shape and dtype that an input declares, or say exactly why that is impossible."""

from typing import Any

import numpy as np

from refkern.errors import RefkernError
from refkern.inputs.decoding import EncodedFile, reshape_table
from refkern.inputs.generation import encode_strings
from refkern.inputs.options import InputOptions
from refkern.io.text_arrays import TableArray
from refkern.ir.graph import Shape, Tensor, Value, matches_shape
from refkern_kernels._arrays import Array, get_integer_range, is_float
from refkern_kernels.quantization import quantize
from refkern_kernels.rounding import round_half_away


def convert_input(tensor: Tensor, value: Any, options: InputOptions, notes: list[str]) -> Value:
    """`value` as the input `tensor` expects it. Each conversion appends a note."""
    if tensor.container and (value is None or isinstance(value, list | dict)):
        return value
    if isinstance(value, EncodedFile):
        value = value.decode(tensor, options, notes)
    elif isinstance(value, TableArray):
        value = reshape_table(tensor, value)
    x = _convert_to_array(tensor, value)
    if x.dtype == object and (others := [item for item in x.flat if not isinstance(item, str | bytes)]):
        raise RefkernError(f"Input '{tensor.name}' holds a {type(others[0]).__name__} object, expected {tensor}.")
    if tensor.shape is not None and x.shape != tensor.shape:
        x = _convert_shape(tensor, tensor.shape, x, notes)
    if not x.dtype.isnative:
        notes.append(f"Input '{tensor.name}' was stored big-endian and was converted.")
        x = x.astype(x.dtype.newbyteorder("="))
    if x.flags.fnc:
        notes.append(f"Input '{tensor.name}' was stored in Fortran order and was converted.")
        x = x.copy()
    if x.dtype.kind in "OSUT" and tensor.dtype == object:
        return encode_strings(tensor, x)
    if tensor.dtype is not None and x.dtype != tensor.dtype:
        with np.errstate(all="ignore"):
            x = _convert_dtype(tensor, tensor.dtype, x, notes)
    return x


def _convert_to_array(tensor: Tensor, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:  # A ragged list, or a framework's tensor on a device.
        raise RefkernError(
            f"Input '{tensor.name}' is a {type(value).__name__} that does not convert to a rectangular array, "
            f"expected {tensor}. Give a NumPy array."
        ) from error


def _convert_shape(tensor: Tensor, declared: Shape, x: Array, notes: list[str]) -> Array:
    if matches_shape(x.shape, declared):
        return x
    if matches_shape((1, *x.shape), declared):
        notes.append(f"Input '{tensor.name}' had no batch axis; one of size 1 was added.")
        return x[None]
    if x.size == 1 and not declared:
        return x.reshape(())
    hint = _suggest_transpose(x.shape, declared)
    raise RefkernError(f"Input '{tensor.name}' has shape {list(x.shape)}, but the model expects {tensor}.{hint}")


def _suggest_transpose(shape: tuple[int, ...], declared: Shape) -> str:
    is_batched = len(shape) == len(declared)
    shape = shape if is_batched else (1, *shape)
    if (rank := len(shape)) > 2:
        to_last, to_first = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))
        for axes, actual, expected in (to_last, "NCHW", "NHWC"), (to_first, "NHWC", "NCHW"):
            if matches_shape(tuple(shape[axis] for axis in axes), declared):
                expression = f"x{'' if is_batched else '[None]'}.transpose{axes}"
                return f" That looks like {actual} where the model expects {expected}: save {expression}."
    return ""


def _convert_dtype(tensor: Tensor, dtype: np.dtype, x: Array, notes: list[str]) -> Array:
    label = f"Input '{tensor.name}'"
    if x.dtype.kind == "V" and x.dtype.name.startswith("void") and x.itemsize == dtype.itemsize and not x.dtype.names:
        return x.view(dtype)  # How .npy stores bfloat16 and the other types that NumPy lacks.
    is_numeric = x.dtype.kind not in "OSUTMm" and not issubclass(x.dtype.type, np.void)
    if dtype.kind == "O" or not is_numeric or (x.dtype.kind == "c" and dtype.kind != "c"):
        raise RefkernError(f"{label} holds {x.dtype}, but the model expects {tensor}.")
    if tensor.quantization and is_float(x.dtype) and not _is_already_quantized(tensor, dtype, x):
        return _quantize_input(tensor, dtype, x, notes)
    cast = x.astype(dtype)
    if not (is_float(x.dtype) and is_float(dtype)) and dtype.kind != "c" and not _is_lossless(cast, x):
        accepted = "dequantized values as floats, or its quantized values" if tensor.quantization else "values"
        raise RefkernError(
            f"{label} holds {x.dtype} from {x.min()} to {x.max()}, and casting to {dtype} would change values. "
            f"Give the model's {accepted} as {dtype}."
        )
    note = f"{label} was cast from {x.dtype} to {dtype}."
    if is_float(dtype) and (overflow_count := np.count_nonzero(np.isinf(cast) & np.isfinite(x))):
        note += f" {overflow_count:,} of its {x.size:,} values are too large for that and became infinite."
    notes.append(note)
    return cast


def _is_lossless(cast: Array, x: Array) -> bool:
    """Casting back would hide a wraparound, and float64 a change in an integer past 2^53, so both must agree."""
    return np.array_equal(cast.astype(float), x) and np.array_equal(cast.astype(x.dtype), x)


def _get_representable_range(tensor: Tensor, dtype: np.dtype) -> tuple[float, float, float]:
    """The minimum and maximum dequantized value, and the scale."""
    assert tensor.quantization
    scale, zero_point = float(tensor.quantization.scale.max()), int(tensor.quantization.zero_point.max())
    low, high = get_integer_range(dtype)
    return scale * (low - zero_point), scale * (high - zero_point), scale


def _is_already_quantized(tensor: Tensor, dtype: np.dtype, x: Array) -> bool:
    """Floats that all fit `dtype` exactly, and exceed the representable range by far, are quantized values."""
    low, high, _ = _get_representable_range(tensor, dtype)
    margin = (high - low) / 2
    return np.array_equal(x.astype(dtype), x) and bool(((x < low - margin) | (x > high + margin)).any())


def _quantize_input(tensor: Tensor, dtype: np.dtype, x: Array, notes: list[str]) -> Array:
    assert tensor.quantization
    if np.isnan(x).any():
        raise RefkernError(f"Input '{tensor.name}' holds NaN, which a quantized input cannot represent.")
    low, high, scale = _get_representable_range(tensor, dtype)
    note = f"Input '{tensor.name}' was quantized to {dtype}, which covers {low:.4g} to {high:.4g} at scale {scale:.4g}."
    if clipped_count := np.count_nonzero((x < low - scale) | (x > high + scale)):
        note += f" {clipped_count:,} of its {x.size:,} values lie outside that and were clipped."
    notes.append(note)
    x = x.astype(np.float32).clip(low - scale, high + scale)
    return quantize(x, *tensor.quantization.broadcast_parameters(x.shape), dtype=dtype, to_whole=round_half_away)
