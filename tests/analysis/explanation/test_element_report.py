"""`refkern explain MODEL --op N --at ...`, on numbers that are small enough to verify by calculation."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model
from refkern.formats.tensorflow import builder as tensorflow_builder
from refkern.formats.tflite import builder
from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from refkern.formats.tflite.writer import write
from tests.support import ROOT, SHARED, DataGenerator, needs_shared
from tests.support.tflite_runtimes import run_on_runtime

f32 = np.float32
IMAGE = np.arange(1, 19, dtype=f32).reshape(1, 3, 3, 2)
FILTERS = np.arange(1, 17, dtype=f32).reshape(2, 2, 2, 2)


def build_tflite_model(*arguments, **options):
    graph, feed = builder.build_op_model(*arguments, **options)
    return write(graph), feed


def index_steps(steps):
    return {step["name"]: step["value"] for step in steps}


def test_convolution_corner_in_each_layout():
    """Filter 1 at the last pixel: only its first tap is inside, and gives 17 * 9 + 18 * 10."""
    operands, strides = (
        [make_input(IMAGE), make_constant(FILTERS), make_constant([0.0, -400.0])],
        {"stride_h": 1, "stride_w": 1},
    )
    tflite = build_tflite_model("CONV_2D", operands, [make_output(f32)], **strides, fused_activation_function="RELU")
    first = [x.transpose(0, 3, 1, 2).copy() for x in (IMAGE, FILTERS)]
    onnx = build_op_model("Conv", first, pads=[0, 0, 1, 1])
    tensorflow = tensorflow_builder.build_op_model(
        "Conv2D", [IMAGE, FILTERS.transpose(1, 2, 3, 0).copy()], strides=[1, 1, 1, 1], padding="SAME"
    )
    for model, at, x, w in [
        (tflite, "0,2,2,1", "x[0, 2, 2, 1]", "w[1, 0, 0, 1]"),
        (onnx, "0,1,2,2", "x[0, 1, 2, 2]", "w[1, 1, 0, 0]"),
        (tensorflow, (0, -1, -1, 1), "x[0, 2, 2, 1]", "w[0, 0, 1, 1]"),
    ]:
        data = refkern.explain(*model, at=at).to_json()
        assert data["terms"][0] == {"input": x, "x": 18, "weight": w, "w": 10, "product": 180}
        assert data["window"]["in_padding"] == [[0, 1], [1, 0], [1, 1]]
        assert index_steps(data["steps"])["sum"] == 333
    steps = index_steps(refkern.explain(*tflite, at="0,2,2,1").to_json()["steps"])
    assert steps == {"sum": 333, "bias": -400, "biased sum": -67, "activation": 0, "stored": 0}


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        ("Conv", [(1, 4, 5, 6), (6, 2, 3, 2)], {"group": 2, "dilations": [1, 2], "pads": [1, 0, 0, 2]}),
        ("Gemm", [(7, 3), (5, 7)], {"transA": 1, "transB": 1}),
        ("MatMul", [(2, 1, 3, 4), (5, 4, 2)], {}),
    ],
)
def test_terms_name_the_elements_of_the_users_operands(op, shapes, options):
    operands = [DataGenerator(seed).floats(*shape) for seed, shape in enumerate(shapes)]
    terms = refkern.explain(*build_op_model(op, operands, **options)).to_json()["terms"]
    assert terms
    for term in terms:
        for x, label, value in zip(operands, (term["input"], term["weight"]), (term["x"], term["w"])):
            assert x[tuple(json.loads(label[1:]))] == value


def test_a_tie_gives_each_runtime_its_own_result():
    """An accumulator of 205 times a quarter is 51.25, which rounding twice takes to 52."""
    x = make_input(np.int8([-10, -7, 127]).reshape(1, 1, 1, 3), make_quantization(0.5, -10))
    w = make_constant(np.int8([9, 20, 1]).reshape(1, 1, 1, 3), make_quantization(0.125))
    bias, y = (
        make_constant(np.int32([8]), make_quantization(0.0625)),
        make_output(np.int8, make_quantization(0.25, 5), (1, 1, 1, 1)),
    )
    content, feed = build_tflite_model("CONV_2D", [x, w, bias], [y], stride_h=1, stride_w=1)
    data = refkern.explain(content, feed).to_json()
    assert (data["result"], data["unrounded_code"], data["real_value"]) == (57, 56.25, 13)
    assert index_steps(data["steps"]) == {"sum": 197, "bias": 8, "accumulator": 205}
    reference = {"real multiplier": 0.25, "multiplier": 2**30, "multiply": 103, "shift": 52, "code": 57}
    assert index_steps(data["roundings"][0]["steps"]) == reference
    results = {like: row["steps"][-1]["value"] for row in data["roundings"] for like in row["runtimes"]}
    # On ARM, only the reference kernel rounds an int8 convolution twice.
    arm64_results = {"litert-ref-arm64": 57, "litert-builtin-arm64": 56, "litert-arm64": 56, "litert-cortex-a53": 56}
    assert {like: results.pop(like) for like in arm64_results} == arm64_results
    assert results == {like: run_on_runtime(like, content, list(feed.values()))[0].item() for like in results}
    assert len(results) == 4 and results["litert"] == refkern.explain(content, feed, like="litert").result == 56


def test_an_element_of_a_large_tensor_gets_the_same_steps():
    """-3.75 is -7.5 LSB at scale 0.5, which TFLite Micro rounds away from zero."""
    x = np.zeros(200_000, f32)
    x[-1] = -3.75
    model = build_tflite_model("QUANTIZE", [make_input(x)], [make_output(np.int8, make_quantization(0.5, 3))])
    (row,) = (
        row for row in refkern.explain(*model, at=[len(x) - 1]).to_json()["roundings"] if "tflm" in row["runtimes"]
    )
    assert index_steps(row["steps"]) == {"round": -8, "code": -5}


def test_a_fused_activation_narrows_the_range_of_an_addition():
    a, b = (make_input(np.int8([q]), make_quantization(0.5, 1)) for q in (-9, 3))
    model = build_tflite_model(
        "ADD", [a, b], [make_output(np.int8, make_quantization(1, 7))], fused_activation_function="RELU"
    )
    data = refkern.explain(*model).to_json()
    assert index_steps(data["steps"]) == {"a": -5, "b": 1, "sum": -4, "activation": 0, "unrounded code": 7}
    for row in data["roundings"]:
        assert row["steps"][-1] == {"name": "code", "how": "-4 + zero point 7, clamped to [7, 127]", "value": 7}


def test_batch_norm_reads_the_channel_of_an_nchw_input():
    x, parameters = f32([0, 0, 0, 5]).reshape(1, 2, 1, 2), [Constant(f32([1, value])) for value in (10, 100, 3, 3)]
    data = refkern.explain(*build_op_model("BatchNormalization", [x, *parameters], epsilon=1.0), at="0,1,0,1").to_json()
    assert data["steps"][1] == {"name": "mean", "how": "mean[1]", "value": 3}
    assert (index_steps(data["steps"])["deviation"], index_steps(data["steps"])["normalized"]) == (2, 110)


@pytest.mark.parametrize(("count_include_pad", "mean"), [(0, 4), (1, 2)])
def test_average_pooling_says_whether_padding_counts(count_include_pad, mean):
    model = build_op_model(
        "AveragePool", [f32([[[4, 8]]])], kernel_shape=[2], pads=[1, 0], count_include_pad=count_include_pad
    )
    data = refkern.explain(*model, at="0,0,0").to_json()
    assert (data["window"]["in_padding"], index_steps(data["steps"])["mean"]) == ([[0]], mean)
    assert data["terms"][-1] == {"input": "x[0, 0, 0]", "value": 4}


def test_a_nan_is_chosen_and_traced_to_its_operands():
    data = refkern.explain(*build_op_model("Mul", [f32([1, np.inf, 9]), f32([0])])).to_json()
    assert (data["at"], data["result"], index_steps(data["steps"])) == ([1], "nan", {"a": "inf", "b": 0, "Mul": "nan"})


def test_other_ops_show_operands_and_result():
    moved = refkern.explain(*build_op_model("Transpose", [f32([[1, 2], [3, 4]])]), at="0,1").to_json()
    assert moved["steps"] == [{"name": "copied", "how": "from x[1, 0]", "value": 3}]
    total = refkern.explain(*build_op_model("ReduceSum", [f32([1, 2])], keepdims=0), at="0").to_json()
    assert (total["result"], total["at"], total["operands"][0]["values"]) == (3, [], "[1, 2]")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "0"}, r"shape \[2, 3\].*--at 1,2"),
        ({"at": "2,0"}, "no element"),
        ({"at": "a,b"}, "comma-separated integers"),
        ({"at": [0.5, 1]}, "comma-separated integers"),
        ({"op": 5}, "No op matches"),
        ({"like": "nobody"}, "No rounding rules"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.explain(*build_op_model("Relu", [np.ones((2, 3), f32)]), **options)


@pytest.mark.parametrize("case", ["where_as_mul", "nan_in_loop", "onnx_fp16_layernorm_overflow"])
def test_the_command_that_a_finding_suggests_works(case):
    directory = ROOT / "tests/failures" / case
    hints = [
        shlex.split(hint)
        for file in sorted(directory.iterdir())
        if file.suffix in (".onnx", ".tflite", ".pb")
        for finding in refkern.run(file, [directory / "input.npz"]).findings
        for hint in re.findall(r"refkern explain [^`\n]*", finding.message)
    ]
    assert hints
    for _, _, model, inputs, _, op, _, at in hints:
        assert not np.isfinite(refkern.explain(model, inputs, op=op, at=at).result)


def test_command_line(tmp_path):
    content, feed = build_tflite_model("MUL", [make_input(f32([2, 3])), make_constant([4.0])], [make_output(f32)])
    (tmp_path / "model.tflite").write_bytes(content)
    np.savez(tmp_path / "input.npz", **feed)
    command = [sys.executable, "-m", "refkern", "explain", tmp_path / "model.tflite", tmp_path / "input.npz"]
    process = subprocess.run([*command, "--op", "0", "--at", "1", "--json"], capture_output=True, check=True)
    assert json.loads(process.stdout)["result"] == 12


@needs_shared
@pytest.mark.parametrize("file", ["tflite/mlperf_resnet8_int8.tflite", "onnx/mnist_cntk_opset7.onnx"])
def test_every_op_of_a_real_model(file):
    model, inputs = refkern.load(path := SHARED / "models" / file), path.with_suffix(".npz")
    tensors = model.run(inputs, keep_all=True)
    for node in model.graph.nodes:
        report = refkern.explain(model, inputs, op=node.index)
        assert report.result == tensors[node.outputs[0]][report.at]
        assert report.explanation.derivation


@pytest.mark.parametrize("rows", [(), (1,), (3,), (2, 3), (3, 1), (2, 2, 2)])
def test_a_fixed_point_softmax_shows_its_reciprocal(rows):
    """Three equal scores add up to 3 * 2^19, and the leading bits of a third are those of 2/3."""
    scores, at = np.full((*rows, 3), [0, 50, 9], np.int8), tuple(n - 1 for n in rows)
    scores[at] = 0
    x, y = make_input(scores, make_quantization(0.1)), make_output(np.int8, make_quantization(1 / 256, -128))
    model, feed = build_tflite_model("SOFTMAX", [x], [y], beta=1.0)
    steps = index_steps(refkern.explain(model, feed, op=0, at=(*at, 1)).to_json()["roundings"][0]["steps"])
    assert (steps["sum"], steps["code"]) == (3 * 2**19, 85 - 128)
    assert steps["reciprocal"] == pytest.approx(2**31 * 2 / 3, rel=1e-8)


def test_table_construction_is_not_among_the_steps():
    x, y = (
        make_input(np.int16([[300, -700]]), make_quantization(0.001)),
        make_output(np.int16, make_quantization(2.0**-15)),
    )
    model, feed = build_tflite_model("EXP", [x], [y])
    for rounding in refkern.explain(model, feed, op=0, at="0,1").to_json()["roundings"]:
        assert [step["name"] for step in rounding["steps"]] == ["shift", "code"]
