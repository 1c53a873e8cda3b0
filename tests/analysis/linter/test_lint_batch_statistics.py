"""`lint` finds a training-mode batch norm in each decomposition, and no other normalization."""

import numpy as np
import pytest

import refkern
from tests.support.models import build_onnx_model, get_kinds, get_node_names

NORMALIZE = "s = Add(v, epsilon)  r = Sqrt(s)  y = Div(d, r)"
CENTER = "m = ReduceMean(h, axes)  d = Sub(h, m)"
DECOMPOSITIONS = {
    "two passes": f"{CENTER}  q = Mul(d, d)  v = ReduceMean(q, axes)  {NORMALIZE}",
    "one pass": f"{CENTER}  q = Pow(h, two)  e = ReduceMean(q, axes)  p = Mul(m, m)  v = Sub(e, p)  {NORMALIZE}",
    "sums": "m = ReduceSum(h, axes)  a = Div(m, two)  d = Sub(h, a)  q = Mul(d, d)  t = ReduceSum(q, axes)  "
    f"v = Div(t, two)  {NORMALIZE}",
    "sum of squares": f"{CENTER}  t = ReduceSumSquare(d, axes)  v = Div(t, two)  {NORMALIZE}",
    "power": f"{CENTER}  q = Mul(d, d)  v = ReduceMean(q, axes)  r = Pow(v, exponent)  y = Mul(d, r)",
}
CONSTANTS = {"epsilon": 1e-3, "two": 2, "shape": np.int64([2, 4]), "exponent": -0.5, "w": np.eye(4, dtype=np.float32)}
EXPECTED = [("warning", "batch-statistics")]


def lint_graph(shape, body, axes):
    return refkern.lint(build_onnx_model(f"(float{shape} x) => (y) {{ {body} }}", axes=np.int64(axes), **CONSTANTS))


@pytest.mark.parametrize("decomposition", DECOMPOSITIONS)
@pytest.mark.parametrize(
    ("shape", "axes", "is_batch_norm"),
    [
        ([2, 4], [0], True),
        ([2, 3, 4], [0, 1], True),
        ([2, 3, 4], [-3, -1], True),
        ([2, 3, 3, 4], [0, 2, 3], True),
        ([2, 3, 3, 3, 4], [0, 1, 2, 3], True),
        ([2, 3, 4], [-1], False),  # Layer norm.
        ([2, 3, 3, 4], [1, 2], False),  # Instance norm.
        ([2, 3, 3, 2, 4], [1, 2, 4], False),  # Group norm.
        ([1, 3, 4], [0, 1, 2], False),  # The whole tensor.
    ],
)
def test_only_moments_over_the_batch_axis_are_reported(decomposition, shape, axes, is_batch_norm):
    report = lint_graph(shape, f"h = MatMul(x, w)  {DECOMPOSITIONS[decomposition]}", axes)
    assert get_kinds(report) == EXPECTED * is_batch_norm
    assert [get_node_names(finding) for finding in report.findings] == [["m"]] * is_batch_norm


@pytest.mark.parametrize(
    ("body", "axes", "is_batch_norm"),
    [
        ("g = MatMul(x, w)  h = Transpose <perm = [1, 0]> (g)  %s", [1], True),
        ("g = MatMul(x, w)  h = Transpose <perm = [1, 0]> (g)  %s", [0], False),
        # After a Reshape, axis 1 is no longer known to be the batch.
        ("g = MatMul(x, w)  t = Transpose <perm = [1, 0]> (g)  h = Reshape(t, shape)  %s", [1], False),
        ("h = Identity(x)  %s", [0], False),  # Standardized input features.
        ("h = Identity(w)  %s", [0], False),  # Standardized weights.
        (f"h = MatMul(x, w)  {CENTER}  q = Mul(d, d)  v = ReduceMean(q, axes)  y = Sqrt(v)", [0], False),
        ("h = MatMul(x, w)  y = MeanVarianceNormalization <axes = [0]> (h)", [0], True),
        ("h = MatMul(x, w)  y = MeanVarianceNormalization <axes = [1]> (h)", [0], False),
    ],
)
def test_batch_axis_is_followed_from_the_input(body, axes, is_batch_norm):
    report = lint_graph([2, 4], body.replace("%s", DECOMPOSITIONS["two passes"]), axes)
    assert get_kinds(report) == EXPECTED * is_batch_norm
