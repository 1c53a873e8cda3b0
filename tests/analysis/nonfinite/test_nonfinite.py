import numpy as np
import pytest

import refkern
from refkern.formats.tensorflow.builder import build_op_model
from refkern.formats.tflite.writer import write
from tests.support import DataGenerator
from tests.support.models import FAILURES, build_onnx_model, get_kinds, get_node_names, get_problems
from tests.support.tflite_graphs import build_graph

INF, NAN = np.inf, np.nan


def run_case(path, **options):
    return refkern.run(FAILURES / path, (FAILURES / path).parent / "input.npz", **options)


def run_body(body, x, precision="declared", **weights):
    model = build_onnx_model(f"(float[N] x) => (float[M] y) {{ {body} }}", **weights)
    return refkern.run(model, np.float32(x), precision=precision)


CORRECT_MODELS = [*FAILURES.glob("*/healthy.*"), *FAILURES.glob("*/source.pb")]


@pytest.mark.parametrize("path", sorted(CORRECT_MODELS), ids=lambda p: f"{p.parent.name}-{p.name}")
def test_correct_models_have_no_findings(path):
    assert not get_problems(run_case(path))


@pytest.mark.parametrize("directory", sorted(FAILURES.glob("onnxref_*")), ids=lambda p: p.name)
def test_values_that_onnx_reference_gets_wrong(directory):
    report = run_case(directory / "model.onnx")
    assert not get_problems(report)
    np.testing.assert_array_almost_equal_nulp(report.outputs["y"], np.load(directory / "expected.npz")["y"], 16)


def test_nan_through_a_rewritten_select():
    nan, lint = get_problems(run_case("where_as_mul/bad.onnx"))
    assert get_node_names(nan) == ["guard__13", "divide"]
    assert nan.get_json_fields()["reason"] == "0/0"
    assert nan.message.endswith("--op 3 --at 0,0,0")
    assert nan.get_mismatch_mask().all()
    assert lint.kind == "select-as-multiply"


def test_nan_in_a_loop():
    (nan,) = run_case("nan_in_loop/bad.onnx").errors
    expected = [("rnn/guard__23", 5), ("rnn/divide", 5), ("rnn_loop", None)]
    assert [(node.name, node.iteration) for node in nan.nodes] == expected


def test_growth_is_reported_at_its_first_layer():
    growth, nan = run_case("bn_training_mode/bad_old_converter.tflite").errors
    assert [node.index for node in growth.nodes] == [0, 19]
    assert "factor of about 100 per layer" in growth.message
    assert "zero variance" in growth.message
    assert nan.kind == "nan"


@pytest.mark.parametrize("start", [0, 3, 7])
def test_growth_that_starts_later(start):
    data = DataGenerator()
    weights = {f"w{i}": data.floats(32, 32, scale=0.25 * (1 if i < start else 30)) for i in range(40)}
    layers = " ".join(f"m{i} = MatMul(r{i}, w{i})  r{i + 1} = Relu(m{i})" for i in range(40))
    report = refkern.run(build_onnx_model(f"(float[4,32] r0) => (float[4,32] r40) {{ {layers} }}", **weights))
    assert (report.findings[0].kind, get_node_names(report.findings[0])[0]) == ("growth", f"m{start}")


@pytest.mark.parametrize(
    ("path", "ops"),
    [
        ("conv_tflite_softplus_overflow/model.tflite", ["EXP"]),
        ("onnx_fp16_layernorm_overflow/model.onnx", ["Pow", "Div"]),
    ],
)
def test_overflow_is_a_warning(path, ops):
    report = run_case(path)
    assert get_kinds(report) == [("warning", "overflow")]
    assert [node.op for node in report.findings[0].nodes] == ops


@pytest.mark.parametrize(
    ("body", "x", "faulty_node", "expected_text"),
    [
        ("a = Div(x, x)  y = Neg(a)", [1, 0], "a", "0/0"),
        ("a = Sqrt(x)  y = Relu(a)", [1, -4], "a", "'x' = -4"),
        ("a = Log(x)  y = Abs(a)", [-1, 2], "a", "logarithm of a negative"),
        ("e = Exp(x)  y = Sub(e, e)", [1, 100], "y", "infinity comes from op 0 Exp"),
        ("e = Log(x)  y = Mul(x, e)", [1, 0], "y", "0 times inf"),
        ("y = Mod <fmod = 1> (x, x)", [1, 0], "y", "remainder"),
        ("a = Sqrt(x)  s = SplitToSequence(a)  y = ConcatFromSequence <axis = 0> (s)", [1, -4], "a", "'x' = -4"),
        ("y = Softmax(x)", [-INF, -INF], "y", "all -inf"),
        ("y = Softmax(x)", [1, NAN], "y", "the input 'x' contains NaN at element [1]"),
        ("y = MatMul(x, w)", [1, 2], "y", "the weight 'w' contains NaN at element [1, 0]"),
    ],
)
def test_nan_causes(body, x, faulty_node, expected_text):
    finding = run_body(body, x, w=[[1, 1], [NAN, 1]]).errors[0]
    assert (finding.kind, get_node_names(finding)[0]) == ("nan", faulty_node)
    assert expected_text in finding.message


@pytest.mark.parametrize(
    ("body", "kind", "expected_text"),
    [
        ("s = Slice(x, zero, zero)  y = ReduceMean(s)", "nan", "input is empty"),
        ("s = Slice(x, zero, zero)  y = ReduceMax(s)", "infinity", "input is empty"),
        ("y = ReduceLogSum(x)", "infinity", "gives infinity"),
    ],
)
def test_empty_reductions_are_not_overflows(body, kind, expected_text):
    (finding,) = get_problems(run_body(body, [0, 0], zero=np.int64([0])))
    assert finding.kind == kind
    assert expected_text in finding.message


def test_training_batch_norm_may_have_no_stored_variance():
    one, none = np.ones(1, np.float32), np.zeros(0, np.float32)
    operands = [np.zeros((1, 2, 2, 1), np.float32), one, one, none, none]
    report = refkern.run(*build_op_model("FusedBatchNormV3", operands, is_training=True, epsilon=0.0))
    assert "0/0" in report.errors[0].get_json_fields()["reason"]


def test_only_the_nan_that_reaches_the_output_is_traced():
    body = "early = Div(x, x)  late = Sqrt(x)  both = Concat <axis = 0> (early, late)  y = Gather(both, indices)"
    (finding,) = run_body(body, [0, 1, -1], indices=np.int64([1, 5])).errors
    assert (get_node_names(finding)[0], finding.get_json_fields()["element"]) == ("late", [2])


@pytest.mark.parametrize(
    "body",
    [
        "q = Div(x, x)  c = Equal(x, zero)  y = Where(c, zero, q)",
        "q = Div(x, x)  c = IsNaN(q)  y = Where(c, zero, q)",
        "q = Div(big, x)  c = Equal(x, zero)  y = Where(c, zero, q)",
        "m = Add(x, minus_inf)  y = Softmax(m)",
        "m = Add(x, lowest)  twice = Add(m, lowest)  y = Softmax(twice)",
        "l = Log(x)  y = Softmax(l)",
        "c = Equal(x, zero)  m = Where(c, minus_inf, x)  half = Mul(m, big)  y = Softmax(half)",
    ],
)
def test_masks_and_discarded_values_are_not_reported(body):
    weights = {"zero": 0, "big": 9, "minus_inf": [-INF, 0], "lowest": [np.finfo("f").min, 0]}
    assert not get_problems(run_body(body, [0, 2], **weights))


def test_nan_that_a_cast_suppresses():
    report = run_body("r = Sqrt(x)  i = Cast <to = 6> (r)  y = Cast <to = 1> (i)", [-1, 4])
    assert get_kinds(report) == [("warning", "hidden-nan")]
    assert get_node_names(report.findings[0]) == ["r", "i"]


def test_float16_names_the_first_op_to_leave_its_range():
    body = "a = Add(x, x)  b = Mul(a, a)  c = Mul(b, b)  y = Tanh(c)"
    assert not get_problems(run_body(body, [1, 200]))
    (finding,) = get_problems(run_body(body, [1, 200], "float16"))
    assert get_node_names(finding) == ["b", "y"]
    assert "1.6e+05 exceeds the float16 maximum" in finding.message


def test_float16_names_an_out_of_range_constant():
    finding = run_body("m = Mul(x, fill)  y = Softmax(m)", [0, 1], "float16", fill=-1e9).errors[0]
    assert "the weight 'fill' contains -1e+09, which exceeds the float16 maximum" in finding.message
    (finding,) = get_problems(run_body("m = Div(x, large)  y = Tanh(m)", [1, 2], "float16", large=1e6))
    assert get_node_names(finding)[0] == "m"
    assert "weight 'large' contains 1e+06" in finding.message


def test_nan_in_a_scan_output_and_in_a_branch():
    scan = build_onnx_model("""(float[4,2] x) => (float[4,2] y) {
        y = Scan <num_scan_inputs = 1, body = b (float[2] row) => (float[2] root) { root = Sqrt(row) }> (x) }""")
    x = np.float32([[1, 1], [1, 1], [1, -1], [-1, 1]])
    (finding,) = refkern.run(scan, x).errors
    assert (finding.nodes[0].op, finding.nodes[0].iteration, finding.get_json_fields()["element"]) == ("Sqrt", 2, [1])
    assert "refkern explain" in finding.message.splitlines()[-1]
    branch = build_onnx_model("""(bool c, float[4,2] x) => (float[4,2] y) {
        y = If <then_branch = a () => (t) { t = Log(x) }, else_branch = b () => (e) { e = Abs(x) }> (c) }""")
    (finding,) = refkern.run(branch, [np.True_, x]).errors
    assert [node.op for node in finding.nodes] == ["Log", "If"]
    assert "refkern explain" in finding.message.splitlines()[-1]


def test_nan_from_before_a_scan():
    model = build_onnx_model("""(float[3,2] x) => (float[3,2] y) { r = Sqrt(x)
        y = Scan <num_scan_inputs = 1, body = b (float[2] row) => (float[2] n) { n = Neg(row) }> (r) }""")
    (finding,) = refkern.run(model, np.float32([[1, 1], [1, -1], [1, 1]])).errors
    assert (get_node_names(finding)[0], finding.get_json_fields()["element"]) == ("r", [1, 1])


@pytest.mark.parametrize("style", ["tflite", "while", "frames"])
def test_nan_in_tensorflow_and_tflite_loops(style):
    import tensorflow as tf

    def sum_roots(x):
        body = lambda i, rows: (i + 1, rows + tf.sqrt(x - tf.cast(i, tf.float32)))  # noqa: E731
        return tf.identity(tf.while_loop(lambda i, rows: i < 6, body, (0, tf.zeros(2)))[1], "y")

    if style == "frames":
        tf.compat.v1.disable_control_flow_v2()
    try:
        function = tf.function(sum_roots, autograph=False).get_concrete_function(tf.TensorSpec([2], name="x"))
    finally:
        tf.compat.v1.enable_control_flow_v2()
    if style == "tflite":
        model = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()
    else:
        model = function.graph.as_graph_def().SerializeToString()
    (finding,) = refkern.run(model, np.float32([9, 3.5])).errors
    assert (finding.nodes[0].op.lower(), finding.nodes[0].iteration) == ("sqrt", 4)


def test_an_input_keeps_its_name_inside_a_scan():
    body = "y = Scan <num_scan_inputs = 1, body = b (float row) => (float n) { n = Neg(row) }> (x)"
    (finding,) = run_body(body, [1, 2, NAN]).errors
    assert "the input 'x' contains NaN at element [2]" in finding.message


@pytest.mark.parametrize(
    ("body", "value", "expected"),
    [
        ("q = QuantizeLinear(x, one)  y = DequantizeLinear(q, one)", NAN, [("warning", "hidden-nan")]),
        ("c = IsNaN(x)  y = Where(c, one, x)", NAN, []),
        ("y = Neg(x)", INF, [("warning", "infinity")]),
    ],
)
def test_non_finite_inputs_without_nan_in_the_output(body, value, expected):
    assert get_kinds(run_body(body, [1, value], one=1)) == expected


def test_float16_names_an_epsilon_that_underflows():
    body = "s = Mul(x, x)  t = Add(s, epsilon)  r = Sqrt(t)  y = Div(x, r)"
    nan, cause = get_problems(run_body(body, [0, 1], "float16", epsilon=1e-12))
    assert (get_node_names(nan), get_node_names(cause)) == (["y"], ["t"])


def test_an_output_of_only_nan_has_no_range():
    assert "y: float32[2], 2 NaN" in str(run_body("y = Sqrt(x)", [-1, -2]))


def test_impossible_scale_is_reported_instead_of_its_consequences():
    body = "q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  p = Softmax(d)  y = Cast <to = 6> (p)"
    model = build_onnx_model(f"(float[2] x) => (y) {{ {body} }}", s=INF)
    assert get_kinds(refkern.run(model)) == [("warning", "bad-quantization")]


def test_a_nan_weight_that_is_passed_to_a_tflite_branch():
    pair = (np.float32, (2,))
    branch = build_graph("a b", [("MUL", "a b", "p")], "p", a=pair, b=pair, p=pair)
    if_op = ("IF", "c x w", "y", {"then_subgraph": branch, "else_subgraph": branch})
    model = write(build_graph("x", [if_op], "y", c=np.True_, w=np.float32([1, NAN]), x=pair, y=pair))
    nan, weight = refkern.run(model).errors
    assert [node.op for node in nan.nodes] == ["MUL", "IF"]
    assert "the weight 'w' contains NaN at element [1]" in nan.message
    assert weight.kind == "non-finite-weight"


def test_short_detector_outputs_have_no_top_scores():
    model = build_onnx_model("(float[9] x) => (a, b, c) { a = Neg(x)  b = Abs(x)  c = Relu(x) }")
    assert "top 5" not in str(refkern.run(model))
    assert "top 5" in str(run_body("y = Neg(x)", range(9)))


def test_random_outputs_are_explained():
    assert get_kinds(run_body("n = RandomNormalLike(x)  y = Add(x, n)", [1])) == [("warning", "random-op")]


def test_layer_rows_have_magnitudes():
    rows = run_body("a = Add(x, x)  y = Sqrt(a)", [1, -1]).get_layer_rows()
    np.testing.assert_equal([row["magnitude"] for row in rows], [2, NAN])


@pytest.mark.parametrize(
    ("body", "x", "weights", "attribution"),
    [
        ("y = Sqrt(x)", [-1], {}, "model"),
        ("e = Exp(x) y = Sub(e, e)", [1000], {}, "model"),
        ("y = Add(x, w)", [1], {"w": [NAN]}, "model"),
        ("y = Mul(x, w)", [0], {"w": [INF]}, "model"),
        ("y = Exp(x)", [NAN], {}, "unknown"),
        ("a = Abs(x) y = Sub(a, a)", [INF], {}, "unknown"),
    ],
)
def test_nan_is_attributed_to_the_model_unless_the_input_causes_it(body, x, weights, attribution):
    errors = run_body(body, x, **weights).errors
    assert [error.attribution for error in errors if error.kind == "nan"] == [attribution]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("i = ArgMax(r)  y = Cast <to = 1> (i)", [("warning", "hidden-nan")]),
        ("y = Gather(r, indices)", []),
    ],
)
def test_extremum_suppresses_nan_and_gather_discards_it(body, expected):
    assert get_kinds(run_body(f"r = Sqrt(x)  {body}", [-1, 4], indices=np.int64([1]))) == expected


@pytest.mark.parametrize("op", ["Sign", "ReduceMin"])
def test_exact_ops_that_suppress_an_overflow(op):
    assert get_kinds(run_body(f"e = Exp(x)  y = {op}(e)", [1, 100])) == [("warning", "overflow")]
