import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
BOXES, SCORES = data.between(0, 1, 30, 4), data.between(0, 1, 30)

CASES = [
    make_case("NonMaxSuppressionV2", BOXES, SCORES, 10, 0.2),
    make_case("NonMaxSuppressionV3", BOXES, SCORES, 30, 0.3, 0.4),
    make_case("NonMaxSuppressionV3", np.float32([[0, 0, 1, 3], [0, 1, 1, 4]]), np.float32([2, 1]), 2, 0.5, 0.0),
    make_case("NonMaxSuppressionV4", BOXES, SCORES, 25, 0.1, 0.4, pad_to_max_output_size=True),
    make_case("NonMaxSuppressionV5", BOXES, SCORES, 25, 0.1, 0.4, 0.0, pad_to_max_output_size=True),
    make_case("NonMaxSuppressionV5", BOXES, SCORES, 25, 0.1, 0.2, 0.5),
]
