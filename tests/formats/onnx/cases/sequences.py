import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()

CASES = [
    make_case("SequenceEmpty", []),
    make_case("Optional", [data.floats(2)]),
    make_case("SequenceConstruct", [data.floats(2), data.floats(3, 1)]),
    *(make_case("SplitToSequence", [data.floats(2, 3)], axis=-1, keepdims=keep) for keep in (0, 1)),
    make_case("SplitToSequence", [data.floats(7, 2), np.int64(3)]),
    make_case("SplitToSequence", [data.floats(7, 2), np.int64([2, 0, 5])]),
    make_case("SplitToSequence", [data.floats(7, 2), np.int64([2, 4])], rejected="cannot be split"),
    make_case("SplitToSequence", [data.floats(7, 2), np.int64([[3], [4]])], rejected="expected a scalar or a vector"),
    make_case("SequenceLength", [data.floats(2)], rejected="float32 for input"),
]
