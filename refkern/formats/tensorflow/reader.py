"""Read a GraphDef into graphs. Constants and placeholders become tensors, and functions become subgraphs."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from refkern import limits
from refkern.errors import RefkernError
from refkern.formats.detection import is_keras_file, is_saved_model
from refkern.formats.tensorflow.messages import GraphDef, Message, NodeDef
from refkern.formats.tensorflow.metadata import NodeMetadata, TensorMetadata, get_node_metadata, get_tensor_metadata
from refkern.formats.tensorflow.outputs import infer_outputs
from refkern.formats.tensorflow.references import count_outputs, get_node_name, get_tensor_name
from refkern.formats.tensorflow.tensors import VARIANT, decode_dtype, read_array, read_shape
from refkern.formats.tensorflow.updates import UNSUPPORTED_ATTRIBUTE
from refkern.io.model_files import find_graph_file
from refkern.ir.graph import Graph, ModelFile, Node, Tensor
from refkern.ir.traversal import find_consumers, sort_topologically
from refkern_kernels._arrays import Array

# Attributes that the writer adds: a tensor name that is no valid node name, such as "split:1", and the graph outputs.
TENSOR_NAME_ATTRIBUTE, OUTPUTS_ATTRIBUTE = "_refkern_tensor", "_refkern_outputs"
# Attributes that repeat the operands' types and counts, or that only tune a runtime's execution.
_IGNORED_ATTRIBUTES = re.compile(
    r"_.*|T(?!runcate).*|[NSU]|SrcT|Index|index_type|shape_type|shape_dtype|use_cudnn_on_gpu|grad_[abxy]"
    r"|output_shapes|parallel_iterations|config|config_proto|executor_type|validate_indices|summarize"
)
# The attribute that gives the type of a float result, where that is not the type of the first float operand.
_RESULT_TYPES = {"BatchMatMulV3": "Tout", "ComplexAbs": "Tout", "LinSpace": "T"}
_ALWAYS_FLOAT32 = ("ResizeBilinear", "ResizeBicubic", "ScaleAndTranslate", "CropAndResize")
_GENERATED_PLACEHOLDER = re.compile(r"(.*/)?unused_control_flow_input(_\d+)?:0")


def read(source: Path | bytes) -> ModelFile:
    if is_saved_model(source):
        from refkern.formats.tensorflow.saved_model import freeze_saved_model

        frozen = freeze_saved_model(source)
    elif is_keras_file(content := source if isinstance(source, bytes) else find_graph_file(source).read_bytes()):
        from refkern.formats.tensorflow.keras_file import freeze_keras

        frozen = {"main": freeze_keras(content)}
    else:
        proto = GraphDef.FromString(content)
        if not proto.node or not all(node.name and node.op for node in proto.node):
            raise RefkernError("The file is a protobuf, but not a TensorFlow graph. Give a frozen graph or SavedModel.")
        return ModelFile(source, {"main": _Reader(proto).read_main_graph("main")})
    graphs = {}
    for name, signature in frozen.items():
        graph = _Reader(signature.proto, signature.values).read_main_graph(name)
        inputs, outputs = tuple(signature.inputs.values()), tuple(signature.outputs.values())
        inputs += tuple(name for name in graph.inputs if name not in inputs)
        graph.tensors |= {x.name: x for x in _iter_declared_outputs(signature.proto, outputs)}
        _mark_state_tensors(graph, signature.state_inputs, signature.state_outputs)
        graphs[name] = replace(graph, inputs=inputs, outputs=outputs, aliases=signature.outputs | signature.inputs)
    return ModelFile(source, graphs)


def read_node(content: bytes) -> Node:
    """One serialized NodeDef, as TFLite stores a Flex op. The caller gives it its index, inputs and outputs."""
    proto = NodeDef.FromString(content)
    return _Reader(GraphDef()).read_node(0, proto, [get_tensor_name(name, {}) for name in proto.input])


def _mark_state_tensors(graph: Graph, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
    """`inputs` and `outputs` give each variable's tensor at the start and at the end of a run."""
    for variable, name in inputs.items():
        tensor = graph.tensors.setdefault(name, Tensor(name))
        tensor.metadata = replace(get_tensor_metadata(tensor), state_input=variable)
    for variable, name in outputs.items():
        tensor = graph.tensors.setdefault(name, Tensor(name))
        tensor.metadata = replace(get_tensor_metadata(tensor), state_output=variable)


def _iter_declared_outputs(proto: Message, names: Sequence[str]) -> Iterable[Tensor]:
    """A function returns each result through an Identity, which states its type and usually its shape."""
    for node in proto.node:
        if node.op == "Identity" and f"{node.name}:0" in names:
            shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
            yield Tensor(f"{node.name}:0", decode_dtype(node.attr["T"].type), read_shape(shapes[0]) if shapes else None)


def _get_declared_results(node: Node) -> list[Tensor]:
    """The outputs whose float type does not follow from the operands."""
    types = get_node_metadata(node).type_attributes
    if node.op in _ALWAYS_FLOAT32:
        return [Tensor(name, np.dtype(np.float32)) for name in node.outputs]
    if node.op.startswith("FusedBatchNorm") and types.get("U") is not None:
        return [Tensor(name, types["U"]) for name in node.outputs[1:]]
    return [Tensor(name, types.get(_RESULT_TYPES[node.op])) for name in node.outputs if node.op in _RESULT_TYPES]


def _complete_nodes(graph: Graph) -> None:
    """Add what depends on the whole graph: the control dependencies of a node's constants, and its output count."""
    highest = _find_highest_output_indices([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
    for node in graph.nodes:
        operands = (get_tensor_metadata(graph.get_tensor(name)) for name in node.inputs)
        inherited = (name for operand in operands for name in operand.control_dependencies)
        node.implicit_inputs = tuple(dict.fromkeys([*node.implicit_inputs, *inherited]))
        if node.op.startswith("FusedBatchNorm") and "Grad" not in node.op:  # The others are scratch space.
            node.outputs = node.outputs[: 3 if node.attributes.get("is_training", True) else 1]
        if highest.get(node.name, -1) >= len(node.outputs):
            node.outputs = _format_output_names(node.name, highest[node.name] + 1)
        graph.tensors |= {tensor.name: tensor for tensor in _get_declared_results(node)}


def _remove_unused_placeholders(graph: Graph) -> None:
    """An unread placeholder is no input if it holds a handle or a list, or if TensorFlow's freezing generated it."""
    consumers = find_consumers(graph)
    for name in graph.inputs:
        if name not in consumers and (graph.tensors[name].dtype is None or _GENERATED_PLACEHOLDER.fullmatch(name)):
            del graph.tensors[name]
    graph.inputs = tuple(name for name in graph.inputs if name in graph.tensors)


class _Reader:
    def __init__(self, proto: Message, variables: Mapping[str, Array] | None = None) -> None:
        self.proto, self.producer_version, self.variables = proto, proto.versions.producer, variables or {}
        self.library = {function.signature.name: function for function in proto.library.function}
        self.functions: dict[str, Graph] = {}
        self.serialized_library = proto.library.SerializeToString()

    def read_main_graph(self, name: str) -> Graph:
        graph = Graph(name, [], {}, (), ())
        self.read_nodes(graph, self.proto.node)
        if annotated := [
            node.attr[OUTPUTS_ATTRIBUTE].list.s for node in self.proto.node if OUTPUTS_ATTRIBUTE in node.attr
        ]:
            return replace(graph, outputs=tuple(name.decode() for name in annotated[0]))
        _remove_unused_placeholders(graph)
        control_inputs = {
            name[1:] for node in self.proto.node if node.op != "NoOp" for name in node.input if name[:1] == "^"
        }
        return replace(graph, outputs=infer_outputs(graph, control_inputs))

    def read_function(self, name: str) -> Graph:
        if name not in self.library:
            raise RefkernError(f"The graph calls the function '{name}', but does not contain it. Export it again.")
        if name not in self.functions:
            proto = self.library[name]
            arguments = [
                Tensor(f"{a.name}:0", decode_dtype(a.type), container="sequence" if a.type == VARIANT else "")
                for a in proto.signature.input_arg
            ]
            by_name = {node.name: node for node in proto.node_def}
            outputs = tuple(get_tensor_name(proto.ret[a.name], by_name) for a in proto.signature.output_arg)
            tensors = {tensor.name: tensor for tensor in arguments}
            self.functions[name] = Graph(name, [], tensors, tuple(tensors), outputs)
            self.read_nodes(self.functions[name], proto.node_def)
        return self.functions[name]

    def read_nodes(self, graph: Graph, protos: Sequence[Message]) -> None:
        by_name = {proto.name: proto for proto in protos}
        if len(by_name) < len(protos):
            duplicate = next(proto.name for proto in protos if by_name[proto.name] is not proto)
            raise RefkernError(f"Two nodes are named '{duplicate}', so the graph is ambiguous. Export it again.")
        annotated = {
            f"{p.name}:0": p.attr[TENSOR_NAME_ATTRIBUTE].s.decode() for p in protos if TENSOR_NAME_ATTRIBUTE in p.attr
        }
        # Without Switch, every node runs and has no side effect, so control inputs change no result.
        has_switch = any(proto.op == "Switch" for proto in protos)
        for index, proto in enumerate(protos):
            dependencies = tuple(_find_control_dependencies(proto, by_name)) if has_switch else ()
            name = annotated.get(f"{proto.name}:0", f"{proto.name}:0")
            if tensor := self.read_source_tensor(name, proto, by_name):
                graph.tensors[name] = tensor
                graph.inputs += () if proto.op == "Const" else (name,)
                tensor.metadata = TensorMetadata(control_dependencies=dependencies)
            elif proto.op != "NoOp":
                inputs = (get_tensor_name(name, by_name) for name in proto.input)
                graph.nodes.append(
                    replace(
                        self.read_node(index, proto, [annotated.get(x, x) for x in inputs]),
                        implicit_inputs=dependencies,
                    )
                )
        _complete_nodes(graph)
        with contextlib.suppress(
            RefkernError
        ):  # A GraphDef lists its nodes in any order. With a cycle, that order is kept.
            graph.nodes = sort_topologically(graph)

    def read_source_tensor(self, name: str, proto: Message, by_name: dict[str, Message]) -> Tensor | None:
        """The tensor that a constant or placeholder defines."""
        if proto.op == "Const":
            data = read_array(proto.attr["value"].tensor) if "value" in proto.attr else self.variables[proto.name]
            return Tensor(name, data.dtype, data.shape, data=data)
        if not proto.op.startswith("Placeholder"):
            return None
        dtype = decode_dtype(proto.attr["dtype"].type)
        shape = read_shape(proto.attr["shape"].shape) if "shape" in proto.attr else None
        if shape == () and 0 < self.producer_version <= 21:  # These versions wrote an unknown shape like a scalar's.
            shape = None
        if proto.op != "PlaceholderWithDefault":
            return Tensor(name, dtype, shape)
        default = by_name.get(get_node_name(proto.input[0]))
        if default is None or default.op != "Const":
            return None
        return Tensor(name, dtype, shape, data=read_array(default.attr["value"].tensor))

    def read_node(self, index: int, proto: Message, inputs: Iterable[str]) -> Node:
        # Each node keeps its own bytes for the writer. Keeping the GraphDef would hold the weights a second time.
        metadata = NodeMetadata(
            proto=proto.SerializeToString(),
            library=self.serialized_library,
            producer_version=self.producer_version,
            type_attributes={key: decode_dtype(value.type) for key, value in proto.attr.items() if value.type},
            unsupported_reason=proto.attr[UNSUPPORTED_ATTRIBUTE].s.decode()
            if UNSUPPORTED_ATTRIBUTE in proto.attr
            else None,
        )
        attributes = {
            key: self.read_attribute(proto.attr[key])
            for key in sorted(proto.attr)
            if not _IGNORED_ATTRIBUTES.fullmatch(key)
        }
        operands = tuple(name for name in inputs if name[:1] != "^")
        op, outputs = proto.op, _format_output_names(proto.name, count_outputs(proto))
        if op in self.library:  # A function can be called like an op.
            op, attributes = "PartitionedCall", {"f": self.read_function(op)}
            outputs = _format_output_names(proto.name, len(attributes["f"].outputs))
        return Node(index, op, proto.name, operands, outputs, attributes, metadata=metadata)

    def read_attribute(self, proto: Message) -> Any:
        kind = proto.WhichOneof("value")
        if kind == "list":
            return [
                self.read_attribute_item(field.name, item) for field, items in proto.list.ListFields() for item in items
            ]
        return kind and self.read_attribute_item(kind, getattr(proto, kind))

    def read_attribute_item(self, kind: str, item: Any) -> Any:
        if kind == "func":
            return self.read_function(item.name)
        if kind == "s":
            return item.decode(errors="surrogateescape")
        convert: Any = {"type": decode_dtype, "shape": read_shape, "tensor": read_array}.get(kind)
        return convert(item) if convert else item


def _format_output_names(name: str, count: int) -> tuple[str, ...]:
    limits.require_size([count, 1 << 14])  # A name takes far more memory than an element.
    return tuple(f"{name}:{index}" for index in range(count))


def _find_highest_output_indices(names: Iterable[str]) -> dict[str, int]:
    pairs = (name.rpartition(":")[::2] for name in names)
    return dict(sorted((node, int(index)) for node, index in pairs if index.isdecimal()))


def _find_control_dependencies(proto: Message, by_name: dict[str, Message]) -> list[str]:
    """The tensors that exist exactly when all of a node's control inputs have run."""
    pending, dependencies = [name for name in proto.input if name[:1] == "^"], []
    for name in pending:
        producer = by_name.get(get_node_name(name))
        if producer is None or (producer.op not in ("Const", "Switch") and count_outputs(producer)):
            dependencies.append(get_tensor_name(name.removeprefix("^"), by_name))
        elif name[:1] != "^" and producer.op == "Switch":
            dependencies.append(get_tensor_name(name, by_name))
        else:
            pending += [reference for reference in producer.input if reference not in pending]
    return dependencies
