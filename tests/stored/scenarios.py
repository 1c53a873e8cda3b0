"""Calls that together give every command's report and every documented finding kind. They use only the public API.

Paths are relative to a working directory that `prepare_directory` has filled, so that no report holds an absolute one.
"""

import inspect
import pkgutil
import sys
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

import refkern

ROOT = Path(__file__).parents[2]
W = np.random.default_rng(0).standard_normal((16, 16)).astype(np.float32)
# The Python of an environment whose ONNX Runtime crashes on any model with a Sinh node.
CRASHING_PYTHON = f"""#!{sys.executable}
import os, runpy, sys
import onnxruntime

class Session(onnxruntime.InferenceSession):
    def __init__(self, model, *arguments, **options):
        if b"Sinh" in (model if isinstance(model, bytes) else open(model, "rb").read()):
            os._exit(3)
        super().__init__(model, *arguments, **options)

onnxruntime.InferenceSession = Session
del sys.argv[: next(index for index, argument in enumerate(sys.argv) if argument.endswith(".py"))]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def prepare_directory(directory):
    (directory / "failures").symlink_to(ROOT / "tests" / "failures")
    (directory / "golden").symlink_to(ROOT / "golden")
    (directory / "crashing_python").write_text(CRASHING_PYTHON)
    (directory / "crashing_python").chmod(0o755)


def describe_callable(path):
    """The parameter names of `module:name`, with "*" before the keyword-only ones. Classes list none."""
    if inspect.isclass(value := pkgutil.resolve_name(path)):
        return "*"
    parameters = inspect.signature(value).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return " ".join([*positional, "*", *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)])


def list_key_paths(value, prefix=""):
    """Every key of a JSON value, such as `.ops.verdict`. Findings are grouped by kind: `.findings[nan].element`."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    prefix += f"[{value['kind']}]" if prefix == ".findings" else ""
    return {
        path for key, item in value.items() for path in (f"{prefix}.{key}", *list_key_paths(item, f"{prefix}.{key}"))
    }


def build_model(body, signature="(float[2] x) => (y)", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {signature} {{ {body} }}')
    for name, value in weights.items():
        array = value if isinstance(value, np.ndarray | np.generic) else np.float32(value)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def run_body(body, x, precision="declared", **weights):
    return refkern.run(build_model(body, **weights), np.float32(x), precision=precision)


def lint_batch_norm(variance):
    body, signature = "y = BatchNormalization(x, one, one, one, variance)", "(float[1,2] x) => (y)"
    return refkern.lint(build_model(body, signature, one=[1, 1], variance=variance))


def diff_bodies(source, converted, outputs="y", **weights):
    signature = f"(float[8,16] x) => ({outputs})"
    return refkern.diff(*(build_model(body, signature, w=W, **weights) for body in (source, converted)))


def diff_quantized_weight():
    quantized = np.int8(np.rint(W * 32))
    quantized[3, 5] += 8
    return diff_bodies("y = MatMul(x, w)", "d = DequantizeLinear(q, s)  y = MatMul(x, d)", q=quantized, s=1 / 32)


def check_case(name, suffix, against, **options):
    return refkern.check(f"failures/{name}/model.{suffix}", f"failures/{name}/input.npz", against=against, **options)


def check_capture(x, y, op_type="Neg", **options):
    return refkern.check(build_model(f"y = {op_type}(x)"), np.float32(x), against={"y": np.float32(y)}, **options)


INT8_CONV = "golden/tflite/conv_2d_int8.tflite"
SCENARIOS = {
    "run_quantized": lambda: refkern.run(INT8_CONV),
    "run_nan": lambda: refkern.run("failures/nan_in_loop/bad.onnx", "failures/nan_in_loop/input.npz"),
    "run_hidden_nan": lambda: run_body("r = Sqrt(x)  i = Cast <to = 6> (r)  y = Cast <to = 1> (i)", [-1, 4]),
    "run_overflow": lambda: run_body("y = Exp(x)", [1, 100]),
    "run_float16": lambda: run_body(
        "a = Add(x, tiny)  b = Div(x, a)  y = Mul(b, huge)", [1, 2], "float16", tiny=1e-12, huge=1e6
    ),
    "run_underflow": lambda: run_body("a = Add(x, tiny)  r = Sqrt(a)  y = Div(x, r)", [0, 2], "float16", tiny=1e-12),
    "run_infinity": lambda: run_body("y = Reciprocal(x)", [0, 1]),
    "run_growth": lambda: refkern.run(
        "failures/bn_training_mode/bad_old_converter.tflite", "failures/bn_training_mode/input.npz"
    ),
    "lint_missing_tensor": lambda: refkern.lint("failures/missing_input/bad.onnx"),
    "lint_cycle": lambda: refkern.lint(build_model("a = Add(x, b)  b = Relu(a)  y = Neg(b)")),
    "lint_repeated_tensor": lambda: refkern.lint(build_model("y = Neg(x)  y = Relu(x)")),
    "lint_batch_norm_training": lambda: refkern.lint("failures/bn_training_mode/bad.pb"),
    "lint_batch_norm_flag": lambda: refkern.lint("failures/bn_under_cond/bad.pb"),
    "lint_batch_statistics": lambda: refkern.lint("failures/bn_training_mode/bad_today_converter.tflite"),
    "lint_missing_variance": lambda: lint_batch_norm([0, 0]),
    "lint_negative_variance": lambda: lint_batch_norm([1, -1]),
    "lint_random_op": lambda: refkern.lint(build_model("n = RandomNormalLike(x)  y = Add(x, n)")),
    "lint_training_output": lambda: refkern.lint(
        build_model(
            "y = Softmax(x)  cost = SoftmaxCrossEntropyLoss(x, labels)", "(float[2,3] x, int64[2] labels) => (y, cost)"
        )
    ),
    "lint_non_finite_weight": lambda: refkern.lint(build_model("y = Mul(x, w)", w=[1, np.nan])),
    "lint_bad_quantization": lambda: refkern.lint(build_model("y = QuantizeLinear(x, s)", s=np.inf)),
    "lint_select_as_multiply": lambda: refkern.lint("failures/where_as_mul/bad.onnx"),
    "show_quantized": lambda: refkern.show(INT8_CONV, nodes=True),
    "show_unsupported_op": lambda: refkern.show(build_model("y = Frobnicate(x)")),
    "diff_divergence": lambda: diff_bodies("m = MatMul(x, w)  y = Tanh(m)", "m = MatMul(x, w)  y = Softsign(m)"),
    "diff_omitted": lambda: diff_bodies(
        "m = MatMul(x, w)  r = Relu(m)  y = MatMul(r, w)", "m = MatMul(x, w)  y = MatMul(m, w)"
    ),
    "diff_weight": diff_quantized_weight,
    "diff_cannot_run": lambda: diff_bodies("t = Tanh(x)  y = MatMul(t, w)", "t = Tanh(x)  y = MatMul(w, t)"),
    "diff_swapped_outputs": lambda: diff_bodies("a = Relu(x)  b = Neg(x)", "a = Neg(x)  b = Relu(x)", "a, b"),
    "diff_output_shape": lambda: diff_bodies("y = Tanh(x)", "t = Tanh(x)  y = Reshape(t, s)", s=np.int64([16, 8])),
    "diff_missing_output": lambda: refkern.diff(
        build_model("y = Relu(x)  z = Neg(x)", "(float[2] x) => (y, z)"), build_model("y = Relu(x)")
    ),
    "diff_undone": lambda: diff_bodies(
        "a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, w)",
        "a = MatMul(x, double_w)  r = Relu(a)  y = MatMul(r, half_w)",
        double_w=2 * W,
        half_w=W / 2,
    ),
    "diff_quantization_loss": lambda: diff_bodies(
        "y = MatMul(x, w)",
        "m = MatMul(x, w)  q = QuantizeLinear(m, s, z)  y = DequantizeLinear(q, s, z)",
        s=6,
        z=np.int8(0),
    ),
    "check_correct": lambda: refkern.check(INT8_CONV, against="litert"),
    "check_wrong_op": lambda: check_capture([1, 2], [-1, 2], repro="wrong_op"),
    "check_hidden_non_finite": lambda: check_case("tfl_div_zero_clamped", "tflite", "litert-ref"),
    "check_invented_non_finite": lambda: check_capture([-np.inf, 1], [np.nan, 1], op_type="Softmax"),
    "check_wrong_together": lambda: check_case("ort_double_qdq", "onnx", "onnxruntime"),
    "check_signal_lost": lambda: check_case("conv_tflite_int8_concat_scale", "tflite", "litert-ref"),
    "check_crash": lambda: refkern.check(
        build_model("a = Neg(x)  y = Sinh(a)"), np.float32([1, 2]), against="onnxruntime", python="./crashing_python"
    ),
    "extract": lambda: refkern.extract(INT8_CONV, op=0, output="extracted"),
    "explain_op": lambda: refkern.explain("prelu"),
    "explain_element": lambda: refkern.explain(INT8_CONV, op=0, at="0,0,0,0"),
    "conform": lambda: refkern.conform(against="litert-ref", op="NEG"),
    "ops": refkern.ops,
}
