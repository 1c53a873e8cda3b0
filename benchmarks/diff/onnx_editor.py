"""Inject faults into an ONNX file, and run it on ONNX Runtime."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.diff.injection import GAIN, Mutation, perturb_constant

# Ops that only change the representation. A fault is never placed in one, but may be reported at one next to it.
CONVERSION_OPS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast"}
QUANTIZED_WEIGHT_OPS = {"MatMulInteger", "ConvInteger", "MatMulNBits"}
NONCOMMUTATIVE_OPS = {"Sub", "Div", "MatMul", "Concat"}
OP_REPLACEMENTS = {
    "Add": "Sub", "Sub": "Add", "Mul": "Add", "Div": "Mul", "Max": "Min", "Relu": "Abs", "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign", "Erf": "Tanh", "Softplus": "Relu", "LeakyRelu": "Elu", "Elu": "LeakyRelu", "HardSwish": "Relu",
    "Softmax": "LogSoftmax", "GlobalAveragePool": "GlobalMaxPool", "ReduceMean": "ReduceMax", "Exp": "Softplus",
}  # fmt: skip
ATTRIBUTE_REPLACEMENTS: dict[str, dict[str, Any]] = {
    "AveragePool": {"count_include_pad": 1},
    "BatchNormalization": {"epsilon": 1e-2},
    "Elu": {"alpha": 0.9},
    "Gelu": {"approximate": "tanh"},
    "Gemm": {"beta": 0.5},
    "HardSigmoid": {"alpha": 1 / 6},
    "InstanceNormalization": {"epsilon": 1e-2},
    "LSTM": {"direction": "reverse"},
    "LayerNormalization": {"epsilon": 1e-3},
    "LeakyRelu": {"alpha": 0.01},
    "Resize": {"coordinate_transformation_mode": "align_corners"},
    "Softmax": {"axis": -2},
}


def run_onnx(content: bytes, x: np.ndarray) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(content, options)
    return session.run(None, {session.get_inputs()[0].name: x})


class OnnxEditor:
    suffix = ".onnx"

    def __init__(self, model: onnx.ModelProto, x: np.ndarray) -> None:
        self.model, self.x, self.nodes = model, x, model.graph.node
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.producers = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self.consumers = defaultdict(list)
        exposed = copy.deepcopy(model)
        del exposed.graph.output[:]
        input_dependent = {model.graph.input[0].name}
        for index, node in enumerate(self.nodes):
            for name in node.input:
                self.consumers[name].append(index)
            if not input_dependent.isdisjoint(node.input):
                input_dependent.update(filter(None, node.output))
        names = [name for name in self.producers if name in input_dependent]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        values = zip(names, run_onnx(exposed.SerializeToString(), x))
        self.activations = {name: value for name, value in values if value.dtype.kind == "f" and value.ndim}

    def run(self, content: bytes) -> list[np.ndarray] | None:
        try:
            return run_onnx(content, self.x)
        except Exception:  # ONNX Runtime's exceptions share no base class.
            return None

    def serialize(self, mutations: Sequence[Mutation], scramble: Random | None) -> tuple[bytes, dict[int, int]]:
        model = copy.deepcopy(self.model)
        for mutation in mutations:
            mutation.apply(model.graph)
        if mutations:
            del model.graph.value_info[:]
        kept_indices = _remove_dead_nodes(model.graph)
        if scramble:
            _scramble_names(model.graph, scramble)
        return model.SerializeToString(), {old: new for new, old in enumerate(kept_indices)}

    def list_mutations(self, random: Random) -> list[Mutation]:
        return [
            mutation
            for index, node in enumerate(self.nodes)
            if node.op_type not in CONVERSION_OPS and (node.output[0] in self.activations or _has_integer_weights(node))
            for list_for_node in (self._mutate_constants, self._mutate_op, self._mutate_connectivity)
            for mutation in list_for_node(index, node, random)
        ]

    def _mutate_constants(self, index: int, node: onnx.NodeProto, random: Random) -> Iterator[Mutation]:
        for position, name in enumerate(node.input):
            owner, label = index, f"{node.op_type} operand {position}"
            if name in self.producers and self.nodes[self.producers[name]].op_type == "DequantizeLinear":
                owner, position = self.producers[name], 0
            values = self.constants.get(self.nodes[owner].input[position])
            if values is None or not values.size:
                continue
            indices, is_quantized = [index, owner], owner != index or (position == 1 and _has_integer_weights(node))
            if values.dtype.kind == "f" or (is_quantized and values.size > 1):
                description, wrong = perturb_constant(values, random)
                edit = partial(_set_constant, owner, position, wrong)
                yield Mutation("constant", f"{label} {description}", edit, indices)
            if is_quantized and values.ndim > 1 and (owner != index or node.op_type == "MatMulNBits"):
                scale_position = 1 if owner != index else 2
                scale = self.constants[self.nodes[owner].input[scale_position]]
                edit = partial(_set_constant, owner, scale_position, scale * scale.dtype.type(GAIN))
                yield Mutation("gain", f"{label} has {GAIN} times its scale", edit, indices)

    def _mutate_op(self, index: int, node: onnx.NodeProto, random: Random) -> Iterator[Mutation]:
        if op_type := OP_REPLACEMENTS.get(node.op_type):
            yield Mutation("op", f"{node.op_type} became {op_type}", partial(_set_op_type, index, op_type), [index])
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        replacements = dict(ATTRIBUTE_REPLACEMENTS.get(node.op_type, {}))
        if len(pads := attributes.get("pads", [])) == 4:
            replacements["pads"] = [pads[0] + pads[2], pads[1] + pads[3], 0, 0]
        if len(permutation := attributes.get("perm", [])) > 2:
            replacements["perm"] = [*permutation[:-2], permutation[-1], permutation[-2]]
        if "activation" in attributes:
            replacements["activation"] = "Tanh"
        for name, value in replacements.items():
            edit = partial(_set_attribute, index, name, value)
            yield Mutation("attribute", f"{node.op_type} has {name}={value}", edit, [index])

    def _mutate_connectivity(self, index: int, node: onnx.NodeProto, random: Random) -> Iterator[Mutation]:
        if node.op_type in NONCOMMUTATIVE_OPS and len(node.input) > 1:
            edit = partial(_set_inputs, index, {0: node.input[1], 1: node.input[0]})
            yield Mutation("swapped", f"{node.op_type} has its operands swapped", edit, [index])
        positions = [position for position, name in enumerate(node.input) if name in self.activations]
        if not positions:
            return
        position = random.choice(positions)
        operand = node.input[position]
        earlier = [name for name in self.activations if self.producers[name] < index and name != operand]
        if alternatives := [name for name in earlier if self._have_same_type(name, operand)]:
            edit = partial(_set_inputs, index, {position: (other := random.choice(alternatives))})
            yield Mutation("rewired", f"{node.op_type} operand {position} is '{other}'", edit, [index])
        if len(positions) == 1 and self._have_same_type(operand, node.output[0]):
            edit = partial(_bypass_node, index, position)
            following, preceding = self._find_consumers(node.output[0]), self._find_producers(operand)
            yield Mutation("dropped", f"{node.op_type} is dropped", edit, following, preceding)

    def _have_same_type(self, *names: str) -> bool:
        first, second = (self.activations.get(name) for name in names)
        return second is not None and (first.shape, first.dtype) == (second.shape, second.dtype)

    def _find_consumers(self, name: str) -> list[int]:
        indices = list(self.consumers[name])
        for index in indices:
            if self.nodes[index].op_type in CONVERSION_OPS:
                indices += self.consumers[self.nodes[index].output[0]]
        return indices

    def _find_producers(self, name: str) -> list[int]:
        if (index := self.producers.get(name)) is None:
            return []
        node = self.nodes[index]
        return [index, *(self._find_producers(node.input[0]) if node.op_type in CONVERSION_OPS else [])]


def _has_integer_weights(node: onnx.NodeProto) -> bool:
    return node.op_type in QUANTIZED_WEIGHT_OPS


def _set_constant(index: int, position: int, values: np.ndarray, graph: onnx.GraphProto) -> None:
    """Other consumers of the constant keep the correct values."""
    node = graph.node[index]
    if sum(list(other.input).count(node.input[position]) for other in graph.node) > 1:
        node.input[position] += f"_{index}"
        tensor = graph.initializer.add()
    else:
        tensor = next(tensor for tensor in graph.initializer if tensor.name == node.input[position])
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(values), node.input[position]))


def _set_op_type(index: int, op_type: str, graph: onnx.GraphProto) -> None:
    graph.node[index].op_type = op_type


def _set_attribute(index: int, name: str, value: Any, graph: onnx.GraphProto) -> None:
    attributes = graph.node[index].attribute
    attribute = next((attribute for attribute in attributes if attribute.name == name), None) or attributes.add()
    attribute.CopyFrom(helper.make_attribute(name, value))


def _set_inputs(index: int, names: dict[int, str], graph: onnx.GraphProto) -> None:
    for position, name in names.items():
        graph.node[index].input[position] = name


def _bypass_node(index: int, position: int, graph: onnx.GraphProto) -> None:
    node = graph.node[index]
    operand, result = node.input[position], node.output[0]
    del node.output[:]
    is_graph_output = any(output.name == result for output in graph.output)
    _rename_tensors(graph, {operand: result} if is_graph_output else {result: operand})


def _walk_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _walk_nodes(attribute.g)


def _rename_tensors(graph: onnx.GraphProto, new_names: dict[str, str]) -> None:
    for node in _walk_nodes(graph):
        for names in node.input, node.output:
            names[:] = [new_names.get(name, name) for name in names]
    for tensor in *graph.initializer, *graph.value_info:
        tensor.name = new_names.get(tensor.name, tensor.name)


def _remove_dead_nodes(graph: onnx.GraphProto) -> list[int]:
    """Return the former indices of the nodes that remain."""
    live_names, kept_indices = {output.name for output in graph.output}, []
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if live_names.isdisjoint(node.output):
            del graph.node[index]
            continue
        inner_nodes = [inner for attribute in node.attribute for inner in _walk_nodes(attribute.g)]
        live_names.update(name for consumer in (node, *inner_nodes) for name in consumer.input if name)
        kept_indices.append(index)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in live_names:
            del graph.initializer[index]
    return kept_indices[::-1]


def _scramble_names(graph: onnx.GraphProto, random: Random) -> None:
    """Only the graph's inputs and outputs keep their names."""
    kept_names = {"", *(tensor.name for tensor in (*graph.input, *graph.output))}
    names = [tensor.name for tensor in graph.initializer] + [name for node in graph.node for name in node.output]
    _rename_tensors(graph, {name: f"t{random.getrandbits(48):x}" for name in names if name not in kept_names})
    for node in graph.node:
        node.name = f"n{random.getrandbits(48):x}"
        del node.metadata_props[:]
