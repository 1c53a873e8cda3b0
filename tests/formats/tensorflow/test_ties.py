"""Where an op has several valid results, its tie test accepts each of them and nothing else."""

import numpy as np
import pytest

import refkern
from refkern.formats.tensorflow.builder import build_op_model
from tests.support import make_case

F32, I32 = np.float32, np.int32
BOXES, SCORES = F32([[0, 0, 1, 3], [0, 0, 1, 3], [0, 1, 1, 4]]), F32([0.9, 0.9, 0.5])
DECAYED = 0.5 * np.exp(-1)  # The last box overlaps the two identical ones with an IoU of 1/2, and sigma is 1/8.

# A case, alternative valid outputs, and invalid outputs.
TIES = [
    (make_case("TopKV2", F32([5, 9, 5]), 2), [F32([9, 5]), I32([1, 2])], [F32([9, 4]), I32([1, 2])]),
    (make_case("Cast", F32([1.5, 3e10]), DstT=I32), [I32([1, 7])], [I32([2, 7])]),
    (
        make_case("NonMaxSuppressionV5", BOXES, SCORES, 2, 0.9, 0.0, 0.125),
        [I32([1, 2]), F32([0.9, DECAYED]), I32(2)],
        [I32([1, 2]), F32([0.9, 0.5]), I32(2)],
    ),
]


@pytest.mark.parametrize(("row", "valid", "invalid"), TIES, ids=[row.op for row, _, _ in TIES])
def test_tie_test_accepts_only_valid_outputs(row, valid, invalid):
    verdicts = []

    def run_tie_test(executor, operands, results, frame):
        for outputs in valid, invalid:
            verdicts.append(
                executor.adapter.tie(executor, list(map(np.asarray, outputs)), *operands, **executor.node.attributes)
            )

    content, feed = build_op_model(row.op, row.arguments, **row.options)
    refkern.load(content).run(feed, observer=run_tie_test)
    assert verdicts == [True, False]
