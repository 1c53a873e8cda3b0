"""Read an .onnx file into graphs. They hold no reference to the protobuf, so its memory is freed."""

import mmap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from refkern import limits
from refkern.errors import RefkernError
from refkern.formats.onnx import wire
from refkern.formats.onnx.metadata import ModelMetadata, NodeMetadata
from refkern.formats.onnx.tensors import read_array, read_sparse, read_value_info
from refkern.io.model_files import ExternalData
from refkern.ir.graph import Graph, ModelFile, Node, Tensor
from refkern.ir.source_location import SourceLocation, read_onnx_source_location
from refkern.ir.traversal import find_free_tensors
from refkern_kernels._arrays import Array

BODY = "function body"  # The attribute in which a call of a model-local function holds the function's graph.
Attributes = Mapping[str, onnx.AttributeProto]


def read(source: Path | bytes) -> ModelFile:
    if isinstance(source, bytes):
        return _read_model(source, source, lambda span: np.frombuffer(source, np.uint8)[span.start : span.end])
    with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        # Weights are read, not mapped: few of them are aligned in the file, and it may be overwritten later.
        return _read_model(
            source, content, lambda span: np.fromfile(source, np.uint8, span.end - span.start, offset=span.start)
        )


def _read_model(source: Path | bytes, content: wire.Buffer, read_span: Callable[[wire.Span], Array]) -> ModelFile:
    header, graphs = wire.split_field(content, [wire.Span(0, len(content))], wire.GRAPH)
    model = onnx.ModelProto.FromString(header)
    if not graphs or not model.opset_import:
        raise RefkernError("The model has no graph or no opset, so it is truncated or not ONNX. Export it again.")
    external = ExternalData(source)
    structure, initializers = wire.split_field(content, graphs, wire.INITIALIZER)
    weights = {}
    for span in initializers:
        tensor_header, raw = wire.split_field(content, [span], wire.RAW_DATA)
        tensor = onnx.TensorProto.FromString(tensor_header)
        weights[tensor.name] = read_array(tensor, external, read_span(raw[-1]) if raw else None)
    functions = {
        (_normalize_domain(function.domain), function.name, function.overload): function for function in model.functions
    }
    reader = _Reader(_read_opsets(model.opset_import), external, functions)
    metadata = ModelMetadata(
        model.ir_version, reader.opsets, [function.SerializeToString() for function in model.functions]
    )
    graph = reader.read_graph(onnx.GraphProto.FromString(structure), weights)
    if functions:
        limits.require_calls(_count_calls(graph, {}))
    return ModelFile(source, {"main": graph}, metadata=metadata, external_files=external.paths)


def _count_calls(graph: Graph, counts: dict[Graph, int]) -> int:
    """The number of subgraph calls in one run. It grows exponentially if each function calls the next twice."""
    if graph not in counts:
        counts[graph] = sum(1 + _count_calls(subgraph, counts) for node in graph.nodes for subgraph in node.subgraphs)
    return counts[graph]


def read_function(function: onnx.FunctionProto, attributes: Attributes, opsets: dict[str, int]) -> Graph:
    """The body of a standard op, with the given attributes filled in."""
    return _Reader(opsets, ExternalData(None), {}).read_body(function, attributes)


def _normalize_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _read_opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_normalize_domain(entry.domain): entry.version for entry in entries}
    if not all(abs(version) < 2**31 for version in opsets.values()):
        raise ValueError(f"its opset versions {opsets} exceed the int32 range")
    return opsets


@dataclass
class _Reader:
    opsets: dict[str, int]
    external: ExternalData
    functions: dict[tuple[str, str, str], onnx.FunctionProto]
    bodies: dict[Any, Graph] = field(default_factory=dict)  # Calls with the same attributes share one.
    arguments: Attributes = field(default_factory=dict)  # The attributes of the call whose body is being read.
    depth: int = 0

    def read_graph(self, proto: onnx.GraphProto, weights: dict[str, Array]) -> Graph:
        # Types and shapes of intermediate tensors are optional hints, and often stale, so they are not read.
        tensors = {value.name: read_value_info(value) for value in (*proto.output, *proto.input)}
        inputs, outputs = (tuple(value.name for value in declarations) for declarations in (proto.input, proto.output))
        sparse = {tensor.values.name: read_sparse(tensor, self.external) for tensor in proto.sparse_initializer}
        for name, data in (weights | sparse).items():
            tensors[name] = Tensor(name, data.dtype, tensors[name].shape if name in tensors else data.shape, data=data)
        _require_text(proto.name, *tensors)
        return Graph(proto.name, self.read_nodes(proto.node), tensors, inputs, outputs)

    def read_subgraph(self, proto: onnx.GraphProto) -> Graph:
        graph = self.read_graph(proto, {tensor.name: read_array(tensor, self.external) for tensor in proto.initializer})
        # Old files list initializers as inputs too, but no caller passes them.
        return replace(graph, inputs=tuple(tensor.name for tensor in graph.required_inputs))

    def read_body(self, function: onnx.FunctionProto, attributes: Attributes) -> Graph:
        key = id(function), *((name, attribute.SerializeToString()) for name, attribute in attributes.items())
        if key not in self.bodies:
            limits.require_depth(self.depth + 1)
            limits.require_calls(len(self.bodies))
            arguments = {default.name: default for default in function.attribute_proto} | dict(attributes)
            opsets = self.opsets | _read_opsets(function.opset_import)
            nodes = replace(self, opsets=opsets, arguments=arguments, depth=self.depth + 1).read_nodes(function.node)
            self.bodies[key] = Graph(function.name, nodes, {}, tuple(function.input), tuple(function.output))
        return self.bodies[key]

    def read_nodes(self, protos: Iterable[onnx.NodeProto]) -> list[Node]:
        return [self.read_node(index, proto) for index, proto in enumerate(protos)]

    def read_node(self, index: int, proto: onnx.NodeProto) -> Node:
        resolved = ((a.name, self.arguments.get(a.ref_attr_name) if a.ref_attr_name else a) for a in proto.attribute)
        attributes = {name: attribute for name, attribute in resolved if attribute is not None}
        node = Node(index, proto.op_type, proto.name, tuple(proto.input), tuple(proto.output))
        _require_text(node.op, node.name, proto.domain, *node.inputs, *node.outputs, *attributes)
        node.domain = _normalize_domain(proto.domain)
        node.version = self.opsets.get(node.domain, 0)
        node.attributes = {name: self.read_attribute(attribute) for name, attribute in attributes.items()}
        node.location = _read_location(proto)
        overload = ""
        if function := self.functions.get((node.domain, node.op, proto.overload)):
            node.attributes[BODY], overload = self.read_body(function, attributes), proto.overload
        attribute_types: dict[str, int] = {name: attribute.type for name, attribute in attributes.items()}
        node.metadata = NodeMetadata(attribute_types, self.opsets.get("", 0), overload)
        if attributes:
            node.implicit_inputs = tuple(
                dict.fromkeys(name for graph in node.subgraphs for name in find_free_tensors(graph))
            )
        return node

    def read_attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type in (attribute.INT, attribute.INTS, attribute.FLOAT, attribute.FLOATS):
            return value
        return (
            [self.read_attribute_item(item) for item in value]
            if isinstance(value, list)
            else self.read_attribute_item(value)
        )

    def read_attribute_item(self, value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        if isinstance(value, onnx.GraphProto):
            return self.read_subgraph(value)
        if isinstance(value, onnx.TensorProto):
            return read_array(value, self.external)
        if isinstance(value, onnx.SparseTensorProto):
            return read_sparse(value, self.external)
        if isinstance(value, onnx.TypeProto):
            return onnx.TypeProto.FromString(value.SerializeToString())
        raise ValueError("an attribute has no type")


def _read_location(proto: onnx.NodeProto) -> SourceLocation | None:
    properties = {entry.key: entry.value for entry in proto.metadata_props if isinstance(entry.value, str)}
    return read_onnx_source_location(properties) if properties else None


def _require_text(*names: str | bytes) -> None:
    if bytes in map(type, names):  # Protobuf returns a string that is not valid UTF-8 as bytes.
        raise ValueError("a name is not valid UTF-8")
