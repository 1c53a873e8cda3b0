"""Branches, loops, sequences and functions, in small graphs whose arithmetic is exact."""

import numpy as np
import onnx
import pytest

import refkern
from tests.support import DataGenerator, assert_model_matches
from tests.support.onnx_runtimes import run_onnxruntime

X = np.arange(6, dtype=np.float32).reshape(2, 3)
HEADER = '<ir_version: 10, opset_import: ["" : {}, "local" : 1]>'
FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'

LOOP = """g (float[2, 3] x, int64 n, bool go) => (float[2, 3] total, float[T, 2, 3] steps) {
    total, steps = Loop<body = b (int64 i, bool c, float[2, 3] s) => (bool more, float[2, 3] next, float[2, 3] out) {
        limit = Constant<value_int = 2>()
        more = Less(i, limit)
        next = If<then_branch = t () => (float[2, 3] a) { a = Add(s, x) },
                  else_branch = e () => (float[2, 3] m) { m = Mul(s, x) }>(more)
        out = Neg(next)
    }>(n, go, x)
}"""
SCAN = """g (float[2] s, float[2, 3] x) => (float[2] total, float[A, B] steps) {
    total, steps = Scan<num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [%d],
        scan_output_axes = [%d], scan_output_directions = [%d],
        body = b (float[2] a, float[2] item) => (float[2] next, float[2] out) { next = Add(a, item) out = Neg(next) }
    >(s, x)
}"""
BATCHED_SCAN = """g (int64[2] lengths, float[2, 1] s, float[2, 3, 1] x) => (float[2, 1] total, float[2, 3, 1] steps) {
    total, steps = Scan<num_scan_inputs = 1, directions = [1],
        body = b (float[1] a, float[1] item) => (float[1] next, float[1] out) { next = Add(a, item) out = Neg(next) }
    >(lengths, s, x)
}"""
SEQUENCES = """g (float[2, 3] x, int64 at) => (float[A, B] y, float[2] item, int64 count) {
    columns = SplitToSequence<axis = 1, keepdims = 0>(x)
    item = SequenceAt(columns, at)
    fewer = SequenceErase(columns, at)
    longer = SequenceInsert(columns, item, at)
    count = SequenceLength(fewer)
    y = ConcatFromSequence<axis = -1, new_axis = 1>(longer)
}"""
FUNCTIONS = f"""g (float[2, 3] x) => (float[2, 3] y, double[2, 3] z) {{
    a = local.Scale(x)
    b = local.Twice<by = 0.1>(a)
    high = Constant<value_float = 0.1>()
    y = local.Limit(b, high)
    wide = local.Widen(y)
    z = local.Limit(wide)
}}
{FUNCTION} Scale <factor: float = 3.0> (x) => (y) {{ c = Constant<value_float: float = @factor>() y = Mul(x, c) }}
{FUNCTION} Twice <by> (x) => (y) {{
    a = local.Scale<factor: float = @by>(x)
    t = Transpose(a)
    e = Exp(t)
    b = Transpose(e)
    y = local.Scale<factor: float = @by>(b)
}}
{FUNCTION} Limit (x, high) => (y) {{ y = Clip(x, , high) }}
{FUNCTION} Widen (x) => (y) {{ y = Cast<to = 11>(x) }}
"""


def parse_model(text, opset=18):
    return onnx.parser.parse_model(HEADER.format(opset) + text)


@pytest.mark.parametrize(
    ("text", "opset", "feed"),
    [
        *((LOOP, 18, {"x": X, "n": n, "go": go}) for n, go in ((9, True), (2, True), (0, True), (9, False))),
        *((SCAN % choice, 18, {"s": X[:, 1], "x": X}) for choice in ((0, 0, 0), (1, 1, 0), (0, -1, 1))),
        (BATCHED_SCAN, 8, {"lengths": [3, 2], "s": X[:, :1], "x": X[..., None]}),
        *((SEQUENCES, 18, {"x": X, "at": at}) for at in (0, 2, -1, -3)),
    ],
)
def test_matches_onnxruntime(text, opset, feed):
    proto, feed = parse_model(text, opset), {name: np.array(value) for name, value in feed.items()}
    model = refkern.load(proto)
    for content in proto.SerializeToString(), model.format.write(model.file, model.graph):
        for actual, expected in zip(model.run(feed).values(), run_onnxruntime(content, feed), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_observers_see_each_iteration():
    iterations = []

    def record_iteration(executor, operands, results, frame):
        if executor.node.op == "Neg":
            iterations.append(frame.iteration)

    refkern.load(parse_model(LOOP)).run({"x": X, "n": 9, "go": True}, observer=record_iteration)
    assert iterations == [0, 1, 2]


def test_infinite_loop_hits_iteration_limit(monkeypatch):
    monkeypatch.setenv("REFKERN_MAX_ITERATIONS", "50")
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ITERATIONS"):
        refkern.load(parse_model(LOOP.replace("Less(i, limit)", "Identity(c)"))).run({"x": X, "n": 2**62, "go": True})


def test_sequence_position_out_of_range_raises():
    with pytest.raises(refkern.RefkernError, match=r"op 1 SequenceAt.*out of range for a sequence of length 3"):
        refkern.load(parse_model(SEQUENCES)).run({"x": X, "at": 3})


def test_each_call_of_a_function_is_one_node_with_a_bound():
    model, feed = refkern.load(parse_model(FUNCTIONS)), {"x": DataGenerator().floats(2, 3)}
    assert [node.op for node in model.graph.nodes] == ["Scale", "Twice", "Constant", "Limit", "Widen", "Limit"]
    model.graph.outputs = tuple(model.graph.producers)
    tensors = dict(zip(model.graph.outputs, run_onnxruntime(model.format.write(model.file, model.graph), feed)))
    assert assert_model_matches(model, feed, tensors) == 6
    with pytest.raises(AssertionError, match="Twice"):
        assert_model_matches(model, feed, tensors | {"b": tensors["b"] * np.float32(1.00001)})


def test_recursive_function_is_rejected():
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_NESTING"):
        refkern.load(parse_model(FUNCTIONS.replace("Cast<to = 11>(x)", "local.Widen(x)")))


def test_error_names_unknown_op_inside_function():
    with pytest.raises(refkern.RefkernError, match="Unheard"):
        refkern.load(parse_model(FUNCTIONS.replace("Exp(t)", "Unheard(t)"))).run({"x": X})


def test_mixed_input_dtypes_are_rejected():
    model = refkern.load(parse_model("g (float[1] a, float16[1] b) => (float[1] y) { y = Add(a, b) }"))
    with pytest.raises(refkern.RefkernError, match=r"op 0 Add.*mixes float32 and float16"):
        model.run()
