"""Ops that are defined by a graph: model-local functions, and the standard's rarely used function ops.

Either stays one node. Its error bound comes from running the body on `Bounded` arrays.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from refkern.execution.context import Precision
from refkern.execution.format import Format
from refkern.execution.interpreter import run_graph
from refkern.execution.op_context import OpContext
from refkern.execution.registry import Adapter
from refkern.formats.onnx.metadata import get_node_metadata
from refkern.formats.onnx.reader import BODY, read_function
from refkern.formats.onnx.schemas import find_schema
from refkern.formats.onnx.tensors import get_dtype
from refkern.formats.onnx.writer import build_node_proto
from refkern.ir.graph import Graph, Node, Value, is_float_array
from refkern.ir.traits import OpCategory, OpKind
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded, is_inexact, slack

Values = tuple[Value, ...]


@dataclass(frozen=True)
class FormatWithFunctions(Format):
    arithmetic: Arithmetic | None = None  # If set, every op propagates an error bound from its inputs to its outputs.

    def get_adapter(self, node: Node, graph: Graph) -> Adapter:
        if BODY in node.attributes:
            kind = self._get_function_kind(node.attributes[BODY])
            adapter = Adapter(node.op, _call_function, kind, domain=node.domain)
        else:
            adapter = super().get_adapter(node, graph)
        if self.arithmetic is None or adapter.kind == "control":
            return adapter
        return replace(adapter, function=functools.partial(_propagate_bound, adapter, self.arithmetic))

    def describe_unknown_op(self, node: Node) -> str:
        if node.domain == "com.microsoft.nchwc":
            return "its layout depends on the CPU that optimized the file; save the model with ORT_ENABLE_EXTENDED"
        hint = "" if node.domain else "; if the standard lacks it, the converter left it unconverted"
        return super().describe_unknown_op(node) + hint

    def _get_function_kind(self, body: Graph) -> OpKind:
        """ "control", which has no error bound, if the body is random, quantizes, or has a loop to be counted."""
        adapters = (a for graph in body.walk() for node in graph.nodes for a in self.registry.find_candidates(node))
        return "control" if any(a.kind in ("random", "quantized") or a.op == "Loop" for a in adapters) else "native"


def _call_function(op: OpContext, *operands: Value, **attributes: Any) -> Values:
    """A model-local function, defined by a graph of other ops."""
    body = attributes[BODY]
    if op.adapter.kind == "control":
        return tuple(op.call_subgraph(body, _pad_arguments(body, operands)))
    results = _run_body(op, body, operands, op.context.precision)
    if _find_arithmetic(operands) is None:  # The body determines the output dtypes, which may differ from the inputs'.
        op.outputs[: len(results)] = [
            replace(t, dtype=y.dtype) if is_float_array(y) else t for t, y in zip(op.outputs, results)
        ]
    return results


def run_schema_function(op: OpContext, operands: Sequence[Array | None]) -> Values:
    """Run a standard op as the function body of its schema, in float64."""
    bodies: dict[Any, Graph] = op.memoize("bodies", dict)
    key = tuple(None if x is None else (x.dtype, x.shape) for x in operands)
    if key not in bodies:
        bodies[key] = _read_function_body(op.node, operands)
    return _run_body(op, bodies[key], operands, "float64")


def _read_function_body(node: Node, operands: Sequence[Array | None]) -> Graph:
    schema, proto = find_schema(node.op, node.version, node.domain), build_node_proto(node)
    assert schema
    versions = schema.all_function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in versions if v <= node.version), default=min(versions))
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        content = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:  # The body depends on the node and on its operands' types.
        types = [_build_type_proto(x).SerializeToString() for x in operands]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        content = build(version, proto.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(content)
    if not function.node:
        raise ValueError("the standard does not define it for these inputs and attributes")
    defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
    opsets = {"": get_node_metadata(node).standard_opset, node.domain: version}
    body = read_function(function, defaults | {a.name: a for a in proto.attribute}, opsets)
    return replace(
        body, outputs=tuple(name if requested else "" for name, requested in zip(body.outputs, node.outputs))
    )


def _build_type_proto(x: Array | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    # Every body accepts float32, and running it in float64 widens whatever it casts to that.
    dtype = np.dtype(np.float32) if x.dtype == np.float64 else x.dtype
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), x.shape)


def _pad_arguments(body: Graph, operands: Sequence[Value]) -> list[Value]:
    if len(operands) > len(body.inputs):
        raise ValueError(f"its function expects at most {len(body.inputs)} inputs, got {len(operands)}")
    return [*operands, *[None] * (len(body.inputs) - len(operands))]


def _find_arithmetic(operands: Sequence[Value | Bounded]) -> Arithmetic | None:
    return next((x.arithmetic for x in operands if isinstance(x, Bounded)), None)


def _run_body(op: OpContext, body: Graph, operands: Sequence[Value], precision: Precision) -> Values:
    format = op.context.format
    plans = op.context.plans if precision == op.context.precision else op.memoize("body_plans", dict)
    if arithmetic := _find_arithmetic(operands):
        assert isinstance(format, FormatWithFunctions)
        format, plans, precision = replace(format, arithmetic=_find_lowest_precision(body, arithmetic)), {}, "float64"
    context = replace(op.context, format=format, plans=plans, precision=precision)
    values = run_graph(body, dict(zip(body.inputs, _pad_arguments(body, operands))), context)
    return tuple(values[name] for name in body.outputs)


def _find_lowest_precision(body: Graph, arithmetic: Arithmetic) -> Arithmetic:
    """A body that casts to a narrower float gets that float's rounding error throughout."""
    casts = (node.attributes["to"] for graph in body.walk() for node in graph.nodes if node.op == "Cast")
    cast_arithmetics = (
        Arithmetic.of(dtype, arithmetic.allowances) for dtype in map(get_dtype, casts) if is_float(dtype)
    )
    return max([arithmetic, *cast_arithmetics], key=lambda candidate: candidate.unit)


def _propagate_bound(
    adapter: Adapter, arithmetic: Arithmetic, op: OpContext, /, *operands: Value, **attributes: Any
) -> Any:
    if adapter.kind != "exact":
        bounded = (Bounded(x, 0.0, arithmetic) if is_float_array(x) else x for x in operands)
        return adapter(op, *bounded, **attributes)

    def run_on_endpoints(sign: int) -> Any:
        return adapter(op, *_map_tensors(functools.partial(_get_interval_endpoint, sign), operands), **attributes)

    def attach_bound(y: Value, low: Array, high: Array) -> Value | Bounded:
        if not is_float_array(y) or not y.shape == low.shape == high.shape:
            return y
        bounded: Any = Bounded(y, np.fmax(np.fmax(np.abs(low - y), np.abs(high - y)), 0), arithmetic)
        return slack(bounded, lambda: bounded) if adapter.category is OpCategory.CAST else bounded

    # An op that only moves or selects values does the same to both endpoints of their intervals.
    return _map_tensors(attach_bound, run_on_endpoints(0), run_on_endpoints(-1), run_on_endpoints(1))


def _get_interval_endpoint(sign: int, x: Value | Bounded) -> Value:
    if not isinstance(x, Bounded):
        return x
    return np.asarray(x.value + sign * x.error) if sign and is_inexact(x) else x.value


def _map_tensors(function: Callable[..., Value | Bounded], *values: Any) -> Any:
    """Apply a function to the tensors in tuples and sequences of the same structure."""
    if isinstance(values[0], list | tuple):
        return type(values[0])(_map_tensors(function, *items) for items in zip(*values))
    return function(*(np.asarray(x) if isinstance(x, np.generic) else x for x in values))
