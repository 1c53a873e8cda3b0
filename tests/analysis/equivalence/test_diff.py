import numpy as np
import pytest

import refkern
from refkern.formats.tflite import builder
from refkern.formats.tflite.writer import write
from tests.support import SHARED, DataGenerator, needs_shared
from tests.support.models import (
    FAILURES,
    build_onnx_model,
    edit_model,
    get_kinds,
    get_node_names,
    get_problems,
    replace_weights,
)

TWINS = [
    ("where_as_mul", "source.pb", "healthy.onnx"),
    ("nan_in_loop", "source.pb", "healthy.onnx"),
    ("bn_training_mode", "healthy.pb", "healthy.tflite"),
    ("bn_training_mode", "bad.pb", "bad_today_converter.tflite"),
    ("bn_under_cond", "healthy.pb", "healthy.tflite"),
    ("missing_input", "healthy.pb", "healthy.onnx"),
    ("missing_input", "healthy.onnx", "healthy.tflite"),
]
DATA = DataGenerator()
WEIGHTS = {"w": DATA.floats(4, 3, 3, 3), "b": DATA.floats(4), "v": DATA.floats(64, 5)}
CLASSIFIER = """(float[1,3,6,6] x) => (float[1,5] y) {
    c = Conv(x, w, b)  r = %s(c)  t = Transpose <perm = %s> (r)  f = Flatten(t)  m = MatMul(f, v)  y = %s(m) }"""


def build_classifier(activation="Relu", perm="[0,2,3,1]", head="Softmax"):
    return build_onnx_model(CLASSIFIER % (activation, perm, head), **WEIGHTS)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("case", "source", "converted"), TWINS)
def test_faithful_conversions_are_clean(case, source, converted, given):
    directory = FAILURES / case
    assert not get_problems(
        refkern.diff(directory / source, directory / converted, directory / "input.npz" if given else None)
    )


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("source", ["source.pb", "saved_model"])
def test_select_rewritten_as_a_product(source, given):
    directory = FAILURES / "where_as_mul"
    if source == "saved_model":
        pytest.importorskip("tensorflow")
    (finding,) = refkern.diff(
        directory / source, directory / "bad.onnx", directory / "input.npz" if given else None
    ).errors
    assert get_node_names(finding) == ["guard__13"]
    assert finding.to_json()["source_nodes"][-1]["op"] == "SelectV2"
    assert finding.to_json()["last_match"]["converted"] == "divide:0"
    assert finding.get_mismatch_mask().all()


def test_difference_inside_a_loop():
    directory = FAILURES / "nan_in_loop"
    (finding,) = refkern.diff(directory / "source.pb", directory / "bad.onnx", directory / "input.npz").errors
    assert (finding.nodes[0].name, finding.nodes[0].iteration) == ("rnn/guard__23", 5)


def test_batch_norm_folded_without_statistics():
    directory = FAILURES / "bn_training_mode"
    difference, cause = get_problems(refkern.diff(directory / "bad.pb", directory / "bad_old_converter.tflite"))
    assert difference.nodes[0].index == 0
    assert [node["op"] for node in difference.to_json()["source_nodes"]] == ["Conv2D", "FusedBatchNorm", "Relu"]
    assert "training mode" in cause.message


@pytest.mark.parametrize("file", ["healthy.tflite", "healthy.onnx"])
@pytest.mark.parametrize("change", [lambda w: w * 1.01, np.flip, np.zeros_like], ids=["scaled", "flipped", "zeroed"])
def test_a_fault_in_any_convolution_is_found_there(file, change):
    source, converted = (refkern.load(FAILURES / "missing_input" / name) for name in ("healthy.pb", file))
    layers = [node for node in converted.graph.nodes if node.op in ("Conv", "CONV_2D")]
    assert len(layers) == 4
    for node in layers:
        report = refkern.diff(source, replace_weights(converted, node.inputs[1], change))
        assert report.errors[0].nodes[0].index == node.index


def test_a_dropped_activation_is_blamed_on_the_layer_that_lacks_it():
    source, converted = (refkern.load(FAILURES / "bn_training_mode" / f"healthy.{end}") for end in ("pb", "tflite"))
    node = converted.graph.nodes[7]
    broken = edit_model(converted, node, attributes=node.attributes | {"fused_activation_function": "NONE"})
    (finding,) = refkern.diff(source, broken).errors
    assert finding.nodes[0].index == 7
    assert "leaves out the source's" in finding.message


@pytest.mark.parametrize(
    ("fault", "faulty_op", "words"),
    [
        ({"perm": "[0,1,2,3]"}, "t", "another order"),
        ({"perm": "[0,3,2,1]"}, "t", "another order"),
        ({"activation": "Elu"}, "r", "times what rounding explains"),
        ({"head": "Identity"}, "m", "leaves out the source's op 5 Softmax"),
    ],
)
def test_kinds_of_fault(fault, faulty_op, words):
    (finding,) = refkern.diff(build_classifier(), build_classifier(**fault)).errors
    assert get_node_names(finding)[0] == faulty_op
    assert words in finding.message


def test_a_dropped_activation_is_placed_between_its_neighbours():
    converted = build_classifier("Identity")
    report = refkern.diff(build_classifier(), converted)
    assert report.format_headline().startswith("The converted model lacks the source's Relu after op 0 Conv.")
    assert "between op 0 Conv 'c' and op 4 MatMul 'm'" in report.errors[0].message
    assert report.errors[0].to_json()["last_match"]["source"] == "c"


def test_a_wrong_activation_is_not_blamed_on_the_next_layer():
    assert get_node_names(refkern.diff(build_classifier(), build_classifier("Abs")).errors[0])[0] == "r"


def test_swapped_operands_are_blamed_before_the_layer_that_carries_them():
    text = "(float[4,64] x) => (y) { a = Tanh(x)  c = Concat <axis = 0> (%s)  y = MatMul(c, v) }"
    report = refkern.diff(build_onnx_model(text % "a, x", **WEIGHTS), build_onnx_model(text % "x, a", **WEIGHTS))
    assert get_node_names(report.errors[0])[0] == "c"


def test_a_fault_after_complex_numbers():
    tf = pytest.importorskip("tensorflow")

    def spectrum(w):
        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder(tf.float32, (2, 126), "x")
            tf.tanh(tf.matmul(tf.abs(tf.signal.rfft(x)), w / 100, name="dense"), "y")
        return graph.as_graph_def().SerializeToString()

    report = refkern.diff(spectrum(WEIGHTS["v"]), spectrum(np.flip(WEIGHTS["v"])))
    assert get_node_names(report.errors[0])[0] == "dense"


@pytest.mark.parametrize("faulty", [False, True])
def test_inputs_beyond_the_calibrated_range_are_no_error_and_hide_none(faulty):
    source = build_onnx_model("(float[8,64] x) => (y) { m = MatMul(x, v)  y = Tanh(m) }", v=WEIGHTS["v"] / 8)
    body = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  m = MatMul(d, v)  y = Tanh(m)"
    v = np.flip(WEIGHTS["v"]) if faulty else WEIGHTS["v"]
    converted = build_onnx_model(f"(float[8,64] x) => (y) {{ {body} }}", v=v / 8, s=0.03, z=np.int8(0))
    report = refkern.diff(source, converted, DATA.floats(8, 64, scale=100))
    assert [get_node_names(finding)[0] for finding in report.errors] == ["m"] * faulty


@pytest.mark.parametrize("faulty", [False, True])
def test_a_fault_in_a_faint_branch_of_a_quantized_concatenation(faulty):
    text = "(float[16,64] x) => (y) { a = MatMul(x, u)  c = Concat <axis = 1> (a, x)  y = MatMul(c, v) }"
    u, v = DATA.floats(64, 4, scale=0.005), DATA.floats(68, 8)
    source = build_onnx_model(text, u=u, v=v)
    decoding = "{ u = DequantizeLinear(uq, us)  v = DequantizeLinear(vq, vs) "
    weights = {"us": np.abs(u).max() / 127, "vs": np.abs(v).max() / 127}
    weights |= {"uq": np.int8(np.rint(u / weights["us"])), "vq": np.int8(np.rint(v / weights["vs"]))}
    weights["uq"][:16] *= not faulty
    report = refkern.diff(source, build_onnx_model(text.replace("{", decoding), **weights))
    assert [get_node_names(finding)[0] for finding in report.errors] == ["a"] * faulty


@needs_shared
def test_a_quantized_lstm_that_is_decomposed_agrees_with_a_fused_one():
    models = SHARED / "models"
    assert not get_problems(refkern.diff(models / "onnx/dtln_1.onnx", models / "tflite/dtln_1_dynamic_range.tflite"))


def test_a_fault_that_a_saturated_softmax_hides():
    model = build_classifier()
    report = refkern.diff(model, replace_weights(model, "w", lambda w: w * 1.01), DATA.floats(1, 3, 6, 6, scale=100))
    assert get_node_names(report.errors[0])[0] == "c"


def test_a_wrong_shape_is_found_where_it_starts():
    model = build_classifier()
    report = refkern.diff(model, edit_model(model, model.graph.nodes[0], attributes={"strides": [2, 2]}))
    assert get_kinds(report) == [("error", "divergence"), ("error", "cannot-run")]
    assert get_node_names(report.errors[0])[0] == "c"


@pytest.mark.parametrize(
    "given", [None, DATA.floats(1, 3, 6, 5), DATA.floats(1, 6, 5, 3)], ids=["none", "nchw", "nhwc"]
)
def test_inputs_are_mapped_across_names_and_layouts(given):
    source = build_onnx_model("(float[N,3,6,5] x) => (y) { y = Conv(x, w, b) }", **WEIGHTS)
    body = "t = Transpose <perm = [0,3,1,2]> (image)  c = Conv(t, w, b)  out = Transpose <perm = [0,2,3,1]> (c)"
    report = refkern.diff(source, build_onnx_model(f"(float[1,6,5,3] image) => (out) {{ {body} }}", **WEIGHTS), given)
    assert not get_problems(report)
    assert report.get_json_fields()["aligned"]["share"] == 1


def test_large_inputs_find_an_unstable_formula():
    source = build_onnx_model("(float[64] x) => (y) { y = Softplus(x) }")
    converted = build_onnx_model("(float[64] x) => (y) { e = Exp(x)  s = Add(e, one)  y = Log(s) }", one=1)
    (finding,) = refkern.diff(source, converted).errors
    assert (get_node_names(finding)[0], finding.to_json()["inputs"]) == ("e", "large")


def test_a_scale_moved_between_layers_is_no_fault():
    text = "(float[2,8] x) => (y) { a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, v) }"
    w, v = DATA.floats(8, 8), DATA.floats(8, 8)
    assert not get_problems(refkern.diff(build_onnx_model(text, w=w, v=v), build_onnx_model(text, w=w * 3, v=v / 3)))


@pytest.mark.parametrize("size", [4, 9], ids=["unchanged", "larger"])
@pytest.mark.parametrize("head", ["Identity(r)", "Relu(r)", "Add(r, skip)"])
def test_a_resize_to_the_wrong_size(head, size):
    text = f"(float[1,3,6,6] x) => (y) {{ c = Conv(x, w)  r = Resize(c, , , sizes)  y = {head} }}"
    weights = WEIGHTS | {"skip": DATA.floats(1, 4, 8, 8)}
    source, converted = (build_onnx_model(text, sizes=np.int64([1, 4, n, n]), **weights) for n in (8, size))
    finding = refkern.diff(source, converted).errors[0]
    assert get_node_names(finding)[0] == "r"
    assert f"'sizes' is [1, 4, {size}, {size}], not [1, 4, 8, 8]" in finding.message


@pytest.mark.parametrize("folded", [False, True])
def test_a_wrong_constant_is_blamed_on_the_op_that_computes_it(folded):
    text = "(float[3,5] x) => (y) { %s  y = Add(x, p) }"
    lookup, table = text % "p = Gather(v, rows)", WEIGHTS["v"]
    source = (
        build_onnx_model(text % "", p=table[:3]) if folded else build_onnx_model(lookup, v=table, rows=np.arange(3))
    )
    assert not get_problems(refkern.diff(source, build_onnx_model(lookup, v=table, rows=np.arange(3))))
    (finding,) = refkern.diff(source, build_onnx_model(lookup, v=table, rows=np.arange(1, 4))).errors
    assert get_node_names(finding) == ["p", "y"]


@pytest.mark.parametrize("quantized", [False, True])
def test_a_reshape_that_stops_the_next_op(quantized):
    rounding = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)" if quantized else "d = Identity(x)"
    text = "(float[128] x) => (y) { %s  r = Reshape(d, shape)  y = MatMul(r, v) }"
    source = build_onnx_model(text % "d = Identity(x)", shape=np.int64([2, 64]), **WEIGHTS)
    converted = build_onnx_model(text % rounding, shape=np.int64([64, 2]), s=0.03, z=np.int8(0), **WEIGHTS)
    difference, breakdown = refkern.diff(source, converted).errors
    assert (get_node_names(difference)[0], get_node_names(breakdown)) == ("r", ["y"])
    assert "generated" not in breakdown.message


def test_the_attribute_that_differs_is_named():
    text = "(float[1,3,6,6] x) => (y) { y = Conv <%s> (x, w) }"
    source = build_onnx_model(text % "pads = [1,1,1,1]", **WEIGHTS)
    converted = build_onnx_model(text % "dilations = [1,1], pads = [0,0,2,2]", **WEIGHTS)
    assert "'pads' is [0, 0, 2, 2], not [1, 1, 1, 1]" in refkern.diff(source, converted).errors[0].message


def test_a_wrong_sign_that_repeats_a_sibling():
    text = "(float[8,5] x) => (y) { low = Sub(x, b)  high = %s(x, b)  y = Concat <axis = 1> (low, high) }"
    source, converted = (build_onnx_model(text % op, b=WEIGHTS["v"][0]) for op in ("Add", "Sub"))
    assert get_node_names(refkern.diff(source, converted).errors[0])[0] == "high"


def test_a_bias_with_the_wrong_sign_is_no_omission():
    text = "(float[8,64] x) => (y) { m = MatMul(x, v)  y = %s(m, b) }"
    source, converted = (build_onnx_model(text % op, v=WEIGHTS["v"], b=WEIGHTS["v"][0]) for op in ("Add", "Sub"))
    assert get_node_names(refkern.diff(source, converted).errors[0]) == ["y"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Neg(x)  b = Relu(x)", [("warning", "swapped-outputs")] * 2),
        ("a = Relu(x)  b = Relu(x)", [("error", "divergence")]),
        ("r = Relu(x)  a = Transpose(r)  b = Neg(x)", [("warning", "output-shape")]),
        ("r = Relu(x)  a = Reshape(r, shape)  b = Neg(x)", [("warning", "output-shape")]),
    ],
)
def test_outputs_that_hold_the_right_values_in_the_wrong_place(body, expected):
    text = "(float[3,5] x) => (a, b) { %s }"
    source = build_onnx_model(text % "a = Relu(x)  b = Neg(x)")
    assert get_kinds(refkern.diff(source, build_onnx_model(text % body, shape=np.int64([5, 3])))) == expected


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("rounding", "gain", "faulty"),
    [
        (np.rint, 1, False),
        (np.floor, 1, False),
        (lambda w: np.rint(w.clip(-122, 122)), 1, False),
        (np.rint, 1.04, True),
    ],
    ids=["nearest", "down", "clipped", "wrong-scale"],
)
def test_int8_weights_are_compared_within_one_lsb(rounding, gain, faulty, normalized):
    w, gamma = DATA.floats(4, 8, 3, 3), np.float32([0.5, -2, 1, 3] if normalized else [1] * 4)
    norm = "BatchNormalization <epsilon = 0.0> (c, gamma, zero, zero, one)" if normalized else "Identity(c)"
    text = "(float[1,8,6,6] x) => (y) { %s }"
    source = build_onnx_model(text % f"c = Conv(x, w)  y = {norm}", w=w, gamma=gamma, zero=[0] * 4, one=[1] * 4)
    folded = w * gamma[:, None, None, None]
    scales = np.abs(folded).max(axis=(1, 2, 3), keepdims=True) / 127
    body = """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        w = DequantizeLinear <axis = 0> (quantized, scales)  y = Conv(d, w)"""
    weights = {"quantized": np.int8(rounding(folded / scales).clip(-127)), "scales": scales.ravel() * np.float32(gain)}
    findings = get_problems(refkern.diff(source, build_onnx_model(text % body, s=0.06, z=np.int8(0), **weights)))
    assert [(f.severity, get_node_names(f), f.to_json()["tensor"]) for f in findings] == [
        ("error", ["y"], "quantized")
    ] * faulty


def build_int8_model(text, **weights):
    """The model with each matrix in int8, one scale to a column."""
    stored, decoding = {}, ""
    for name, w in weights.items():
        scales = np.abs(w).max(axis=0) / 127
        stored |= {f"{name}_quantized": np.int8(np.rint(w / scales)), f"{name}_scales": np.float32(scales)}
        decoding += f"{name} = DequantizeLinear({name}_quantized, {name}_scales)  "
    return build_onnx_model(text.replace("{", "{ " + decoding), **stored)


TWO_LAYERS = "(float[8,64] x) => (y) { a = MatMul(x, u)  r = Relu(a)  y = MatMul(r, v) }"
U, V = DataGenerator().floats(2, 64, 64)


@pytest.mark.parametrize("undone", [True, False])
def test_mild_equalization_is_no_fault_in_the_weights(undone):
    factors = np.linspace(0.97, 1.03, 64)
    converted = build_int8_model(TWO_LAYERS, u=U * factors, v=V / factors[:, None] ** undone)
    findings = get_problems(refkern.diff(build_onnx_model(TWO_LAYERS, u=U, v=V), converted))
    assert [finding.to_json()["tensor"] for finding in findings] == ["u_quantized"] * (not undone)


def test_weights_may_be_clipped_short_of_the_last_level():
    u = U.copy()
    u[0, 0], u[1, 0] = 3.2, -4
    converted = build_int8_model(TWO_LAYERS, u=np.where(u == u[0, 0], 3, u), v=V)
    assert not get_problems(refkern.diff(build_onnx_model(TWO_LAYERS, u=u, v=V), converted))


def test_weights_may_be_clipped_block_by_block():
    blocks = U.reshape(4, 16, 64)
    scales = np.abs(blocks).max(axis=1) * np.float32(0.97 / 127)
    quantized = np.int8(np.rint(blocks / scales[:, None]).clip(-127, 127)).reshape(64, 64)
    text = "(float[8,64] x) => (y) { %s  y = MatMul(x, u) }"
    decoding = "u = DequantizeLinear <axis = 0, block_size = 16> (quantized, scales)"
    converted = build_onnx_model(text % decoding, opset=21, quantized=quantized, scales=scales)
    assert not get_problems(refkern.diff(build_onnx_model(text % "", u=U), converted))


def test_one_of_two_factors_may_go_into_the_weights():
    text = "(float[8,64] x) => (y) { f = Constant <value_float = 2.0> ()  a = Mul(x, f)  %s }"
    source = build_onnx_model(text % "b = Mul(a, g)  y = MatMul(b, u)", g=1.1, u=U)
    assert not get_problems(refkern.diff(source, build_int8_model(text % "y = MatMul(a, u)", u=U * 1.1)))


SUMS = """q, s, z = DynamicQuantizeLinear(x)  both = Mul(s, scale)
    m = MatMulInteger(q, quantized, z)  f = Cast <to = 1> (m)"""
DYNAMIC = f"(float[8,64] x) => (y) {{ {SUMS}  y = Mul(f, both) }}"


@pytest.mark.parametrize("outlier", [1, 30, 300])
def test_an_outlier_makes_the_scale_of_dynamic_weights_coarse(outlier):
    u = U.copy()
    u[0, 0] = outlier
    scale = np.abs(u).max() / 127
    converted = build_onnx_model(DYNAMIC, scale=scale, quantized=np.int8(np.rint(u / scale)))
    report = refkern.diff(build_onnx_model("(float[8,64] x) => (y) { y = MatMul(x, u) }", u=u), converted)
    assert "divergence" not in [finding.kind for finding in report.findings]


def test_dynamic_weights_are_compared_within_one_lsb():
    scale = np.abs(U).max() / 127
    converted = build_onnx_model(DYNAMIC, scale=scale * np.float32(1.03), quantized=np.int8(np.rint(U / scale)))
    (error,) = refkern.diff(build_onnx_model("(float[8,64] x) => (y) { y = MatMul(x, u) }", u=U), converted).errors
    assert (get_node_names(error)[0], error.to_json()["tensor"]) == ("m", "quantized")


@pytest.mark.parametrize("faulty", [False, True])
def test_a_mask_that_the_source_applies_another_way_hides_no_fault(faulty):
    text = "(float[8,64] x, int64[64] keep) => (y) { %s  p = Softmax(s)  y = MatMul(p, u) }"
    source = build_onnx_model(text % "c = Cast <to = 9> (keep)  s = Where(c, x, low)", low=-1e9, u=U)
    body = "f = Cast <to = 1> (keep)  n = Sub(one, f)  b = Mul(n, low)  t = Add(x, b)  s = Mul(t, gain)"
    converted = build_onnx_model(text % body, low=-3e38, one=1, gain=1 - faulty / 10, u=U)
    assert (
        bool(get_problems(refkern.diff(source, converted, {"x": U[:8], "keep": np.int64(np.arange(64) < 40)})))
        == faulty
    )


def test_a_quantized_model_that_is_given_first():
    text = "(float[8,64] x) => (y) { %s  y = MatMul(d, u) }"
    quantized = build_onnx_model(
        text % "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)", u=U, s=1, z=np.int8(0)
    )
    correct = refkern.diff(quantized, build_onnx_model(text % "d = Identity(x)", u=U))
    assert not correct.errors
    assert "taken as the conversion" in correct.findings[-1].message
    (error,) = refkern.diff(quantized, build_onnx_model(text % "d = Identity(x)", u=np.flip(U))).errors
    assert "give that one first" in error.message


def test_a_dynamically_quantized_layer_is_blamed_and_not_its_quantizer():
    v = WEIGHTS["v"]
    scale = np.abs(v).max() / 127
    converted = build_onnx_model(DYNAMIC, scale=scale, quantized=np.int8(np.flip(v) / scale))
    report = refkern.diff(build_onnx_model("(float[8,64] x) => (y) { y = MatMul(x, v) }", v=v), converted)
    assert get_node_names(report.errors[0])[0] == "m"


def test_a_refusal_says_which_model_is_meant():
    correct, custom = (build_onnx_model(f"(float[7] x) => (y) {{ y = {op}(x) }}") for op in ("Neg", "vendor.Custom"))
    with pytest.raises(refkern.RefkernError, match="In the source"):
        refkern.diff(custom, correct)
    with pytest.raises(refkern.RefkernError, match="In the converted model"):
        refkern.diff(correct, custom)
    with pytest.raises(refkern.RefkernError, match="made an input of a constant"):
        refkern.diff(correct, build_onnx_model("(float[7] x, float[1] mean) => (y) { y = Sub(x, mean) }"))


def test_unrelated_models_are_refused():
    with pytest.raises(refkern.RefkernError, match="fits none of the source's"):
        refkern.diff(build_classifier(), build_onnx_model("(float[7] z) => (y) { y = Neg(z) }"))


def test_added_error_is_proportional_to_the_scale():
    layers = "a = MatMul(x, w)  {}  b = MatMul({}, w)  {}"
    rounded = "{0}q = QuantizeLinear({0}, {0}s, z)  {1} = DequantizeLinear({0}q, {0}s, z)"
    w = DATA.floats(32, 32, scale=32**-0.5)
    source = build_onnx_model(f"(float[8,32] x) => (y) {{ {layers.format('', 'a', 'y = Identity(b)')} }}", w=w)
    body = layers.format(rounded.format("a", "d"), "d", rounded.format("b", "y"))
    converted = build_onnx_model(f"(float[8,32] x) => (y) {{ {body} }}", w=w, z=np.int8(0), **{"as": 0.4, "bs": 0.04})
    report = refkern.diff(source, converted)
    assert not get_problems(report)
    coarse, fine = report.get_json_fields()["ranking"]
    assert (coarse["name"], fine["name"]) == ("aq", "bq")
    assert round(coarse["added_error"] / fine["added_error"], -1) == 10


@needs_shared
def test_a_fault_in_any_layer_of_a_public_int8_model():
    directory = SHARED / "models/tflite"
    source, converted = (refkern.load(directory / f"mlperf_resnet8_{end}.tflite") for end in ("float", "int8"))
    assert not get_problems(refkern.diff(source, converted))
    for node in converted.graph.nodes:
        if node.op in ("CONV_2D", "FULLY_CONNECTED"):
            for change in lambda w: np.roll(w, 1), lambda w: np.rint(w * 0.95):
                report = refkern.diff(source, replace_weights(converted, node.inputs[1], change))
                assert report.errors[0].nodes[0].index == node.index


def test_a_small_bias_that_the_source_has_fused_is_kept():
    """The biased product looks like the source's plain one, within quantization. It must not be replaced by it."""
    v = WEIGHTS["v"]
    scale, bias = np.abs(v).max() / 127, np.full(v.shape[1], 0.15, np.float32)
    text, one = "(float[8,64] x) => (y) { %s }", np.eye(v.shape[1], dtype=np.float32)
    body = f"{SUMS}  p = Mul(f, both)  a = Add(p, bias)  y = MatMul(a, back)"
    back = np.roll(one, 1, 0) + one
    converted = build_onnx_model(text % body, scale=scale, quantized=np.int8(np.rint(v / scale)), bias=bias, back=back)
    source = build_onnx_model(text % "p = MatMul(x, v)  y = Gemm(p, back, bias)", v=v, back=back, bias=bias @ back)
    report = refkern.diff(source, converted)
    assert not report.findings


@pytest.mark.parametrize(("shift", "severities"), [(0, []), (0.001, []), (0.04, ["warning"]), (0.15, ["error"])])
def test_a_wrong_bias_is_found_under_the_noise_of_its_product(shift, severities):
    """The products are about 8 in size, and quantizing them costs about 1%, or 0.08."""
    v, bias = WEIGHTS["v"], np.full(5, 0.01, np.float32)
    scale, text = np.abs(v).max() / 127, "(float[8,64] x) => (y) { %s  y = Add(p, bias) }"
    body = f"{SUMS}  p = Mul(f, both)"
    converted = build_onnx_model(text % body, scale=scale, quantized=np.int8(np.rint(v / scale)), bias=bias + shift)
    findings = refkern.diff(build_onnx_model(text % "p = MatMul(x, v)", v=v, bias=bias), converted).findings
    assert [finding.severity for finding in findings] == severities
    assert all((get_node_names(finding), finding.to_json()["tensor"]) == (["y"], "bias") for finding in findings)


def test_a_model_with_only_its_weights_quantized_may_come_first():
    scale, quantized = np.abs(U).max() / 7, np.int8(np.rint(U / np.abs(U).max() * 7))
    x, y = builder.make_input(U[:8]), [builder.make_output(np.float32)]
    weights = builder.make_constant(quantized, builder.make_quantization(scale)), builder.make_constant(U)
    hybrid, plain = (write(builder.build_op_model("FULLY_CONNECTED", [x, w], y)[0]) for w in weights)
    report = refkern.diff(hybrid, plain, U[:8])
    assert not report.errors
    assert "taken as the conversion" in report.findings[-1].message


def test_swapping_the_models_does_not_hide_a_nan():
    text = "(float[8,64] x) => (y) { %s }"
    body = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
    quantized = build_onnx_model(text % body, opset=21, s=2e-4, z=np.int16(0))
    (error,) = refkern.diff(quantized, build_onnx_model(text % "p = Mul(x, x)  y = Div(p, x)")).errors
    assert "all-zero inputs" in error.message


def test_output_of_only_nan_is_not_verified():
    text = "(float[1,64] x) => (float[1,5] y) { a = Abs(x)  n = Neg(a)  l = Log(n)  y = MatMul(l, v) }"
    report = refkern.diff(build_onnx_model(text, v=WEIGHTS["v"]), build_onnx_model(text, v=WEIGHTS["v"][::-1]))
    assert (report.exit_code, report.to_json()["coverage"]) == (2, {"verified": 0, "total": 1})
    assert "agrees" not in str(report)


def test_text_output_is_compared():
    text = """(float[4] x) => (float[4] y, string[1] label) {
        y = Relu(x)  i = ArgMax(x)  label = Gather(labels, i) }"""
    source, converted = (build_onnx_model(text, labels=np.array(list(labels), object)) for labels in ("abcd", "dcba"))
    assert refkern.diff(source, source).format_headline().endswith("Verified 2 of 2 outputs.")
    assert [get_node_names(error) for error in refkern.diff(source, converted).errors] == [["label"]]


def test_renamed_output_that_repeats_another_is_an_error():
    source = build_onnx_model(
        "(float[8] x) => (float[8] boxes, float[8] scores) { boxes = Tanh(x)  scores = Sigmoid(x) }"
    )
    converted = build_onnx_model(
        "(float[8] x) => (float[8] out0, float[8] out1) { out0 = Tanh(x)  out1 = Identity(out0) }"
    )
    assert [error.attribution for error in refkern.diff(source, converted).errors] == ["converter"]


def test_large_integers_are_compared_exactly():
    text = "(int64[2] x) => (int64[2] y) { y = Add(x, c) }"
    source, converted = (build_onnx_model(text, c=np.int64([offset, offset])) for offset in (1, 2))
    (error,) = refkern.diff(source, converted, np.int64([2**60, 2**61])).errors
    assert f"gives {2**60 + 2} for the source's {2**60 + 1}" in error.message


def test_output_of_another_shape_does_not_agree():
    text = "(float[32] x) => (float[a,b] y) { t = Tanh(x)  y = Reshape(t, shape) }"
    report = refkern.diff(*(build_onnx_model(text, shape=np.int64(shape)) for shape in ([4, 8], [2, 16])))
    assert (get_kinds(report), report.exit_code) == ([("error", "output-shape")], 1)
    assert "agrees" not in str(report)
