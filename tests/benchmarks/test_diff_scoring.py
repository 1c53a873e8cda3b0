import pytest

from benchmarks.diff.cases import Case, Fault
from benchmarks.diff.scoring import Result

WRONG_OP, DROPPED_OP = Fault("op", "", [3], []), Fault("dropped", "", [7], [6])


def build_error(*indices, **keys):
    return {"nodes": [{"index": index} for index in indices], **keys}


@pytest.mark.parametrize(
    ("faults", "errors", "expected"),
    [
        ([], [], "pass"),
        ([], [build_error()], "false-positive"),
        ([WRONG_OP], [], "miss"),
        ([WRONG_OP], [build_error(3, 2)], "pass"),
        ([WRONG_OP], [build_error(2, 3)], "mislocated"),
        ([WRONG_OP], [build_error(2), build_error(3)], "mislocated"),
        ([DROPPED_OP], [build_error(6)], "mislocated"),
        ([DROPPED_OP], [build_error(6, omitted=[{"op": "Relu"}])], "pass"),
        ([DROPPED_OP], [build_error(9, 4, omitted=[{"op": "Relu"}])], "pass"),
        ([DROPPED_OP], [build_error(5, 4, omitted=[{"op": "Relu"}])], "mislocated"),
        ([WRONG_OP, DROPPED_OP], [build_error(3)], "incomplete"),
        ([WRONG_OP, DROPPED_OP], [build_error(3), build_error(7)], "pass"),
    ],
)
def test_outcome_of_a_report(faults, errors, expected):
    assert Result(Case("random-0/copy/variant", "", "", faults), errors).outcome == expected
