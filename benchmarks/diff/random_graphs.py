"""Seeded random ONNX graphs: convolutional for even seeds, sequence models for odd ones."""

from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.diff.cases import INPUT_FILE, Case
from benchmarks.diff.injection import write_cases
from benchmarks.diff.onnx_conversions import CONVERSIONS
from benchmarks.diff.onnx_editor import OnnxEditor, run_onnx

CALIBRATION_SAMPLE_COUNT = 8
ACTIVATIONS: dict[str, dict[str, Any]] = {
    "Relu": {}, "Sigmoid": {}, "Tanh": {}, "Gelu": {}, "HardSwish": {}, "HardSigmoid": {}, "Softplus": {},
    "LeakyRelu": {"alpha": 0.2}, "Elu": {},
}  # fmt: skip


class GraphBuilder:
    """Every block maps a tensor of `shape` to another of the same shape, so any two can be merged."""

    def __init__(self, seed: int) -> None:
        self.random, self.generator = Random(seed), np.random.default_rng(seed)
        self.is_image = seed % 2 == 0
        self.width = self.random.choice([8, 12] if self.is_image else [16, 32])
        size = self.random.choice([6, 8])
        self.shape = [1, self.width, size, size] if self.is_image else [2, size, self.width]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def add_constant(self, values: Any, dtype: type = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def add_weights(self, *shape: int, fan_in: int = 10) -> str:
        return self.add_constant(self.generator.normal(size=shape) / np.sqrt(fan_in))

    def add_gains(self, *shape: int) -> str:
        return self.add_constant(self.generator.uniform(0.5, 1.5, shape))

    def add_activation(self, x: str) -> str:
        op_type = self.random.choice([*ACTIVATIONS, "Relu", "Clip", "swish"])
        if op_type == "Clip":
            return self.add_node("Clip", x, self.add_constant(0), self.add_constant(2))
        if op_type == "swish":
            return self.add_node("Mul", x, self.add_node("Sigmoid", x))
        return self.add_node(op_type, x, **ACTIVATIONS[op_type])

    def add_linear(self, x: str, input_width: int, output_width: int) -> str:
        """A convolution or a dense layer, with a bias."""
        bias = self.add_weights(output_width)
        if not self.is_image:
            weights = self.add_weights(input_width, output_width, fan_in=input_width)
            return self.add_node("Add", self.add_node("MatMul", x, weights), bias)
        size = self.random.choice([1, 3, 3])
        group = self.random.choice([1, 1, 2, input_width if input_width == output_width else 1])
        weights = self.add_weights(
            output_width, input_width // group, size, size, fan_in=size * size * input_width // group
        )
        return self.add_node("Conv", x, weights, bias, group=group, kernel_shape=[size] * 2, pads=[size // 2] * 4)

    def add_normalization(self, x: str) -> str:
        parameters = self.add_gains(self.width), self.add_weights(self.width)
        if not self.is_image:
            return self.add_node("LayerNormalization", x, *parameters)
        if self.random.random() < 0.2:
            return self.add_node("InstanceNormalization", x, *parameters)
        statistics = self.add_weights(self.width), self.add_gains(self.width)
        return self.add_node("BatchNormalization", x, *parameters, *statistics)

    def add_layer(self, x: str, other: str) -> str:
        x = self.add_linear(x, self.width, self.width)
        return self.add_activation(self.add_normalization(x) if self.random.random() < 0.6 else x)

    def add_merge(self, x: str, other: str) -> str:
        op_type = self.random.choice(["Add", "Add", "Sub", "Mul", "Max"])
        return self.add_node(op_type, self.add_linear(x, self.width, self.width), other)

    def add_concatenation(self, x: str, other: str) -> str:
        joined = self.add_node("Concat", self.add_activation(x), other, axis=1 if self.is_image else 2)
        return self.add_linear(joined, 2 * self.width, self.width)

    def add_affine(self, x: str, other: str) -> str:
        shape = (self.width, 1, 1) if self.is_image else (self.width,)
        scaled = self.add_node(self.random.choice(["Mul", "Div"]), x, self.add_gains(*shape))
        return self.add_node(self.random.choice(["Add", "Sub"]), scaled, self.add_weights(*shape))

    def add_pooling(self, x: str, other: str) -> str:
        op_type = self.random.choice(["MaxPool", "AveragePool"])
        if self.random.random() < 0.5:
            return self.add_node(op_type, x, kernel_shape=[3, 3], pads=[1] * 4)
        pooled = self.add_node(op_type, x, kernel_shape=[2, 2], strides=[2, 2])
        mode = self.random.choice(["nearest", "linear"])
        return self.add_node("Resize", pooled, "", self.add_constant([1, 1, 2, 2]), mode=mode)

    def add_squeeze_excitation(self, x: str, other: str) -> str:
        gate = self.add_linear(self.add_node("GlobalAveragePool", x), self.width, self.width)
        return self.add_node("Mul", x, self.add_node("Sigmoid", gate))

    def add_attention(self, x: str, other: str) -> str:
        batch, length, width = self.shape
        head_shape = self.add_constant([batch, length, 2, width // 2], np.int64)
        query, key, value = (
            self.add_node("Transpose", self.add_node("Reshape", self.add_linear(x, width, width), head_shape), perm=p)
            for p in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self.add_node("Mul", self.add_node("MatMul", query, key), self.add_constant((width // 2) ** -0.5))
        context = self.add_node("MatMul", self.add_node("Softmax", scores, axis=-1), value)
        context = self.add_node("Transpose", context, perm=[0, 2, 1, 3])
        return self.add_node("Add", x, self.add_node("Reshape", context, self.add_constant(self.shape, np.int64)))

    def add_rms_normalization(self, x: str, other: str) -> str:
        squares = self.add_node("Pow", x, self.add_constant(2))
        mean = self.add_node("ReduceMean", squares, self.add_constant([-1], np.int64))
        root = self.add_node("Sqrt", self.add_node("Add", mean, self.add_constant(1e-3)))
        return self.add_node("Mul", self.add_node("Div", x, root), self.add_gains(self.width))

    def add_classifier(self, x: str) -> str:
        axes = self.add_constant([2, 3] if self.is_image else [1], np.int64)
        features = self.add_node("ReduceMean", x, axes, keepdims=0)
        logits = self.add_node("Gemm", features, self.add_weights(10, self.width), self.add_weights(10), transB=1)
        return self.add_node("Softmax", logits, axis=-1) if self.random.random() < 0.5 else logits

    def build_model(self) -> onnx.ModelProto:
        blocks = [self.add_layer, self.add_layer, self.add_merge, self.add_concatenation, self.add_affine]
        if self.is_image:
            blocks += [self.add_pooling, self.add_squeeze_excitation]
        else:
            blocks += [self.add_attention, self.add_rms_normalization]
        tensors = ["x", self.add_layer("x", "x")]
        for add_block in self.random.choices(blocks, k=self.random.randint(3, 7)):
            tensors.append(add_block(tensors[-1], self.random.choice(tensors[:-1])))
        outputs = {self.add_classifier(tensors[-1]): [self.shape[0], 10]} if self.random.random() < 0.6 else {}
        if not outputs or self.random.random() < 0.4:
            outputs[self.random.choice(tensors[2:]) if outputs else tensors[-1]] = self.shape
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in outputs.items()],
            self.constants,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def build_cases(directory: Path, seed: int) -> list[Case]:
    builder = GraphBuilder(seed)
    model, source, converted = builder.build_model(), directory / "source.onnx", directory / "converted.onnx"
    onnx.save(model, source)
    samples = list(builder.generator.standard_normal((CALIBRATION_SAMPLE_COUNT, *builder.shape), np.float32))
    np.save(directory / INPUT_FILE, x := samples[0])
    expected, cases = run_onnx(source.read_bytes(), x), []
    for conversion, convert in CONVERSIONS.items():
        if conversion != "int4" or not builder.is_image:  # The int4 quantizer takes MatMul only.
            convert(source, converted, samples)
            cases += write_cases(directory, source.name, expected, conversion, OnnxEditor(onnx.load(converted), x))
    converted.unlink()
    return cases
