"""ONNX models of any size, each with an input."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Case = tuple[bytes, np.ndarray]


def serialize(nodes: list[onnx.NodeProto], x: np.ndarray, weights: dict[str, np.ndarray]) -> Case:
    """The first node reads the input, and the last one produces the output."""
    inputs = [helper.make_tensor_value_info(nodes[0].input[0], TensorProto.FLOAT, x.shape)]
    outputs = [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)]
    initializers = [numpy_helper.from_array(w, name) for name, w in weights.items()]
    graph = helper.make_graph(nodes, "synthetic", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString(), x


def build_network(batch: int, side: int, layer_count: int) -> Case:
    """Layers of a 3x3 convolution and a tanh."""
    random, nodes = np.random.default_rng(0), []
    weights = {f"w{i}": random.standard_normal((16, 16, 3, 3), np.float32) / 12 for i in range(layer_count)}
    for i in range(layer_count):
        nodes.append(helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"y{i}"], pads=[1] * 4))
        nodes.append(helper.make_node("Tanh", [f"y{i}"], [f"x{i + 1}"]))
    return serialize(nodes, random.standard_normal((batch, 16, side, side), np.float32), weights)


def build_lstm(sequence_length: int) -> Case:
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((1, 256, 64), np.float32) / 8 for name in ("w", "r")}
    node = helper.make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=64)
    return serialize([node], random.standard_normal((sequence_length, 1, 64), np.float32), weights)


def build_chain(node_count: int) -> Case:
    """Elementwise ops on 8 floats, so that only the cost per node counts."""
    random = np.random.default_rng(0)
    weights = {f"w{i}": random.standard_normal(8, np.float32) for i in range(0, node_count, 2)}
    nodes = [
        helper.make_node("Tanh", [f"x{i}"], [f"x{i + 1}"])
        if i % 2
        else helper.make_node("Add", [f"x{i}", f"w{i}"], [f"x{i + 1}"])
        for i in range(node_count)
    ]
    return serialize(nodes, random.standard_normal(8, np.float32), weights)


def build_loop(iteration_count: int, last_gain: float = 1.0) -> Case:
    """A loop over 8 floats, whose last iteration is scaled by `last_gain`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        loop (float[8] x) => (float[8] y) <int64 count = {{{iteration_count}}}, bool go = {{1}}> {{
            y = Loop (count, go, x) <body = body (int64 i, bool running, float[8] a) => (bool next, float[8] b)
                <int64 last = {{{iteration_count - 1}}}, float one = {{1}}, float gain = {{{last_gain}}}> {{
                next = Identity (running)
                is_last = Equal (i, last)
                factor = Where (is_last, gain, one)
                sum = Add (a, x)
                curve = Tanh (sum)
                b = Mul (curve, factor)
            }}>
        }}""")
    return model.SerializeToString(), np.random.default_rng(0).standard_normal(8, np.float32)
