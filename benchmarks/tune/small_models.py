"""Small models with the faults that `tune` is for, each with a list of samples."""

import numpy as np
import onnx.parser


def parse_model(text, **weights):
    """A model from ONNX's text form. Each node is named after its output."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {text}')
    for name, values in weights.items():
        array = values if np.asarray(values).dtype == np.int64 else np.float32(values)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def generate_samples(count=8, **shapes):
    random = np.random.default_rng(1)
    return [{name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(count)]


def build_masked_attention():
    """The mask's float32 minimum sets the scale of the scores."""
    random = np.random.default_rng(0)
    model = parse_model(
        """(float[12, 16] x, bool[12, 12] mask) => (float[12, 16] y) {
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            kt = Transpose(k)  qk = MatMul(q, kt)  scores = Mul(qk, scale)
            bias = Where(mask, zero, minimum)  masked = Add(scores, bias)
            probabilities = Softmax(masked)  y = MatMul(probabilities, v)
        }""",
        **{name: random.normal(0, 0.25, (16, 16)) for name in ("wq", "wk", "wv")},
        scale=0.25,
        zero=0.0,
        minimum=np.finfo(np.float32).min,
    )
    return model, [sample | {"mask": np.tri(12, dtype=bool)} for sample in generate_samples(x=(12, 16))]


def build_rms_norm_blocks(gains=(200, 1, 200)):
    """Residual blocks. The squares in one with a gain of 200 overflow float16."""
    random, lines, weights = np.random.default_rng(0), [], {}
    for i, gain in enumerate(gains):
        weights[f"w{i}"] = random.normal(0, gain / 4, (32, 32))
        lines.append(f"""
            h{i} = MatMul(x{i}, w{i})  square{i} = Pow(h{i}, two)  mean{i} = ReduceMean(square{i}, axes)
            sum{i} = Add(mean{i}, epsilon)  root{i} = Sqrt(sum{i})  normalized{i} = Div(h{i}, root{i})
            x{i + 1} = Add(x{i}, normalized{i})""")
    text = f"(float[4, 32] x0) => (float[4, 32] x{len(gains)}) {{ {''.join(lines)} }}"
    return parse_model(text, **weights, two=2.0, epsilon=1e-6, axes=np.array([-1])), generate_samples(x0=(4, 32))


def build_cnn():
    """One filter of the convolution `scaled` is never active, and so large that it sets the scale of the others."""
    random = np.random.default_rng(0)
    filters = random.normal(0, 0.02, (8, 8, 1, 1))
    filters[-1] = -1
    model = parse_model(
        """(float[1, 3, 12, 12] x) => (float[1, 10] y) {
            conv0 = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)  relu0 = Relu(conv0)
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(relu0)
            scaled = Conv(pooled, w1)  relu1 = Relu(scaled)
            restored = Conv(relu1, w2)  sum = Add(restored, pooled)  relu2 = Relu(sum)
            flat = Flatten(relu2)  y = Gemm(flat, w3)
        }""",
        w0=random.normal(0, 0.2, (8, 3, 3, 3)),
        b0=random.normal(0, 0.2, 8),
        w1=filters,
        w2=random.normal(0, 20, (8, 8, 1, 1)),
        w3=random.normal(0, 0.1, (288, 10)),
    )
    return model, generate_samples(x=(1, 3, 12, 12))


def append_yolo_scores(runs):
    """Add the scores to each sample's outputs, since the boxes hide their error."""
    return [[y, y[..., 4:]] for (y,) in runs]


def build_yolo_head():
    """A function that returns TFLite converters. Boxes in pixels are concatenated with scores, under one scale."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    weights = [np.float32(random.normal(0, 0.3, (size, size, inputs, 8))) for size, inputs in ((3, 3), (1, 8))]
    grid = np.float32(np.indices((8, 8)).reshape(2, 64).T)

    @tf.function(input_signature=[tf.TensorSpec((1, 16, 16, 3), name="image")], autograph=False)
    def detect(image):
        features = tf.nn.silu(tf.nn.conv2d(image, weights[0], 2, "SAME"))
        head = tf.reshape(tf.sigmoid(tf.nn.conv2d(features, weights[1], 1, "SAME")), (1, 64, 8))
        centers = (head[..., :2] * 2 - 0.5 + grid) * 64
        sizes = tf.square(head[..., 2:4] * 2) * np.float32([100, 140])
        return tf.concat([centers, sizes, head[..., 4:]], -1)

    samples = generate_samples(image=(1, 16, 16, 3))

    def build_converter(*, is_quantized):
        converter = tf.lite.TFLiteConverter.from_concrete_functions([detect.get_concrete_function()], tf.Module())
        if is_quantized:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: ([sample["image"]] for sample in samples)
        return converter

    return build_converter, samples
