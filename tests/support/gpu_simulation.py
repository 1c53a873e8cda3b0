"""A small network, and NumPy simulations of how GPU libraries compute it. No kernel of refkern takes part."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.models import build_onnx_model

NETWORK = """
(float[2,16,10,10] x) => (float[2,16] softmax) {
    conv1 = Conv <pads = [1,1,1,1], strides = [2,2]> (x, conv1_weight, conv1_bias)
    relu1 = Relu(conv1)
    conv2 = Conv <pads = [1,1,1,1]> (relu1, conv2_weight, conv2_bias)
    relu2 = Relu(conv2)
    conv3 = Conv(relu2, conv3_weight, conv3_bias)
    flat = Flatten(conv3)
    dense1 = Gemm <transB = 1> (flat, dense1_weight, dense1_bias)
    tanh = Tanh(dense1)
    dense2 = Gemm <transB = 1> (tanh, dense2_weight, dense2_bias)
    softmax = Softmax(dense2)
}"""
PRODUCT_INDICES = {"conv1": 0, "conv2": 2, "conv3": 4, "dense1": 6, "dense2": 8}
WEIGHT_SHAPES = {
    "conv1": (32, 16, 3, 3),
    "conv2": (32, 32, 3, 3),
    "conv3": (16, 32, 1, 1),
    "dense1": (64, 400),
    "dense2": (16, 64),
}


def build_operands():
    random = np.random.RandomState(0)
    operands = {"x": random.standard_normal((2, 16, 10, 10))}
    for name, shape in WEIGHT_SHAPES.items():
        operands[f"{name}_weight"] = random.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5
        operands[f"{name}_bias"] = random.standard_normal(shape[0]) * 0.1
    # A bright pixel beside dark ones: Winograd's transforms spread its rounding error to the neighbouring windows.
    operands["spiky"] = random.standard_normal((2, 32, 8, 8)) * np.where(random.rand(2, 1, 8, 8) < 0.05, 1e3, 1e-2)
    return {name: x.astype(np.float32) for name, x in operands.items()}


def build_network(operands):
    return build_onnx_model(NETWORK, **{name: x for name, x in operands.items() if name.endswith(("weight", "bias"))})


def clear_low_bits(x, bit_count, increment=0):
    bits = np.asarray(x, np.float32).view(np.uint32) + np.uint32(increment)
    return (bits >> bit_count << bit_count).view(np.float32)


CONVERSIONS = {
    "float32": lambda x: np.asarray(x, np.float32),
    "tf32": lambda x: clear_low_bits(x, 13, 1 << 12),  # Ties away from zero, as PTX's cvt.rna.
    "tf32 truncated": lambda x: clear_low_bits(x, 13),
    "float16": lambda x: x.astype(np.float16).astype(np.float32),
    "bfloat16": lambda x: x.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32),
    "bfloat16 truncated": lambda x: clear_low_bits(x, 16),
}


def build_winograd_transforms(tile_size):
    """The output, filter and input transforms of F(tile_size, 3), from the points 0, ±1, ±2, ±1/2 and infinity."""
    size = tile_size + 2
    points = np.array([0, 1, -1, 2, -2, 0.5, -0.5][: size - 1])

    def evaluate(length):
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    scales = np.array([*(np.prod((point - points)[points != point]) for point in points), 1])[:, None]
    return evaluate(tile_size).T, evaluate(3) / scales, np.linalg.inv(evaluate(size)).T * scales


@dataclass(frozen=True)
class Device:
    """Each type is a key of CONVERSIONS."""

    factor_type: str = "float32"
    storage_type: str = "float32"
    accumulator_type: str = "float32"
    winograd_tile_size: int = 0
    float32_layers: tuple[str, ...] = ()

    def multiply(self, a, b):
        a, b = CONVERSIONS[self.factor_type](a), CONVERSIONS[self.factor_type](b)
        if self.accumulator_type == "float32":
            return a @ b
        total = np.float32(0)
        for index in range(a.shape[-1]):
            total = CONVERSIONS[self.accumulator_type](total + a[..., index, None] * b[..., None, index, :])
        return total

    def convolve(self, x, w, stride=1):
        """Without bias, with "same" padding."""
        if self.winograd_tile_size and stride == 1 and w.shape[-1] == 3:
            return self.convolve_by_winograd(x, w)
        padding = [(0, 0)] * 2 + [(w.shape[-1] // 2,) * 2] * 2
        windows = sliding_window_view(np.pad(x, padding), w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
        rows = np.moveaxis(windows, 1, 3).reshape(len(x), *windows.shape[2:4], -1)
        return np.moveaxis(self.multiply(rows, w.reshape(len(w), -1).T), -1, 1)

    def convolve_by_winograd(self, x, w):
        size, (height, width) = self.winograd_tile_size, x.shape[2:]
        to_output, to_filter, to_tile = (matrix.astype(np.float32) for matrix in build_winograd_transforms(size))
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1 + -height % size), (1, 1 + -width % size)])
        tiles = sliding_window_view(padded, (size + 2,) * 2, (2, 3))[:, :, ::size, ::size]
        tiles = (to_tile @ tiles @ to_tile.T).transpose(0, 2, 4, 5, 3, 1)  # [N, row, i, j, column, C]
        products = self.multiply(tiles, (to_filter @ w @ to_filter.T).transpose(2, 3, 1, 0))
        y = to_output @ products.transpose(0, 5, 1, 4, 2, 3) @ to_output.T  # [N, O, row, column, i, j]
        return y.swapaxes(3, 4).reshape(*y.shape[:2], y.shape[2] * size, -1)[..., :height, :width]

    def run_network(self, operands, faulty_layer=None, fault=None):
        """Every tensor of NETWORK. `fault` maps the output of `faulty_layer` to a wrong one."""
        store, tensors = CONVERSIONS[self.storage_type], {"x": operands["x"]}

        def record(name, y):
            tensors[name] = store(fault(y) if name == faulty_layer else y)
            return tensors[name]

        def apply_layer(name, x, stride=1):
            device = Device() if name in self.float32_layers else self
            w, bias = operands[f"{name}_weight"], store(operands[f"{name}_bias"])
            if w.ndim == 2:
                return record(name, device.multiply(x, w.T) + bias)
            return record(name, device.convolve(x, w, stride) + bias[:, None, None])

        y = record("relu1", np.maximum(apply_layer("conv1", operands["x"], stride=2), 0))
        y = record("relu2", np.maximum(apply_layer("conv2", y), 0))
        y = record("flat", apply_layer("conv3", y).reshape(len(y), -1))
        y = np.exp(apply_layer("dense2", record("tanh", np.tanh(apply_layer("dense1", y)))))
        record("softmax", y / y.sum(axis=-1, keepdims=True))
        return tensors
