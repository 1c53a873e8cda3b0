import numpy as np

from refkern.formats.tflite.builder import make_input, make_output, make_quantization
from tests.formats.tflite.quantized_models import I8, I16, U8, build_family, generate_cases
from tests.support import make_case


def build_unary_sampler(span, output_span, positive=False, **choices):
    def make(sampler):
        attributes = {name: sampler.choose(*values) for name, values in choices.items()}
        return [sampler.sweep_input(span, positive=positive)], sampler.sample_output(output_span), attributes

    return make


def build_saturating_sampler(span, zero_point):
    return lambda sampler: (
        [sampler.sweep_input(sampler.choose(4, 16, 50))],
        sampler.make_fixed_output(span, zero_point),
        {},
    )


def sample_fixed_point_input(sampler):
    return (
        [make_input(sampler.quantized(2000, dtype=I16), make_quantization(2.0 ** -sampler.sample_size(11, 12)))],
        sampler.make_fixed_output(2, 0),
        {},
    )


def sample_negative_slope(sampler):
    """Equal scales, so that a slope of a half or a quarter meets ties."""
    x = sampler.sweep_input(10)
    return [x], [make_output(x.dtype, x.quantization)], {"alpha": sampler.choose(-0.25, -0.5, -1.5)}


FAMILIES = [
    *build_family("RELU", build_unary_sampler(10, 10), I8, U8, I16),
    *build_family("RELU6", build_unary_sampler(16, 12), I8, U8, I16, without={"tflm": "it does not rescale"}),
    *build_family("RELU_N1_TO_1", build_unary_sampler(4, 3), I8, U8, tflm_dtypes=[]),
    *build_family("RELU_0_TO_1", build_unary_sampler(4, 3), I8, U8, tflm_dtypes=[]),
    *build_family("LEAKY_RELU", build_unary_sampler(10, 10, alpha=[0.1, 0.2, 0.25, 0.3, 0.001, 1.5]), I8, U8, I16),
    *build_family("ABS", build_unary_sampler(10, 14), I8, I16),
    *build_family("HARD_SWISH", build_unary_sampler(12, 8), I8, U8),
    *build_family("HARD_SWISH", build_unary_sampler(1, 1), I8),
    *build_family("LOGISTIC", build_saturating_sampler(1, -128), I8, U8, I16),
    *build_family("TANH", build_saturating_sampler(2, 0), I8, U8, I16),
    *build_family("TANH", sample_fixed_point_input, I16),
    *build_family("LOGISTIC", sample_fixed_point_input, I16),
    *build_family("ELU", build_unary_sampler(8, 8), I8),
    *build_family("GELU", build_unary_sampler(8, 8, approximate=[False, True]), I8, U8, I16, tflm_dtypes=[]),
    *build_family("EXP", build_unary_sampler(6, 30), I8, I16, tflm_dtypes=[]),
    *build_family("LOG", build_unary_sampler(20, 10), I8, I16, tflm_dtypes=[]),
    *build_family("SQRT", build_unary_sampler(20, 8, positive=True), I8, I16, tflm_dtypes=[]),
    *build_family("RSQRT", build_unary_sampler(20, 6, positive=True), I8, I16),
    *build_family("LEAKY_RELU", sample_negative_slope, I8, U8, I16),
]
UNITS = make_quantization(1.0)

CASES = [
    *generate_cases(FAMILIES),
    *(
        make_case(op, [make_input(np.int8([-1]), UNITS)], [make_output(I8, UNITS)], rejected="negative")
        for op in ("SQRT", "RSQRT")
    ),
]
