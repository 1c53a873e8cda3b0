import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_output
from tests.support import DataGenerator, make_case

data = DataGenerator()
NO_TFLM = {"without": {"tflm": "it lacks the op"}}
TESTED_SEPARATELY = dict.fromkeys(["litert-ref", "litert-builtin", "litert", "tflm"], "test_state bounds its rounding")
FLOAT = [make_output(np.float32)]


def make_bit_generator_case(words, dtype, shape, algorithm, **options):
    results = [make_output(np.uint64), make_output(dtype, shape=shape)]
    state = make_input(data.quantized(words, dtype=np.uint64))
    return make_case("STABLEHLO_RNG_BIT_GENERATOR", [state], results, algorithm=algorithm, **NO_TFLM, **options)


CASES = [
    make_case("RANDOM_UNIFORM", [make_constant([3, 7])], FLOAT, seed=2**40 + 5, seed2=-9, **NO_TFLM),
    make_case("RANDOM_UNIFORM", [make_constant([3, -7])], FLOAT, rejected="negative size"),
    make_case("RANDOM_STANDARD_NORMAL", [make_constant([3, 7])], FLOAT, seed=1, without=TESTED_SEPARATELY),
    *(
        make_case(
            "MULTINOMIAL",
            [make_input(data.floats(3, 6)), make_constant(9)],
            [make_output(dtype)],
            seed=4,
            seed2=5,
            **NO_TFLM,
        )
        for dtype in (np.int32, np.int64)
    ),
    make_bit_generator_case(2, np.uint32, (3, 3), 0),
    make_bit_generator_case(3, np.int64, (5,), 1),
    make_bit_generator_case(2, np.int32, (7,), 2),
    make_bit_generator_case(2, np.uint64, (2, 2), 2),
    make_bit_generator_case(3, np.uint32, (2,), 2, rejected="state cannot have"),
]
