import numpy as np

from refkern.formats.tflite.builder import get_input_values, make_constant, make_input, make_output, make_quantization
from tests.formats.tflite.quantized_models import I8, I16, U8, build_family, exclude_litert, generate_cases
from tests.support import make_case


def build_binary_sampler(output_span, activation=True):
    def make(sampler):
        operands = [
            sampler.sample_input(span, *shape)
            for span, shape in zip((10, sampler.choose(10, 2)), sampler.sample_operand_shapes())
        ]
        return operands, sampler.sample_output(output_span), sampler.sample_activation() if activation else {}

    return make


def sample_addition(sampler):
    operands, results, attributes = build_binary_sampler(16)(sampler)
    return operands, results, attributes | {"pot_scale_int16": False}


def sample_power_of_two_scales(sampler):
    scales = [2**-12, 2.0 ** -sampler.sample_size(12, 15)][:: sampler.choose(1, -1)]
    operands = [make_input(sampler.quantized(3, 50, dtype=I16), make_quantization(scale)) for scale in scales]
    return operands, [make_output(I16, make_quantization(2**-12))], sampler.sample_activation()


def sample_division(sampler):
    (a, b), results, attributes = build_binary_sampler(4)(sampler)
    # A divisor may not be zero, and the runtimes shift by more than 31 bits when the dividend is small.
    for tensor, least in (a, 20), (b, 1):
        values = get_input_values(tensor)
        values[np.abs(values - tensor.quantization.zero_point) < least] = np.iinfo(sampler.dtype).max
    return [a, b], results, attributes


def sample_prelu(sampler):
    dtype = U8 if sampler.dtype == U8 else I8
    slope = make_constant(sampler.quantized(1, 1, 21, dtype=dtype), sampler.sample_quantization(2, dtype))
    return [sampler.sample_input(10, 1, 9, 9, 21), slope], sampler.sample_output(10), {}


def sample_comparison(sampler):
    span = sampler.choose(0.3, 10)
    return [sampler.sample_input(span, *shape) for shape in sampler.sample_operand_shapes()], [make_output(bool)], {}


FAMILIES = [
    *build_family("ADD", sample_addition, I8, U8, I16),
    *build_family("ADD", sample_power_of_two_scales, I16),
    *build_family("SUB", sample_addition, I8, U8, I16),
    *build_family("SUB", sample_power_of_two_scales, I16),
    *build_family("MUL", build_binary_sampler(40), I8, U8, I16),
    *build_family("DIV", sample_division, I8, U8, I16, tflm_dtypes=[I8]),
    *build_family("SQUARED_DIFFERENCE", build_binary_sampler(100, activation=False), I8),
    *build_family(
        "SQUARED_DIFFERENCE",
        build_binary_sampler(100, activation=False),
        I16,
        without=exclude_litert("it has no int16 kernel"),
    ),
    *build_family("PRELU", sample_prelu, I8, U8, I16, tflm_dtypes=[I8]),
]
COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
FAMILIES += [
    recipe for op in COMPARISONS for recipe in build_family(op, sample_comparison, I8, U8, I16, tflm_dtypes=[I8])
]
UNITS = make_quantization(1.0)
# 0.001, 0.002 and 0.003 against 0.002 three times.
THOUSANDTHS = [
    make_input(np.int16([1, 2, 3]), make_quantization(0.001)),
    make_input(np.int16([1, 1, 1]), make_quantization(0.002)),
]

CASES = [
    *generate_cases(FAMILIES),
    make_case(
        "DIV",
        [make_input(np.int8([1]), UNITS), make_input(np.int8([0]), UNITS)],
        [make_output(I8, UNITS)],
        rejected="divisor is zero",
    ),
    make_case("LESS", THOUSANDTHS, [make_output(bool)], expected=[np.array([True, False, False])]),
    make_case("EQUAL", THOUSANDTHS, [make_output(bool)], expected=[np.array([False, True, False])]),
]
