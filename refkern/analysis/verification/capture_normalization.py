"""Undo what capturing does to a tensor: dumping or flattening it, adding axes of size 1, or changing its dtype."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.capture_files import Dump
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.inputs.decoding import EncodedFile, decode_raw
from refkern.ir.graph import Graph, Tensor, Value
from refkern.ir.traversal import find_ancestors
from refkern_kernels._arrays import Array, is_float


def normalize_declared(graph: Graph, name: str, value: Dump | np.generic | float) -> Dump:
    """Give `value` the dtype and shape that the model declares for the tensor `name`."""
    if isinstance(value, EncodedFile):
        return _decode_declared(graph.get_tensor(name), value)
    if isinstance(value, np.generic | int | float):  # LiteRT returns a tensor of rank 0 as a scalar.
        value = np.asarray(value)
    if not isinstance(value, np.ndarray):
        return value
    dtype, x = graph.get_tensor(name).dtype, value.astype(value.dtype.newbyteorder("="), copy=False)
    # Where the model declares no dtype, float64 that holds only float32 values was float32.
    if dtype is None and x.dtype == np.float64 and np.array_equal(x.astype(np.float32), x, equal_nan=True):
        dtype = np.dtype(np.float32)
    return _normalize_array(name, x, dtype, _get_static_shape(graph, name))


def normalize_undeclared(
    policy: TolerancePolicy, graph: Graph, feed: Mapping[str, Value], dumps: Mapping[str, Dump]
) -> dict[str, Value]:
    """Where the model declares no dtype or shape for a captured tensor, use those that its op computes."""
    raw_paths = {name: dump.path for name, dump in dumps.items() if isinstance(dump, EncodedFile)}
    captured = {name: dump for name, dump in dumps.items() if not isinstance(dump, EncodedFile)}
    undeclared = {
        name for name in dumps if graph.get_tensor(name).dtype is None or _get_static_shape(graph, name) is None
    }
    undeclared.update(raw_paths)
    context = policy.create_context()
    values = {"": None, **graph.constants, **feed, **captured}
    producers = {node for node in graph.nodes if undeclared.intersection(node.outputs)}
    dependencies = (name for node in producers for name in node.dependencies)
    needed = {*producers, *find_ancestors(graph, dependencies, stop_at=dumps)}
    for node in (node for node in graph.nodes if node in needed):
        results: list[Value] = []
        if all(name in values for name in node.inputs):
            with contextlib.suppress(RefkernError):  # The verifier reports why the op cannot be computed.
                results = NodeExecutor(node, graph, context)([values[name] for name in node.inputs])
        computed = dict(zip(node.outputs, results))
        for name in filter(None, node.outputs):
            y, actual, tensor = computed.get(name), captured.get(name), graph.get_tensor(name)
            if name in raw_paths:
                tensor = replace(tensor, dtype=y.dtype, shape=y.shape) if isinstance(y, np.ndarray) else tensor
                captured[name] = decode_raw(raw_paths[name], tensor)
            elif name in undeclared and isinstance(y, np.ndarray) and isinstance(actual, np.ndarray):
                captured[name] = _normalize_array(name, actual, y.dtype, y.shape)
            if name in captured or name in computed:
                values[name] = captured.get(name, y)
    return captured


def _decode_declared(tensor: Tensor, dump: EncodedFile) -> Dump:
    """A raw buffer's array if the tensor's dtype and shape are static, and otherwise `dump` itself."""
    is_static = tensor.shape is not None and all(isinstance(size, int) for size in tensor.shape)
    return decode_raw(dump.path, tensor) if is_static and tensor.dtype is not None else dump


def _get_static_shape(graph: Graph, name: str) -> tuple[int, ...] | None:
    tensor = graph.get_tensor(name)
    shape = tensor.shape if tensor.stored_shape is None else tensor.stored_shape
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    return sizes if sizes == shape else None


def _normalize_array(name: str, x: Array, dtype: np.dtype | None, shape: tuple[int, ...] | None) -> Array:
    if shape and x.size == np.prod(shape) and (x.ndim < len(shape) or x.shape[-len(shape) :] == shape):
        x = x.reshape(shape)
    if dtype is None or x.dtype == dtype or (x.dtype.kind in "OSU" and dtype.kind in "OSU"):
        return x
    if x.dtype.kind in "OSU" or dtype.kind in "OSU":
        actual, expected = ("strings" if other.kind in "OSU" else other for other in (x.dtype, dtype))
        raise RefkernError(f"The captured '{name}' holds {actual}, expected {expected}.")
    if is_float(dtype) and x.dtype in (np.int8, np.uint8, np.int16):
        raise RefkernError(
            f"The captured '{name}' holds {x.dtype}, expected {dtype}. "
            "Give the model that the tensors were captured from."
        )
    if not is_float(dtype) and dtype.kind != "c" and not np.array_equal(x.astype(dtype), x):
        raise RefkernError(
            f"The captured '{name}' holds {x.dtype} values that are not {dtype}. "
            "Capture the raw tensor, not dequantized."
        )
    return x.astype(dtype)
