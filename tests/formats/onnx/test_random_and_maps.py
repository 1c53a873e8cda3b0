"""Ops that do not fit a table of cases: their results are random, or their inputs are maps."""

import numpy as np
import onnx
import pytest

import refkern
from refkern.formats.onnx.builder import build_op_model
from tests.support.onnx_runtimes import run_onnxruntime

COUNT = 40_000
ZEROS = np.zeros(COUNT, np.float32)


@pytest.mark.parametrize(
    ("op", "operands", "options", "dtype", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [COUNT], "mean": 3.0, "scale": 2.0}, "float32", 3, 2),
        ("RandomNormalLike", [ZEROS], {"dtype": 11}, "float64", 0, 1),
        ("RandomUniform", [], {"shape": [COUNT], "low": -1.0, "high": 5.0, "seed": 1.5}, "float32", 2, 3**0.5),
        ("RandomUniformLike", [ZEROS], {}, "float32", 0.5, 12**-0.5),
        ("Bernoulli", [ZEROS + 0.2], {"dtype": 7}, "int64", 0.2, 0.4),
        ("Multinomial", [np.log(np.float32([[2, 8]]))], {"sample_size": COUNT}, "int32", 0.8, 0.4),
    ],
)
def test_random_ops_have_their_distribution_and_are_seeded(op, operands, options, dtype, mean, deviation):
    proto, feed = build_op_model(op, operands, **options)
    model = refkern.load(proto)
    first, second, reloaded = (runner.run(feed)["y0"] for runner in (model, model, refkern.load(proto)))
    assert (first.dtype, first.size) == (dtype, COUNT)
    five_standard_errors = 5 * deviation / COUNT**0.5
    assert abs(first.mean() - mean) < five_standard_errors and abs(first.std() - deviation) < five_standard_errors
    assert np.array_equal(first, reloaded) and not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("key", "node", "result", "value"),
    [
        ("string", 'DictVectorizer<string_vocabulary=["a", "c", "b"]>', "float", {"a": 4.0, "b": 0.1}),
        ("int64", "DictVectorizer<int64_vocabulary=[5, 1]>", "float", {1: 4.0}),
        ("int64", 'CastMap<cast_to="TO_INT64", map_form="DENSE", max_map=1>', "int64", {3: 4.5, 1: -2.0}),
        ("int64", 'CastMap<cast_to="TO_FLOAT", map_form="SPARSE", max_map=5>', "float", {3: 4.5, 1: -2.0}),
        ("int64", 'CastMap<cast_to="TO_STRING", map_form="DENSE", max_map=1>', "string", {3: 4.5}),
    ],
)
def test_maps_become_rows(key, node, result, value):
    proto = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 18, "ai.onnx.ml" : 1]>'
        f"g (map({key}, float) x) => ({result}[1, N] y) {{ y = ai.onnx.ml.{node}(x) }}"
    )
    (expected,) = run_onnxruntime(proto.SerializeToString(), {"x": value})
    np.testing.assert_array_equal(refkern.load(proto).run({"x": value})["y"], expected, strict=True)
