import numpy as np

from tests.support import make_case

SHAPE, SEED, LOGITS = [100, 200], np.int32([1, 2]), np.float32([[0, 1, 2, -np.inf]])
KEYS = np.uint64([1]), np.uint64([2, 3]), 1
NAMES = ["RandomUniform", "RandomNormal", "TruncatedNormal"]

CASES = [
    *(
        make_case(op, SHAPE, dtype=np.float32, seed=1)
        for op in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
    ),
    *(make_case(f"Stateless{name}", SHAPE, SEED) for name in NAMES),
    *(make_case(f"Stateless{name}V2", SHAPE, *KEYS, dtype=np.float64) for name in NAMES),
    make_case("RandomUniformInt", SHAPE, -2, 3, seed=1),
    make_case("StatelessRandomUniformInt", SHAPE, SEED, np.int64(-2), np.int64(3)),
    make_case("StatelessRandomUniformIntV2", SHAPE, *KEYS, -2, 3),
    make_case("Multinomial", LOGITS, 20000, seed=1),
    make_case("StatelessMultinomial", LOGITS, 20000, SEED, output_dtype=np.int32),
    make_case("RandomShuffle", np.arange(999), seed=1),
    make_case("StatelessRandomGetKeyCounter", SEED),
]
