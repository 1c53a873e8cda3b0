"""Small correct networks in each format, with seeded weights: convolutional, transformer, recurrent and quantized."""

import numpy as np

from refkern.formats.tensorflow.messages import GraphDef
from refkern.formats.tensorflow.tensors import write_array
from refkern.formats.tflite.builder import make_quantization
from refkern.formats.tflite.writer import write
from refkern.ir.graph import Graph, Node, Tensor
from tests.support import DataGenerator
from tests.support.models import build_onnx_model


def build_onnx_cnn():
    data = DataGenerator()
    return build_onnx_model(
        """(float[1, 3, 12, 12] x) => (float[1, 5] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, w1)  b = BatchNormalization(a, gamma, beta, mean, variance)  c = Relu(b)
            d = Conv <group = 8, pads = [1, 1, 1, 1]> (c, w2)  e = HardSwish(d)  f = Add(c, e)
            g = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)  h = GlobalAveragePool(g)  i = Flatten(h)
            logits = Gemm(i, w3)  y = Softmax(logits)
        }""",
        w1=data.floats(8, 3, 3, 3, scale=0.3),
        w2=data.floats(8, 1, 3, 3, scale=0.3),
        w3=data.floats(8, 5, scale=0.3),
        **{name: data.floats(8) for name in ("gamma", "beta", "mean")},
        variance=data.between(0.5, 2, 8),
    )


def build_onnx_transformer():
    data = DataGenerator()
    return build_onnx_model(
        """(float[1, 6, 16] x) => (float[1, 6, 16] y) <float scale = {0.25}, float half = {0.7071}, float one = {1}> {
            normalized = LayerNormalization(x, gamma, beta)
            q = MatMul(normalized, wq)  k = MatMul(normalized, wk)  v = MatMul(normalized, wv)
            kt = Transpose <perm = [0, 2, 1]> (k)  scores = MatMul(q, kt)  scaled = Mul(scores, scale)
            masked = Add(scaled, mask)  weights = Softmax(masked)  attended = MatMul(weights, v)
            residual = Add(x, attended)  hidden = MatMul(residual, w1)
            a = Mul(hidden, half)  b = Erf(a)  c = Add(b, one)  gelu = Mul(hidden, c)  y = MatMul(gelu, w2)
        }""",
        **{name: data.floats(16, 16, scale=0.25) for name in ("wq", "wk", "wv", "w1", "w2")},
        gamma=data.between(0.5, 2, 16),
        beta=data.floats(16),
        mask=np.triu(np.full((6, 6), -1e9, np.float32), 1),
    )


def build_onnx_lstm():
    data = DataGenerator()
    return build_onnx_model(
        """(float[20, 1, 6] x) => (float[20, 1, 1, 3] y) {
            states = LSTM <hidden_size = 8> (x, w, r, bias)  logits = MatMul(states, head)  y = Sigmoid(logits)
        }""",
        w=data.floats(1, 32, 6, scale=0.4),
        r=data.floats(1, 32, 8, scale=0.4),
        bias=data.floats(1, 64, scale=0.1),
        head=data.floats(8, 3),
    )


def build_onnx_qdq():
    """Its weights have 7 bits, so that no CPU saturates."""
    data = DataGenerator()
    return build_onnx_model(
        """(float[1, 4, 8, 8] x) => (float[1, 6, 1, 1] y)
        <float s = {0.03}, float t = {0.005}, float u = {0.05}, uint8 z = {128}, int8 none = {0}> {
            xq = QuantizeLinear(x, s, z)  a = DequantizeLinear(xq, s, z)  w1 = DequantizeLinear(w1q, t, none)
            b = Conv(a, w1)  c = Relu(b)  cq = QuantizeLinear(c, u, z)  d = DequantizeLinear(cq, u, z)
            w2 = DequantizeLinear(w2q, t, none)  e = Conv(d, w2)  eq = QuantizeLinear(e, u, z)
            f = DequantizeLinear(eq, u, z)  y = GlobalAveragePool(f)
        }""",
        w1q=data.between(-63, 63, 8, 4, 3, 3, dtype=np.int8),
        w2q=data.between(-63, 63, 6, 8, 1, 1, dtype=np.int8),
    )


def build_tflite_graph(tensors, ops):
    """Each op is (type, input names, output name, attributes). The graph's input is x, and its output y."""
    nodes = [
        Node(index, op, "", tuple(inputs.split()), (output,), attributes)
        for index, (op, inputs, output, attributes) in enumerate(ops)
    ]
    return write(Graph("", nodes, {tensor.name: tensor for tensor in tensors}, ("x",), ("y",)))


def make_constant(name, data, scale=None):
    return Tensor(name, data.dtype, data.shape, make_quantization(scale) if scale else None, data)


def build_tflite_cnn(is_quantized=False):
    data, scale, weight_scale = DataGenerator(), 0.05, 0.005
    shapes = dict.fromkeys("abc", (1, 8, 8, 8)) | {"x": (1, 8, 8, 3), "d": (1, 2, 2, 8), "e": (1, 5), "y": (1, 5)}
    dtype = np.dtype(np.int8 if is_quantized else np.float32)
    tensors = []
    for name, shape in shapes.items():
        quantization = make_quantization(1 / 256, -128) if name == "y" else make_quantization(scale, -3)
        tensors.append(Tensor(name, dtype, shape, quantization if is_quantized else None))
    for index, (shape, channel_count) in enumerate([((8, 3, 3, 3), 8), ((1, 3, 3, 8), 8), ((5, 32), 5)]):
        weights, bias = (
            data.between(-63, 63, *shape, dtype=np.int8),
            data.between(-999, 999, channel_count, dtype=np.int32),
        )
        for name, values, constant_scale in (
            (f"w{index}", weights, weight_scale),
            (f"b{index}", bias, scale * weight_scale),
        ):
            tensors.append(
                make_constant(name, values, constant_scale)
                if is_quantized
                else make_constant(name, np.float32(values * constant_scale))
            )
    window = {"stride_h": 1, "stride_w": 1, "padding": "SAME"}
    pooling = {"stride_h": 4, "stride_w": 4, "filter_height": 4, "filter_width": 4, "padding": "VALID"}
    ops = [
        ("CONV_2D", "x w0 b0", "a", window | {"fused_activation_function": "RELU6"}),
        ("DEPTHWISE_CONV_2D", "a w1 b1", "b", window | {"depth_multiplier": 1}),
        ("ADD", "a b", "c", {}),
        ("AVERAGE_POOL_2D", "c", "d", pooling),
        ("FULLY_CONNECTED", "d w2 b2", "e", {}),
        ("SOFTMAX", "e", "y", {"beta": 1.0}),
    ]
    return build_tflite_graph(tensors, ops)


def build_tflite_int8_cnn():
    return build_tflite_cnn(is_quantized=True)


def build_tflite_attention():
    data = DataGenerator()
    shapes = dict.fromkeys(["x", "q", "k", "v", "a", "y"], (1, 6, 16)) | dict.fromkeys("sp", (1, 6, 6))
    tensors = [Tensor(name, np.dtype(np.float32), shape) for name, shape in shapes.items()]
    tensors += [make_constant(f"w{name}", data.floats(1, 16, 16, scale=0.15)) for name in "qkv"]
    ops = [
        *(("BATCH_MATMUL", f"x w{name}", name, {}) for name in "qkv"),
        ("BATCH_MATMUL", "q k", "s", {"adj_y": True}),
        ("SOFTMAX", "s", "p", {"beta": 1.0}),
        ("BATCH_MATMUL", "p v", "a", {}),
        ("TANH", "a", "y", {}),
    ]
    return build_tflite_graph(tensors, ops)


def build_tensorflow_cnn():
    data, proto, float32 = DataGenerator(), GraphDef(), 1

    def add_node(name, op, *inputs, type_attribute="T"):
        node = proto.node.add(name=name, op=op, input=inputs)
        node.attr[type_attribute].type = float32
        return node

    placeholder = add_node("x", "Placeholder", type_attribute="dtype")
    for size in 1, 8, 8, 3:
        placeholder.attr["shape"].shape.dim.add(size=size)
    for name, shape in {"w": (3, 3, 3, 8), "bias": (8,), "head": (8, 5)}.items():
        write_array(
            data.floats(*shape, scale=0.3), add_node(name, "Const", type_attribute="dtype").attr["value"].tensor
        )
    convolution = add_node("a", "Conv2D", "x", "w")
    convolution.attr["strides"].list.i.extend([1] * 4)
    convolution.attr["padding"].s = b"SAME"
    add_node("b", "BiasAdd", "a", "bias")
    add_node("c", "Relu", "b")
    add_node("d", "BatchMatMulV2", "c", "head")
    add_node("y", "Softmax", "d")
    return proto.SerializeToString()


BUILDERS = {
    "onnx": [build_onnx_cnn, build_onnx_transformer, build_onnx_lstm, build_onnx_qdq],
    "tflite": [build_tflite_cnn, build_tflite_int8_cnn, build_tflite_attention],
    "tensorflow": [build_tensorflow_cnn],
}
