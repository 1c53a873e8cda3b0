import numpy as np

from refkern.formats.tflite.builder import get_input_values, make_input, make_output, make_quantization
from tests.formats.tflite.quantized_models import I8, I16, U8, build_family, exclude_litert, generate_cases


def sample_quantize(sampler):
    results = sampler.sample_output(10)
    halves = sampler.between(-300, 300, 3, 333, dtype=np.int32) / 2
    return [make_input((halves * results[0].quantization.scale).astype(np.float32))], results, {}


def sample_per_channel(sampler):
    return make_quantization([sampler.sample_scale(0.05) for _ in range(5)], 0, axis=1)


def build_requantize_sampler(dtype):
    return lambda sampler: ([sampler.sweep_input(10)], sampler.sample_output(10, dtype), {})


def sample_concatenation(sampler):
    parts = [sampler.sample_input(10, 3, sampler.sample_size(1, 40), 5) for _ in range(3)]
    if sampler.dtype != U8:
        parts = [make_input(get_input_values(part), parts[0].quantization) for part in parts]
    return parts, [make_output(sampler.dtype, parts[0].quantization)], {"axis": sampler.choose(1, -2)}


FLOAT = [make_output(np.float32)]
FAMILIES = [
    *build_family("QUANTIZE", sample_quantize, I8, U8, I16),
    *build_family(
        "QUANTIZE",
        lambda d: ([make_input(d.floats(4, 5, 3))], [make_output(d.dtype, sample_per_channel(d), (4, 5, 3))], {}),
        I8,
        tflm_dtypes=[],
    ),
    *build_family("QUANTIZE", build_requantize_sampler(I8), I8, U8, I16),
    *build_family("QUANTIZE", build_requantize_sampler(U8), I8, U8),
    *build_family("QUANTIZE", build_requantize_sampler(I16), I8, U8, I16),
    *build_family("QUANTIZE", build_requantize_sampler(np.int32), I16),
    *build_family("QUANTIZE", build_requantize_sampler(np.int32), I8, without=exclude_litert("it has no such kernel")),
    *build_family("DEQUANTIZE", lambda sampler: ([sampler.sweep_input(10)], FLOAT, {}), I8, U8, I16),
    *build_family(
        "DEQUANTIZE",
        lambda sampler: ([make_input(sampler.quantized(4, 5, 3), sample_per_channel(sampler))], FLOAT, {}),
        I8,
        tflm_dtypes=[],
    ),
    *build_family(
        "DEQUANTIZE",
        lambda sampler: ([make_input(sampler.floats(9, dtype=np.float16))], FLOAT, {}),
        np.float16,
        tflm_dtypes=[],
    ),
    *build_family("CONCATENATION", sample_concatenation, I8, U8, I16),
]

CASES = generate_cases(FAMILIES)
