import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from tests.formats.tflite.quantized_models import I8, I16, U8, build_family, exclude_litert, generate_cases
from tests.support import make_case


def build_reduction_sampler(output_span, largest=7):
    def make(sampler):
        x = sampler.sample_input(
            10,
            2,
            sampler.sample_size(1 if largest > 2 else 2, largest),
            sampler.sample_size(2, largest),
            sampler.sample_size(17, 90),
        )
        axes = sampler.choose([1, 2], [1, 2], [2, 1], [2], [-3], [0, 2], *([[3], [1, 1]] if largest > 3 else []))
        same = [make_output(sampler.dtype, x.quantization)]
        results = sampler.choose(sampler.sample_output(output_span), sampler.sample_output(output_span), same)
        return [x, make_constant(axes)], results, {"keep_dims": sampler.choose(False, True)}

    return make


def sample_rows(sampler):
    return [sampler.sample_input(sampler.choose(2, 10, 60), 60, sampler.choose(2, 3, 10, 37, 300))]


def sample_softmax(sampler):
    return sample_rows(sampler), sampler.make_fixed_output(1, -128), {"beta": sampler.choose(1.0, 1.0, 0.7)}


def sample_wide_softmax(sampler):
    return sample_rows(sampler), [make_output(I16, make_quantization(2**-16, -32768))], {"beta": 1.0}


def sample_cumsum(sampler):
    flags = {name: sampler.choose(False, True) for name in ("exclusive", "reverse")}
    x = make_input(
        sampler.quantized(7, 9, 8), make_quantization(sampler.sample_scale(0.04))
    )  # TFLite Micro counts a zero point once too often.
    return [x, make_constant(sampler.sample_size(0, 2))], sampler.sample_output(40), flags


FAMILIES = [
    *build_family("CUMSUM", sample_cumsum, I8, without=exclude_litert("it has no int8 kernel")),
    *build_family("MEAN", build_reduction_sampler(6), I8, U8, I16),
    *build_family("SUM", build_reduction_sampler(40), I8, U8, I16),
    *build_family("REDUCE_PROD", build_reduction_sampler(100, largest=2), I8, I16, tflm_dtypes=[]),
    *build_family("SOFTMAX", sample_softmax, I8, U8, I16),
    *build_family("SOFTMAX", sample_wide_softmax, I8),
    *build_family(
        "LOG_SOFTMAX", lambda sampler: (sample_rows(sampler), sampler.make_fixed_output(16, 127), {}), I8, U8
    ),
    *build_family(
        "L2_NORMALIZATION", lambda sampler: (sample_rows(sampler), sampler.make_fixed_output(2, 0), {}), I8, U8
    ),
]


def make_constant_row_case(op, length, encoding, value, **attributes):
    """Equal inputs. From 512 of them on, the runtimes' fixed-point softmax aborts."""
    x = make_input(np.zeros((1, length), I8), make_quantization(0.1))
    return make_case(op, [x], [make_output(I8, encoding)], expected=[np.full((1, length), value, I8)], **attributes)


CASES = [
    *generate_cases(FAMILIES),
    make_constant_row_case(
        "SOFTMAX", 500, make_quantization(1 / 256, -128), 1 - 128, beta=1.0
    ),  # 256 / 500 rounds to 1.
    make_constant_row_case("SOFTMAX", 9000, make_quantization(1 / 256, -128), -128, beta=1.0),
    make_constant_row_case("LOG_SOFTMAX", 9000, make_quantization(1 / 16, 127), 127 - 146),  # 16 ln 9000 = 145.7
]
