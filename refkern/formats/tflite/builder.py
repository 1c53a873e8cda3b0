"""Build a model of one op, for tests, golden vectors and `conform`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refkern.formats.tflite.metadata import NodeMetadata, TensorMetadata, get_tensor_metadata
from refkern.ir.graph import Graph, Node, Tensor
from refkern.ir.quantization import Quantization
from refkern_kernels._arrays import Array
from refkern_kernels.sparse import Layout


def make_quantization(scale: Any, zero_point: Any = 0, axis: int = 0, block_size: int = 0) -> Quantization:
    scales = np.atleast_1d(np.asarray(scale, np.float32))
    return Quantization(scales, np.broadcast_to(zero_point, scales.shape).astype(np.int64), axis, block_size)


def build_block_quantization(scale: Any, zero_point: Any, block_shape: tuple[int, ...]) -> Quantization:
    scale, zero_point = np.asarray(scale, np.float32), np.asarray(zero_point)
    zero_point = np.broadcast_to(zero_point, scale.shape).astype(
        np.float32 if zero_point.dtype.kind == "f" else np.int64
    )
    return Quantization(scale, zero_point, scale.ndim - 1, block_shape[-1], block_shape)


def make_input(values: Array, quantization: Quantization | None = None) -> Tensor:
    """An operand that is an input of the model."""
    return Tensor("", values.dtype, values.shape, quantization, metadata=TensorMetadata(input_values=values))


def get_input_values(tensor: Tensor) -> Array:
    """The values that were passed to `make_input`."""
    if (values := get_tensor_metadata(tensor).input_values) is None:
        raise ValueError("expected a tensor from make_input")
    return values


def make_constant(
    values: Any, quantization: Quantization | None = None, *, packed: str | None = None, sparsity: Layout | None = None
) -> Tensor:
    """An operand that is stored in the model. Plain numbers become int32 or float32.

    `packed` ("int4", "int2" or "uint4") and `sparsity` select how the file stores it.
    """
    array = np.asarray(values)
    if not isinstance(values, np.ndarray | np.generic) and array.dtype.kind in "if":
        array = array.astype(np.int32 if array.dtype.kind == "i" else np.float32)
    return Tensor(
        "",
        array.dtype,
        array.shape,
        quantization,
        array,
        metadata=TensorMetadata(packed_type=packed, sparsity=sparsity),
    )


def make_variable(dtype: DTypeLike, shape: tuple[int, ...], quantization: Quantization | None = None) -> Tensor:
    """An operand that the op updates, and that persists between runs."""
    return Tensor("", np.dtype(dtype), shape, quantization, is_variable=True)


def make_output(
    dtype: DTypeLike, quantization: Quantization | None = None, shape: tuple[int, ...] | None = None
) -> Tensor:
    return Tensor("", np.dtype(dtype), shape, quantization)


def build_op_model(
    op: str,
    operands: Sequence[Tensor | None],
    results: Sequence[Tensor],
    *,
    op_version: int = 1,
    domain: str = "",
    intermediates: Sequence[Tensor] = (),
    **attributes: Any,
) -> tuple[Graph, dict[str, Array]]:
    """The graph, and the values of its inputs."""
    inputs = [tensor and replace(tensor, name=f"x{i}") for i, tensor in enumerate(operands)]
    outputs = {f"y{i}": replace(tensor, name=f"y{i}") for i, tensor in enumerate(results)}
    intermediate_tensors = {f"t{i}": replace(tensor, name=f"t{i}") for i, tensor in enumerate(intermediates)}
    tensors = {tensor.name: tensor for tensor in inputs if tensor} | outputs | intermediate_tensors
    feed = {
        name: values
        for name, tensor in tensors.items()
        if (values := get_tensor_metadata(tensor).input_values) is not None
    }
    names = tuple(tensor.name if tensor else "" for tensor in inputs)
    node = Node(
        0,
        op,
        "y0",
        names,
        tuple(outputs),
        attributes,
        op_version,
        domain,
        metadata=NodeMetadata(tuple(intermediate_tensors)),
    )
    return Graph("main", [node], tensors, tuple(feed), tuple(outputs)), feed
