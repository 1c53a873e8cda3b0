"""Build mlp.onnx and quantize it to mlp_int8.onnx. The arguments name the nodes to keep in float."""

import sys

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, quantize_static


class SampleReader(CalibrationDataReader):
    def __init__(self, samples):
        self.feeds = ({"x": sample} for sample in samples)

    def get_next(self):
        return next(self.feeds, None)


model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    mlp (float[1, 32] x) => (float[1, 32] y) {
        [fc1] a = MatMul(x, w1)
        [fc2] b = MatMul(a, w2)
        [fc3] c = MatMul(b, w3)
        [fc4] y = MatMul(c, w4)
    }
""")
generator = np.random.default_rng(0)
weights = generator.normal(0, 32**-0.5, (4, 32, 32)).astype(np.float32)
weights[1, :, 0] *= 60  # fc2 produces an outlier channel, and fc3 scales it back.
weights[2, 0, :] /= 60
model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{i}") for i, w in enumerate(weights, 1))
onnx.save(model, "mlp.onnx")

samples = generator.normal(size=(16, 1, 32)).astype(np.float32)
np.save("samples.npy", samples)
quantize_static("mlp.onnx", "mlp_int8.onnx", SampleReader(samples), nodes_to_exclude=sys.argv[1:])
