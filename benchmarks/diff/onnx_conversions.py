"""Correct conversions of an ONNX model by ONNX Runtime's own tools. Each reads `source` and writes `target`."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.onnx_model import OnnxModel


class SampleReader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[dict[str, np.ndarray]]) -> None:
        self.samples = iter(samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.samples, None)


def copy_model(source: Path, target: Path, samples: list[np.ndarray]) -> None:
    shutil.copy(source, target)


def optimize(source: Path, target: Path, samples: list[np.ndarray]) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(target), 4
    onnxruntime.InferenceSession(source, options)


def convert_to_float16(source: Path, target: Path, samples: list[np.ndarray]) -> None:
    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.topological_sort(is_deterministic=True)
    onnx.save(model.model, target)


def quantize_static(source: Path, target: Path, samples: list[np.ndarray], activation_type: QuantType) -> None:
    input_name = onnx.load(source).graph.input[0].name
    reader = SampleReader([{input_name: sample} for sample in samples])
    quantization.quantize_static(source, target, reader, per_channel=True, activation_type=activation_type)


def quantize_dynamic(source: Path, target: Path, samples: list[np.ndarray]) -> None:
    quantization.quantize_dynamic(source, target, weight_type=QuantType.QUInt8)


def quantize_to_int4(source: Path, target: Path, samples: list[np.ndarray]) -> None:
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantizer.process()
    quantizer.model.topological_sort()
    onnx.save(quantizer.model.model, target)


CONVERSIONS = {
    "copy": copy_model,
    "optimized": optimize,
    "float16": convert_to_float16,
    "int8": partial(quantize_static, activation_type=QuantType.QInt8),
    "int16x8": partial(quantize_static, activation_type=QuantType.QInt16),
    "dynamic": quantize_dynamic,
    "int4": quantize_to_int4,
}
