"""Convert between a tensor's QuantizationParameters record and a `Quantization`."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from refkern import limits
from refkern.errors import UnsupportedError
from refkern.formats.tflite.buffers import get_array_dtype
from refkern.formats.tflite.flatbuffer import Record, get_integers
from refkern.formats.tflite.metadata import StoredQuantization, get_tensor_metadata, update_tensor_metadata
from refkern.ir.graph import Tensor
from refkern.ir.quantization import Quantization
from refkern_kernels._arrays import Array

_BLOCKWISE, _MULTI_AXIS = 2, 3


def read_quantization(record: Record, tensor: Tensor, tensors: Sequence[Tensor]) -> None:
    """Set `tensor.quantization`, or the metadata's `unsupported_feature` if the form is not implemented."""
    fields = ("scales", "zero_points") if record.get("details_type") in (_BLOCKWISE, _MULTI_AXIS) else ()
    parameters = {name: tensors[index] for name in fields if (index := record["details"].get(name, 0)) >= 0}
    stored = StoredQuantization(record, parameters)
    update_tensor_metadata(tensor, stored_quantization=stored)
    if tensor.dtype is not None and tensor.dtype.kind in "iuV":
        try:
            tensor.quantization = stored.parsed = (_parse_blockwise if fields else _parse_affine)(stored, tensor)
        except NotImplementedError as error:
            update_tensor_metadata(tensor, unsupported_feature=str(error))


def _parse_affine(stored: StoredQuantization, tensor: Tensor) -> Quantization | None:
    record = stored.record
    shape, axis = tensor.stored_shape or (), record.get("quantized_dimension", 0)
    if record.get("details_type"):
        raise NotImplementedError("custom quantization")
    scale = record.get("scale", ())
    # Old converters gave plain int32 tensors a scale of zero.
    if not len(scale) or (np.dtype(tensor.dtype).itemsize >= 4 and not scale.any()):
        return None
    if not 0 <= axis < max(len(shape), 1):
        if len(shape) > 1 and len(scale) > 1:
            raise NotImplementedError(f"scales along axis {axis} of {len(shape)}")
        # Old converters also gave a bias the axis of its weights.
        tensor.invalid_quantization_axis = axis
        axis = 0
    zero_point = record.get("zero_point", ())
    return Quantization(scale.copy(), np.array(zero_point if len(zero_point) else [0], np.int64), axis)


def _parse_blockwise(stored: StoredQuantization, tensor: Tensor) -> Quantization:
    """Scales and zero points are tensors of their own. Without `block_shape`, blocks lie along the last axis."""
    record, parameters, shape = stored.record["details"], stored.parameter_tensors, tensor.stored_shape or ()
    scale = parameters["scales"].data if "scales" in parameters else None
    zero_point = parameters["zero_points"].data if "zero_points" in parameters else np.zeros((1,) * len(shape))
    if scale is None or zero_point is None:
        raise NotImplementedError("scales or zero points that are not constant")
    scale, is_fractional = scale.astype(np.float32), (zero_point % 1).any()
    zero_point = zero_point.astype(np.float32 if is_fractional else np.int64)
    if block_shape := get_integers(record, "block_shape"):
        return _parse_block_grid(scale, zero_point, block_shape, shape)
    if zero_point.size not in (1, scale.size) or is_fractional:
        raise NotImplementedError("zero points that are not one integer per scale")
    block_size, axes = record.get("block_size", 0), get_integers(record, "quantized_dimensions")
    if len(axes) == 1 and not block_size and shape[axes[0] : axes[0] + 1] == (scale.size,):
        return Quantization(scale.ravel(), zero_point.ravel(), axes[0])
    if axes:
        raise NotImplementedError(f"MultiAxisQuantization along the axes {list(axes)}")
    if block_size < 1 or not shape or scale.size != math.prod(shape[:-1]) * -(-shape[-1] // block_size):
        raise NotImplementedError(f"{scale.size} scales for blocks of {block_size} in shape {list(shape)}")
    scale = scale.reshape(*shape[:-1], -1)
    zero_point = zero_point.reshape(scale.shape if zero_point.size > 1 else 1)
    return Quantization(scale, zero_point, len(shape) - 1, block_size)


def _parse_block_grid(
    scale: Array, zero_point: Array, block_shape: tuple[int, ...], shape: tuple[int, ...]
) -> Quantization:
    """Along each axis, a parameter has one entry per block or a single entry that is broadcast."""
    if len(block_shape) != len(shape) or min(block_shape) < 1:
        raise NotImplementedError(f"block_shape {list(block_shape)} for shape {list(shape)}")
    grid = [-(-size // block_size) for size, block_size in zip(shape, block_shape)]
    for name, values in ("scales", scale), ("zero points", zero_point):
        if values.ndim != len(grid) or any(size not in (1, count) for size, count in zip(values.shape, grid)):
            raise NotImplementedError(f"{name} of shape {list(values.shape)} for a block grid of {grid}")
    limits.require_size(common_shape := np.broadcast_shapes(scale.shape, zero_point.shape))
    scale, zero_point = (np.broadcast_to(values, common_shape) for values in (scale, zero_point))
    return Quantization(scale, zero_point, len(shape) - 1, block_shape[-1], block_shape)


def write_quantization(tensor: Tensor, add_tensor: Callable[[Tensor], int]) -> Record | None:
    """The record that was read, unless `tensor.quantization` was replaced. `add_tensor` returns a tensor's index."""
    stored = get_tensor_metadata(tensor).stored_quantization
    # LiteRT rejects a whole model for one bias whose quantized_dimension is out of range, so that is repaired.
    if stored is None or stored.parsed is not tensor.quantization or tensor.invalid_quantization_axis is not None:
        if tensor.quantization is None:
            return None
        stored = _build_record(tensor.quantization)
    record = stored.record
    if not record.get("details_type"):
        return record
    if "details" not in record:
        raise UnsupportedError(f"Cannot write tensor '{tensor.name}': unknown quantization {record['details_type']}.")
    indices = {name: add_tensor(parameter) for name, parameter in stored.parameter_tensors.items()}
    return record | {"details": record["details"] | indices}


def _build_record(quantization: Quantization) -> StoredQuantization:
    zero_point = (
        quantization.zero_point
        if quantization.zero_point.size > 1
        else np.broadcast_to(quantization.zero_point.ravel(), quantization.scale.shape)
    )
    if not quantization.block_size:
        return StoredQuantization(
            {"scale": quantization.scale, "zero_point": zero_point, "quantized_dimension": quantization.axis}, {}
        )
    # LiteRT's `block_size` kernels read only float16 scales.
    scale_type = (
        "float32"
        if quantization.block_shape and (quantization.scale.astype(np.float16) != quantization.scale).any()
        else "float16"
    )
    parameters = {
        "scales": Tensor("", get_array_dtype(scale_type), data=quantization.scale, shape=quantization.scale.shape)
    }
    if zero_point.any():
        dtype = get_array_dtype("float32" if zero_point.dtype.kind == "f" else "int32")
        parameters["zero_points"] = Tensor("", dtype, data=zero_point, shape=zero_point.shape)
    blocks = (
        {"block_shape": quantization.block_shape}
        if quantization.block_shape
        else {"block_size": quantization.block_size}
    )
    return StoredQuantization({"details_type": _BLOCKWISE, "details": {"zero_points": -1, **blocks}}, parameters)
