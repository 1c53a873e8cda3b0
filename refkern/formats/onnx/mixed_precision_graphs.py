"""Build a mixed-precision graph from a float32 one, with QDQ pairs or with casts to float16."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from refkern.execution.mixed_precision import Rounding, RoundingPoint, saturate_to_float16
from refkern.formats.onnx.metadata import get_model_metadata
from refkern.ir.graph import Graph, ModelFile, Node, Tensor
from refkern.ir.traversal import sort_topologically
from refkern_kernels._arrays import Array

_DTYPE_ATTRIBUTES = {"Cast": "to"} | dict.fromkeys(["EyeLike", "RandomNormal", "RandomNormalLike"], "dtype")
_MIN_OPSETS = {"int16": 21, "uint16": 21, "int4": 21, "uint4": 21}  # Earlier opsets have them in com.microsoft.


class _GraphEditor:
    """Collects the nodes of a graph that has the inputs and outputs of `source`."""

    def __init__(self, source: Graph) -> None:
        self.source, self.tensors = source, dict(source.tensors)
        self.nodes: list[Node] = []
        self.opset = max((node.version for node in source.nodes if not node.domain), default=0)
        self._names = {name for graph in source.walk() for name in (*graph.tensors, *graph.producers)}
        self._names |= {node.name for node in source.nodes}

    def create_name(self, base: str, suffix: str) -> str:
        name = base + suffix
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def add_constant(self, base: str, suffix: str, data: Array) -> str:
        name = self.create_name(base, suffix)
        self.tensors[name] = Tensor(name, data.dtype, data.shape, data=data)
        return name

    def add_node(self, op: str, inputs: Sequence[str], output: str, domain: str = "", **attributes: Any) -> str:
        name = self.create_name(output, f"_{op}")
        self.nodes.append(Node(-1, op, name, tuple(inputs), (output,), attributes, 1 if domain else self.opset, domain))
        return output

    def build(self, removed_inputs: Sequence[str] = ()) -> Graph:
        inputs = tuple(name for name in self.source.inputs if name not in removed_inputs)
        return replace(self.source, nodes=self.nodes, tensors=self.tensors, inputs=inputs)


def build_model_file(source: ModelFile, graph: Graph) -> ModelFile:
    """A file for `graph`, which may use a domain that `source` does not import."""
    metadata = get_model_metadata(source)
    opsets = {node.domain: node.version for node in graph.nodes} | metadata.opsets
    return replace(source, metadata=replace(metadata, opsets=opsets))


def build_qdq_graph(source: Graph, roundings: Mapping[str, Rounding], constants: Mapping[str, Array]) -> Graph:
    editor = _GraphEditor(source)

    def add_pair(name: str, unrounded: str, rounded: str) -> str:
        dtype, quantization = roundings[name].dtype, roundings[name].quantization
        assert quantization
        shape = quantization.scale.shape if quantization.block_size else (-1,) * (quantization.scale.size > 1)
        zero_point = np.broadcast_to(quantization.zero_point, quantization.scale.shape)
        parameters = [
            editor.add_constant(name, "_scale", quantization.scale.astype(np.float32).reshape(shape)),
            editor.add_constant(name, "_zero_point", zero_point.astype(dtype).reshape(shape)),
        ]
        attributes: dict[str, Any] = {"axis": quantization.axis} if shape else {}
        attributes |= {"block_size": quantization.block_size} if quantization.block_size else {}
        domain = "com.microsoft" if editor.opset < _MIN_OPSETS.get(dtype.name, 13 if shape else 10) else ""
        if name in constants:
            quantized = editor.add_constant(name, "_quantized", constants[name])
        else:
            quantized = editor.create_name(name, "_quantized")
            editor.add_node("QuantizeLinear", [unrounded, *parameters], quantized, domain, **attributes)
        return editor.add_node("DequantizeLinear", [quantized, *parameters], rounded, domain, **attributes)

    for name in constants:
        del editor.tensors[name]
        add_pair(name, name, name)
    renamed = {
        name: add_pair(name, name, editor.create_name(name, "_dequantized"))
        for name in source.inputs
        if name in roundings and name not in constants
    }
    for node in sort_topologically(source):
        outputs = tuple(editor.create_name(name, "_float") if name in roundings else name for name in node.outputs)
        editor.nodes.append(replace(node, inputs=tuple(renamed.get(x, x) for x in node.inputs), outputs=outputs))
        for name, unrounded in zip(node.outputs, outputs):
            if name in roundings:
                add_pair(name, unrounded, name)
    return editor.build(list(constants))


def build_float16_graph(source: Graph, tensors: Mapping[str, Tensor], points: Sequence[RoundingPoint]) -> Graph:
    """A tensor keeps its name in float32, so inputs, outputs and the free tensors of subgraphs are unchanged."""
    editor, producers = _GraphEditor(source), source.producers
    operands = {(point.consumer, point.tensor) for point in points if point.consumer}
    results = {point.tensor for point in points if not point.consumer}
    float16_names: dict[str, str] = {}
    float32_names = {
        *source.outputs,
        *(name for node in source.nodes for name in node.inputs if (node, name) not in operands),
        *(name for node in source.nodes for name in node.implicit_inputs),
    }

    def get_float16_name(name: str) -> str:
        if name in float16_names:
            return float16_names[name]
        if (data := source.get_tensor(name).data) is not None and name not in producers:
            float16_names[name] = editor.add_constant(name, "_float16", saturate_to_float16(data))
        else:
            float16_name = editor.create_name(name, "_float16")
            float16_names[name] = editor.add_node("Cast", [name], float16_name, to=TensorProto.FLOAT16)
        return float16_names[name]

    for node in sort_topologically(source):
        inputs = tuple(get_float16_name(name) if (node, name) in operands else name for name in node.inputs)
        converted = [name for name in node.outputs if name in results]
        float16_names |= {name: editor.create_name(name, "_float16") for name in converted}
        outputs = tuple(float16_names.get(name, name) for name in node.outputs)
        attributes = _convert_attributes(node) if converted else node.attributes
        editor.nodes.append(replace(node, inputs=inputs, outputs=outputs, attributes=attributes))
        if converted and "value" in attributes and "value" not in node.attributes:
            editor.nodes[-1].metadata = None  # It records the type of the attribute that was replaced.
        for name in converted:
            if name in float32_names:
                editor.add_node("Cast", [float16_names[name]], name, to=TensorProto.FLOAT)
    return editor.build([name for name in source.inputs if name in float16_names and tensors[name].data is not None])


def _convert_attributes(node: Node) -> dict[str, Any]:
    """The attributes that make the node's result float16."""
    if node.op in _DTYPE_ATTRIBUTES:
        return node.attributes | {_DTYPE_ATTRIBUTES[node.op]: TensorProto.FLOAT16}
    if node.op in ("Constant", "ConstantOfShape"):
        return {"value": saturate_to_float16(np.asarray(next(iter(node.attributes.values()), [0]), np.float32))}
    return node.attributes
