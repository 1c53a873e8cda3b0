"""Where an op has several valid results, its tie predicate accepts each of them and nothing else."""

import numpy as np
import pytest

import refkern
from refkern.formats.tflite.builder import build_op_model
from refkern.formats.tflite.writer import write
from tests.support.tflite_cases import make_plain_case

F32, I32 = np.float32, np.int32
BOXES, SCORES = F32([[0, 0, 1, 3], [0, 0, 1, 3], [0, 1, 1, 4]]), F32([0.9, 0.9, 0.5])
DECAYED = 0.5 * np.exp(-1)  # The last box overlaps the two identical boxes with IoU 1/2, and sigma is 1/8.

# A case, alternative valid outputs, and invalid outputs.
TIES = [
    (make_plain_case("ARG_MAX", F32([7, 1, 7]), 0, to=I32), [I32(2)], [I32(1)]),
    (make_plain_case("ARG_MIN", F32([1, 1, 7]), 0, to=I32), [I32(1)], [I32(3)]),
    (
        make_plain_case("TOPK_V2", F32([5, 9, 5]), 2, to=[F32, I32]),
        [F32([9, 5]), I32([1, 2])],
        [F32([9, 4]), I32([1, 2])],
    ),
    (make_plain_case("CAST", F32([1.5, 3e10]), to=I32), [I32([1, -(2**31)])], [I32([2, -(2**31)])]),
    (
        make_plain_case("RESIZE_NEAREST_NEIGHBOR", F32([1, 2]).reshape(1, 1, 2, 1), [1, 6]),
        [F32([1, 1, 1, 1, 2, 2]).reshape(1, 1, 6, 1)],
        [F32([1, 1, 2, 2, 2, 2]).reshape(1, 1, 6, 1)],
    ),
    (
        make_plain_case("NON_MAX_SUPPRESSION_V4", BOXES, SCORES, 3, 0.5, 0.0, to=[I32, I32]),
        [I32([1, 2, 0]), I32(2)],
        [I32([0, 1, 0]), I32(2)],
    ),
    (
        make_plain_case("NON_MAX_SUPPRESSION_V5", BOXES, SCORES, 2, 0.9, 0.0, 0.125, to=[I32, F32, I32]),
        [I32([1, 2]), F32([0.9, DECAYED]), I32(2)],
        [I32([1, 2]), F32([0.9, 0.5]), I32(2)],
    ),
]


@pytest.mark.parametrize(("case", "valid", "invalid"), TIES, ids=[case.op for case, _, _ in TIES])
def test_tie_predicate_accepts_only_valid_outputs(case, valid, invalid):
    verdicts = []

    def record_verdicts(executor, operands, results, frame):
        for outputs in valid, invalid:
            verdicts.append(
                executor.adapter.tie(executor, list(map(np.asarray, outputs)), *operands, **executor.node.attributes)
            )

    graph, feed = build_op_model(case.op, *case.arguments, **case.options)
    refkern.load(write(graph)).run(feed, observer=record_verdicts)
    assert verdicts == [True, False]
