"""Inject faults into the main subgraph of a TFLite file, and run it on LiteRT."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.diff.injection import GAIN, Mutation, perturb_constant

OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
DTYPES = {schema.TensorType.FLOAT32: np.float32, schema.TensorType.FLOAT16: np.float16, schema.TensorType.INT8: np.int8}
CONVERSION_OPS = {"QUANTIZE", "DEQUANTIZE"}
WEIGHTED_OPS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}
NONCOMMUTATIVE_OPS = {"SUB", "DIV", "BATCH_MATMUL", "CONCATENATION"}
OP_REPLACEMENTS = {
    "ADD": "SUB", "SUB": "ADD", "MUL": "ADD", "LOGISTIC": "TANH", "TANH": "LOGISTIC", "HARD_SWISH": "RELU",
    "MEAN": "SUM", "RSQRT": "SQRT", "GELU": "RELU", "MAX_POOL_2D": "AVERAGE_POOL_2D",
}  # fmt: skip
OPTION_REPLACEMENTS = {"beta": 0.5, "alpha": 0.01, "approximate": True, "halfPixelCenters": False}


class TfliteEditor:
    suffix = ".tflite"

    def __init__(self, content: bytes, x: np.ndarray) -> None:
        self.model, self.x = schema.ModelT.InitFromPackedBuf(content), x
        self.operators, self.tensors = self.model.subgraphs[0].operators, self.model.subgraphs[0].tensors
        self.producers = {tensor: index for index, op in enumerate(self.operators) for tensor in op.outputs}
        self.consumers = defaultdict(list)
        self.activations = list(self.model.subgraphs[0].inputs)
        for index, operator in enumerate(self.operators):
            for tensor in operator.inputs:
                self.consumers[tensor].append(index)
            if not set(self.activations).isdisjoint(operator.inputs):
                self.activations += list(operator.outputs)

    def run(self, content: bytes) -> list[np.ndarray] | None:
        try:
            resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
            interpreter.allocate_tensors()
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], self.x)
            interpreter.invoke()
        except RuntimeError, ValueError:
            return None
        return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]

    def serialize(self, mutations: Sequence[Mutation], scramble: Random | None) -> tuple[bytes, dict[int, int]]:
        model = copy.deepcopy(self.model)
        for mutation in mutations:
            mutation.apply(model)
        graph = model.subgraphs[0]
        live_tensors, kept_indices = set(graph.outputs), []
        for index, operator in reversed(list(enumerate(graph.operators))):
            if not live_tensors.isdisjoint(operator.outputs):
                live_tensors.update(operator.inputs)
                kept_indices.insert(0, index)
        graph.operators = [graph.operators[index] for index in kept_indices]
        for index, tensor in enumerate(graph.tensors):
            if scramble and index not in (*graph.inputs, *graph.outputs):
                tensor.name = f"t{scramble.getrandbits(48):x}"
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output()), {old: new for new, old in enumerate(kept_indices)}

    def list_mutations(self, random: Random) -> list[Mutation]:
        return [
            mutation
            for index, operator in enumerate(self.operators)
            if self._get_op(index) not in CONVERSION_OPS and operator.outputs[0] in self.activations
            for list_for_op in (self._mutate_constants, self._mutate_op, self._mutate_connectivity)
            for mutation in list_for_op(index, self._get_op(index), random)
        ]

    def _get_op(self, index: int) -> str:
        return OP_NAMES[self.model.operatorCodes[self.operators[index].opcodeIndex].builtinCode]

    def _mutate_constants(self, index: int, op: str, random: Random) -> Iterator[Mutation]:
        for position, operand in enumerate(self.operators[index].inputs):
            owner, label = index, f"{op} operand {position}"
            if operand in self.producers and self._get_op(self.producers[operand]) == "DEQUANTIZE":
                owner, position = self.producers[operand], 0
            tensor_index = self.operators[owner].inputs[position]
            tensor = self.tensors[tensor_index]
            data = self.model.buffers[tensor.buffer].data
            is_shared = len(self.consumers[operand]) > 1
            if operand < 0 or data is None or tensor.type not in DTYPES or is_shared:
                continue
            values = np.frombuffer(data, DTYPES[tensor.type]).reshape(() if tensor.shape is None else tensor.shape)
            if values.dtype.kind == "f" or values.size > 1:
                description, wrong = perturb_constant(values, random)
                edit = partial(_set_constant, tensor_index, wrong)
                yield Mutation("constant", f"{label} {description}", edit, [index, owner])
            if values.dtype == np.int8 and op in WEIGHTED_OPS:
                edit = partial(_multiply_scales, self.operators[index].inputs[1:])
                yield Mutation("gain", f"{op} has {GAIN} times its weight and bias scales", edit, [index])

    def _mutate_op(self, index: int, op: str, random: Random) -> Iterator[Mutation]:
        if replacement := OP_REPLACEMENTS.get(op):
            yield Mutation("op", f"{op} became {replacement}", partial(_set_op, index, replacement), [index])
        options = getattr(self.operators[index].builtinOptions, "__dict__", {})
        replacements = {name: value for name, value in OPTION_REPLACEMENTS.items() if name in options}
        if "fusedActivationFunction" in options:
            activations = schema.ActivationFunctionType
            is_linear = options["fusedActivationFunction"] == activations.NONE
            replacements["fusedActivationFunction"] = activations.RELU if is_linear else activations.NONE
        for name, value in replacements.items():
            yield Mutation("attribute", f"{op} has {name}={value}", partial(_set_option, index, name, value), [index])

    def _mutate_connectivity(self, index: int, op: str, random: Random) -> Iterator[Mutation]:
        inputs, result = self.operators[index].inputs, self.operators[index].outputs[0]
        if op in NONCOMMUTATIVE_OPS and len(inputs) > 1:
            edit = partial(_set_inputs, index, {0: inputs[1], 1: inputs[0]})
            yield Mutation("swapped", f"{op} has its operands swapped", edit, [index])
        positions = [position for position, tensor in enumerate(inputs) if tensor in self.activations]
        operand = inputs[position := random.choice(positions)]
        earlier = [tensor for tensor in self.activations if self.producers.get(tensor, -1) < index]
        if alternatives := [tensor for tensor in earlier if tensor != operand and self._is_like(tensor, operand)]:
            edit = partial(_set_inputs, index, {position: (other := random.choice(alternatives))})
            yield Mutation("rewired", f"{op} operand {position} is tensor {other}", edit, [index])
        if len(positions) == 1 and self._is_like(operand, result) and operand in self.producers:
            edit = partial(_replace_tensor, result, operand)
            yield Mutation("dropped", f"{op} is dropped", edit, self.consumers[result], [self.producers[operand]])

    def _is_like(self, *indices: int) -> bool:
        first, second = (self.tensors[index] for index in indices)
        is_index = first.type == schema.TensorType.INT32
        return not is_index and first.type == second.type and np.array_equal(first.shape, second.shape)


def _set_constant(tensor_index: int, values: np.ndarray, model: schema.ModelT) -> None:
    """The values get their own buffer, since the converter shares equal ones."""
    model.subgraphs[0].tensors[tensor_index].buffer = len(model.buffers)
    model.buffers.append(buffer := schema.BufferT())
    buffer.data = np.frombuffer(values.tobytes(), np.uint8)


def _multiply_scales(tensor_indices: list[int], model: schema.ModelT) -> None:
    for tensor in (model.subgraphs[0].tensors[index] for index in tensor_indices if index >= 0):
        if tensor.quantization and tensor.quantization.scale is not None:
            tensor.quantization.scale = tensor.quantization.scale * np.float32(GAIN)


def _set_op(index: int, op: str, model: schema.ModelT) -> None:
    operator, code = model.subgraphs[0].operators[index], schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, op)
    operator.opcodeIndex = len(model.operatorCodes)
    model.operatorCodes.append(code)
    if op in ("ADD", "SUB"):
        options = getattr(schema, f"{op.title()}OptionsT")()
        options.fusedActivationFunction = operator.builtinOptions.fusedActivationFunction
        options.potScaleInt16 = False
        operator.builtinOptions = options
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{op.title()}Options")
    elif op == "RELU":
        operator.builtinOptions, operator.builtinOptionsType = None, schema.BuiltinOptions.NONE


def _set_option(index: int, name: str, value: Any, model: schema.ModelT) -> None:
    setattr(model.subgraphs[0].operators[index].builtinOptions, name, value)


def _set_inputs(index: int, tensors: dict[int, int], model: schema.ModelT) -> None:
    operator = model.subgraphs[0].operators[index]
    operator.inputs = [tensors.get(position, tensor) for position, tensor in enumerate(operator.inputs)]


def _replace_tensor(old: int, new: int, model: schema.ModelT) -> None:
    graph = model.subgraphs[0]
    for operator in graph.operators:
        operator.inputs = [new if tensor == old else tensor for tensor in operator.inputs]
    if old in graph.outputs:
        graph.tensors[new].name = graph.tensors[old].name
        graph.outputs = [new if tensor == old else tensor for tensor in graph.outputs]
        for output in model.signatureDefs[0].outputs:
            output.tensorIndex = new if output.tensorIndex == old else output.tensorIndex
