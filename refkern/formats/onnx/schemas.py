"""Validate a node against its op's schema at the model's opset. No reference implementation is used."""

import functools
import re
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import defs, helper

from refkern.ir.graph import Graph, Node, Value

# The opsets that the adapters were written against. An op that changed later may have other semantics.
OPSETS = {
    "": range(7, 30),
    "ai.onnx.ml": range(1, 6),
    "ai.onnx.preview": range(1, 2),
    "ai.onnx.preview.training": range(1, 2),
}


@functools.cache
def find_schema(op: str, version: int, domain: str) -> defs.OpSchema | None:
    return defs.get_schema(op, version, domain) if defs.has(op, version, domain) else None


def get_unsupported_reason(node: Node, graph: Graph) -> str | None:
    if (supported := OPSETS.get(node.domain)) is None:
        return None
    schema = find_schema(node.op, node.version, node.domain)
    newest = supported[-1] if node.domain else max(supported[-1], defs.onnx_opset_version())
    first = find_schema(node.op, supported[0], node.domain)
    oldest = first.since_version if first else supported[0]  # An op that did not change since then is supported.
    if not oldest <= node.version <= newest or (schema and schema.since_version > supported[-1]):
        return f"opset {node.version} is not implemented, only {supported[0]} to {supported[-1]}"
    if schema is None:
        return None
    if unknown := [name for name in node.attributes if name not in schema.attributes]:
        return f"opset {node.version} defines no attribute '{unknown[0]}'"
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        return f"opset {node.version} does not allow {len(node.inputs)} inputs for it"
    return None


def validate_operands(node: Node, operands: Sequence[Value]) -> None:
    parameters = _get_formal_inputs(node.op, node.version, node.domain)
    bound_types: dict[str, np.dtype] = {}
    for index, x in enumerate(operands if parameters else ()):
        name, type_variable, allowed = parameters[min(index, len(parameters) - 1)]
        if not isinstance(x, np.ndarray):
            continue
        # --precision changes the width of a float operand, so any width passes for float32.
        type_string = _format_type(x.dtype)
        if type_string not in allowed and not (x.dtype in (np.float16, np.float64) and "tensor(float)" in allowed):
            raise NotImplementedError(f"{x.dtype} for input {name} at opset {node.version}")
        if type_variable and x.dtype != np.float64 and bound_types.setdefault(type_variable, x.dtype) != x.dtype:
            raise ValueError(f"it mixes {bound_types[type_variable]} and {x.dtype}, expected inputs of one dtype")


@functools.cache
def _get_formal_inputs(op: str, version: int, domain: str) -> list[tuple[str, str, set[str]]]:
    """Each input's name, the type variable that it shares with others, and its allowed types."""
    schema = find_schema(op, version, domain)
    return [
        (p.name, p.type_str if p.is_homogeneous else "", {re.sub(r"^optional\((.*)\)$", r"\1", t) for t in p.types})
        for p in (schema.inputs if schema else ())
    ]


@functools.cache
def _format_type(dtype: np.dtype) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"
