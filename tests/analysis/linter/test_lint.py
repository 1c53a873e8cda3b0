from dataclasses import replace

import numpy as np
import pytest

import refkern
from tests.support import SHARED, needs_shared
from tests.support.models import (
    FAILURES,
    build_onnx_model,
    edit_model,
    get_kinds,
    get_node_names,
    get_problems,
    replace_weights,
)

NORM = "(float[2,3,4] x) => (float[2,3,4] y) { y = BatchNormalization %s (x, one, zero, zero, variance) }"
BRANCH = "y = If <then_branch = a () => (t) { t = %s }, else_branch = b () => (e) { e = Abs(x) }> (c)"
MASKED = "c = Greater(x, zero)  m = Cast <to = 1> (c)  %s  y = Mul(m, q)"
STATISTICS = {"one": np.ones(3, "f"), "zero": np.zeros(3, "f")}


@pytest.mark.parametrize("path", sorted(FAILURES.glob("*/healthy.*")), ids=lambda p: f"{p.parent.name}-{p.name}")
def test_correct_models_have_no_findings(path):
    assert not get_problems(refkern.lint(path))


@needs_shared
def test_public_models_have_no_false_positive():
    paths = [path for path in (SHARED / "models").glob("*/*") if path.suffix in (".onnx", ".tflite")]
    assert paths
    found = {path.name: findings for path in paths if (findings := get_kinds(refkern.lint(path)))}
    assert found == {"person_detect_int8.tflite": [("warning", "bad-quantization")]}  # LiteRT rejects that file.


def test_batch_norm_in_training_mode():
    (finding,) = refkern.lint(FAILURES / "bn_training_mode/bad.pb").errors
    assert get_node_names(finding) == [f"block{i}/FusedBatchNorm" for i in range(24)]
    assert "training mode, with no moving statistics" in finding.message
    report = refkern.lint(FAILURES / "bn_training_mode/bad_today_converter.tflite")
    assert get_kinds(report) == [("warning", "batch-statistics")]
    assert report.findings[0].nodes[0].index == 1


def test_conditional_batch_norm_and_live_dropout():
    flag, dropout = refkern.lint(FAILURES / "bn_under_cond/bad.pb").errors
    assert get_node_names(flag) == [f"conv{i}/BatchNorm/cond/FusedBatchNorm{end}" for i in (1, 2) for end in ("", "_1")]
    assert flag.get_json_fields()["flag"] == "is_training:0"
    assert (dropout.kind, get_node_names(dropout)) == ("live-dropout", ["dropout/random_uniform/RandomUniform"])


@pytest.mark.parametrize("file", ["bad.pb", "bad.onnx", "bad.tflite"])
def test_missing_tensor(file):
    (finding,) = refkern.lint(FAILURES / "missing_input" / file).errors
    assert finding.get_json_fields()["tensor"].removesuffix(":0") == "Add_2"
    assert set(get_node_names(finding)) == {"batchnorm_2/mul_1", "Square"}
    assert len(finding.get_json_fields()["broken_outputs"]) == 2


def test_missing_tensor_with_an_unaffected_output():
    (finding,) = refkern.lint(FAILURES / "missing_input/bad_leftover_only.pb").errors
    assert finding.get_json_fields() == {
        "tensor": "Add_9:0",
        "broken_outputs": ["train_attention:0"],
        "working_outputs": ["logits:0"],
    }


def test_missing_tensor_read_inside_a_branch():
    model = build_onnx_model("""(bool c, float[2] x) => (float[2] y, float[2] z) {
        y = If <then_branch = a () => (float[2] t) { t = Neg(missing) },
                else_branch = b () => (float[2] e) { e = Abs(x) }> (c)
        z = Relu(x) }""")
    (finding,) = refkern.lint(model).errors
    assert [node.op for node in finding.nodes] == ["Neg", "If"]
    assert finding.get_json_fields()["working_outputs"] == ["z"]


def test_cycle():
    model = build_onnx_model("(float[2] x) => (float[2] y) { a = Add(x, b)  b = Relu(a)  y = Neg(b) }")
    (finding,) = refkern.lint(model).errors
    assert (finding.kind, set(get_node_names(finding))) == ("cycle", {"a", "b"})


@pytest.mark.parametrize(
    ("attributes", "variance", "expected"),
    [
        ("", [1, 2, 0], []),
        ("", [1, -2, 1], [("error", "negative-variance")]),
        ("", [0, 0, 0], [("error", "missing-variance")]),
        ("", [1, np.nan, 1], [("error", "non-finite-weight")]),
        ("<training_mode = 1>", [1, 2, 1], [("error", "batch-norm-training")]),
    ],
)
def test_onnx_batch_norm(attributes, variance, expected):
    assert get_kinds(refkern.lint(build_onnx_model(NORM % attributes, variance=variance, **STATISTICS))) == expected


@pytest.mark.parametrize(
    ("body", "weights", "expected"),
    [
        ("y = Dropout(x, r, t)", {"r": 0.5, "t": np.True_}, [("error", "live-dropout")]),
        ("y = Dropout(x, r, t)", {"r": 0.5, "t": np.False_}, []),
        ("y = Dropout(x)", {}, []),
        ("n = RandomNormalLike(x)  y = Add(x, n)", {}, [("warning", "random-op")]),
        ("unused = RandomNormalLike(x)  y = Neg(x)", {}, []),
        ("y = MatMul(x, w)", {"w": [[1, np.inf], [0, 1]]}, [("error", "non-finite-weight")]),
        ("y = Gemm(x, x, mask)", {"mask": [0, -np.inf]}, []),
        ("y = Add(x, mask)", {"mask": [0, -np.inf]}, []),
        ("c = Less(x, w)  y = Where(c, fill, x)", {"w": 0, "fill": np.nan}, []),
        ("v = Add(w, e)  s = Sqrt(v)  y = Div(x, s)", {"w": [1, -1], "e": 1e-3}, [("error", "negative-variance")]),
        ("q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)", {"s": 0}, [("error", "bad-quantization")]),
        ("q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)", {"s": 0.1}, []),
        ("y = Div(x, w)", {"w": np.nan}, [("error", "non-finite-weight")]),
        ("y = MatMul(x, w)", {"w": [[1, -np.inf], [1, 1]]}, [("error", "non-finite-weight")]),
        ("w = Constant <value_floats = [1.0, nan]> ()  y = Add(x, w)", {}, [("error", "non-finite-weight")]),
        (BRANCH % "MatMul(x, w)", {"c": np.True_, "w": [np.nan, 1]}, [("error", "non-finite-weight")]),
        (BRANCH % "Add(x, mask)", {"c": np.True_, "mask": [-np.inf, 0]}, []),
        ("y = QuantizeLinear <axis = 0> (x, s)", {"s": [1, 2]}, []),
        ("y = QuantizeLinear <axis = 0> (x, s)", {"s": [1, 0]}, [("error", "bad-quantization")]),
        ("y = QuantizeLinear <axis = 0> (x, s)", {"s": [1, 2, 3]}, [("error", "bad-quantization")]),
        ("y = QuantizeLinear(x, s, z)", {"s": 1, "z": np.int8([0, 0])}, [("error", "bad-quantization")]),
        (MASKED % "q = Pow(x, half)", {"zero": 0, "half": 0.5}, [("warning", "select-as-multiply")]),
        (MASKED % "q = Pow(x, two)", {"zero": 0, "two": 2}, []),
        (MASKED % "r = Relu(x)  q = Sqrt(r)", {"zero": 0}, []),
        ("y = Erfc(x)", {}, [("error", "unsupported-op")]),
        ("y = vendor.Custom(x)", {}, [("warning", "unsupported-op")]),
    ],
)
def test_onnx_rules(body, weights, expected):
    assert (
        get_kinds(refkern.lint(build_onnx_model(f"(float[2] x) => (float[2] y) {{ {body} }}", **weights))) == expected
    )


@pytest.mark.parametrize(("divisor", "is_reported"), [("Abs(x)", True), ("Max(x, tiny)", False)])
def test_select_as_multiplication(divisor, is_reported):
    body = f"d = {divisor}  q = Div(x, d)  c = Greater(d, tiny)  m = Cast <to = 1> (c)  y = Mul(q, m)"
    report = refkern.lint(build_onnx_model(f"(float[2] x) => (float[2] y) {{ {body} }}", tiny=1e-6))
    assert [get_node_names(finding) for finding in get_problems(report)] == [["y", "q"]] * is_reported


BLEND = "a = Mul(m, %s)  n = Not(c)  k = Cast <to = 1> (n)  b = Mul(k, x)  y = Add(a, b)"


@pytest.mark.parametrize(
    ("body", "is_reported"),
    [
        ("q = Div(x, d)  " + BLEND % "q", True),
        ("q = Log(d)  t = Tanh(q)  " + BLEND % "t", True),
        ("q = Div(x, d)  a = Mul(q, m)  y = Neg(a)", True),
        ("q = Div(x, tiny)  " + BLEND % "q", False),
        ("s = Add(d, tiny)  q = Div(x, s)  " + BLEND % "q", False),
        ("s = Size(x)  f = Cast <to = 1> (s)  q = Div(x, f)  " + BLEND % "q", False),
        ("n = ReduceSum(m)  q = Div(x, n)  y = Mul(q, m)", False),
        ("p = Softmax(x)  q = Log(p)  y = Mul(q, m)", False),
        ("q = Div(x, d)  s = Add(q, x)  y = Mul(s, m)", False),
    ],
)
def test_select_as_multiplication_on_an_input(body, is_reported):
    model = build_onnx_model(
        f"(float[2] x, float[2] d, bool[2] c) => (y) {{ m = Cast <to = 1> (c)  {body} }}", tiny=1e-6
    )
    assert [get_node_names(finding) for finding in get_problems(refkern.lint(model))] == [["a", "q"]] * is_reported


def test_loss_output():
    model = build_onnx_model("""(float[2,3] x, int64[2] labels) => (float[2,3] y, float cost) {
        y = Softmax(x)  cost = SoftmaxCrossEntropyLoss(x, labels) }""")
    (finding,) = get_problems(refkern.lint(model))
    assert (finding.kind, finding.get_json_fields()["outputs"]) == ("training-output", ["cost"])


@pytest.mark.parametrize(
    "change", [{"scale": np.float32([0])}, {"scale": np.float32([np.nan])}, {"zero_point": np.int64([300])}]
)
def test_impossible_tflite_quantization(change):
    model = refkern.load(FAILURES / "tfl_int8_conv_2d_rounding/model.tflite")
    output = model.graph.get_tensor(model.graph.outputs[0])
    broken = edit_model(model, tensors=[replace(output, quantization=replace(output.quantization, **change))])
    assert get_kinds(refkern.lint(model)) == []
    assert get_kinds(refkern.lint(broken)) == [("error", "bad-quantization")]


@pytest.mark.parametrize("file", ["healthy.tflite", "healthy.pb"])
def test_nan_weights_in_other_formats(file):
    model = refkern.load(FAILURES / "bn_training_mode" / file)
    name = next(name for name, data in model.graph.constants.items() if data.ndim == 4)
    (finding,) = refkern.lint(replace_weights(model, name, lambda w: w * np.nan)).errors
    assert finding.kind == "non-finite-weight"
    assert finding.get_json_fields()["tensor"] == name


def test_layer_norm_on_training_mode_batch_norm_is_not_reported():
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (2, 5, 8), "x")
        rows = tf.reshape(x, (1, 10, 8, 1))
        y, _, _ = tf.compat.v1.nn.fused_batch_norm(rows, tf.fill([10], 1.0), tf.fill([10], 0.0), data_format="NCHW")
        tf.reshape(y, (2, 5, 8), "y")
    assert not get_problems(refkern.lint(graph.as_graph_def().SerializeToString()))


@pytest.mark.parametrize(
    ("body", "weights", "expected"),
    [
        ("y = Dropout(x, r, t)", {"r": 0.5, "t": np.True_}, "model"),
        ("y = BatchNormalization <training_mode = 1> (x, one, zero, zero, one)", STATISTICS, "model"),
        ("y = QuantizeLinear(x, s)", {"s": 0}, "quantizer"),
        ("y = Erfc(x)", {}, "converter"),
        ("y = Neg(missing)", {}, "unknown"),
        ("y = Div(x, w)", {"w": np.nan}, "unknown"),
    ],
)
def test_errors_have_an_attribution(body, weights, expected):
    (finding,) = refkern.lint(build_onnx_model(f"(float[2,3] x) => (y) {{ {body} }}", **weights)).errors
    assert finding.to_json()["attribution"] == expected
