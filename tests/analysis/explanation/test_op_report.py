"""`refkern explain OP`."""

import functools
import json

import pytest

import refkern
from refkern.analysis.explanation.catalog import list_entries
from refkern.analysis.explanation.op_report import OpReport
from tests.support import ROOT


def find_ops(name):
    return {(adapter["format"], adapter["op"]) for adapter in refkern.explain(name).to_json()["adapters"]}


@pytest.mark.parametrize("name", ["CONV_2D", "conv", "Conv2D", "CONV", "tf.raw_ops.Conv2D", "FlexConv2D"])
def test_any_spelling_finds_the_op_in_every_format(name):
    assert find_ops(name) == {("tflite", "CONV_2D"), ("onnx", "Conv"), ("tensorflow", "Conv2D")}


def test_synonyms_and_kernel_names_find_ops():
    assert {("onnx", "BatchNormalization"), ("tensorflow", "FusedBatchNormV3")} <= find_ops("batchnorm")
    assert {("tflite", "LOGISTIC"), ("onnx", "Sigmoid")} <= find_ops("sigmoid")
    assert ("onnx", "Col2Im") in find_ops("overlap_add")


def test_unknown_name_suggests_similar_names():
    with pytest.raises(refkern.RefkernError, match="Did you mean SOFTMAX"):
        refkern.explain("sofmax")


def test_a_missing_model_is_not_taken_for_an_op():
    with pytest.raises(refkern.RefkernError, match=r"absent\.onnx") as raised:
        refkern.explain("absent.onnx")
    assert "Did you mean" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        (
            "conv",
            [
                "p * stride + t * dilation",
                "No format flips",
                "sqrt(k)",
                "def conv(",
                "def conv_by_definition(",
                "double rounding",
                "XNNPACK",
            ],
        ),
        ("PRELU", ["x if x >= 0 else slope * x", "ONNX needs [C, 1, 1]", "def prelu(", "multiply: abs(r)"]),
        ("Softmax", ["from opset 13", "exp: 2 * abs(r) * (3 + 2 * abs(x))", "a fixed-point softmax"]),
        ("Sigmoid", ["sigmoid: 4 * r * (1 + abs(minimum(x, 10)))", "in onnxruntime"]),
        ("Exp", ["numpy.exp"]),
        ("reshape", ["Exact"]),
        ("QLinearConv", ["def conv(", "float32 ties-to-even"]),
    ],
)
def test_report_quotes_the_source(name, phrases):
    text = " ".join(str(refkern.explain(name)).split())
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.mark.parametrize(
    ("name", "formula"),
    [("AveragePool", "/ taps inside"), ("AVERAGE_POOL_2D", "/ taps inside"), ("Hardmax", "first largest")],
)
def test_formula_is_not_that_of_an_auxiliary_kernel(name, formula):
    assert formula in refkern.explain(name).to_json()["formula"]


def test_every_op_has_a_summary_a_bound_and_its_source():
    read_lines = functools.cache(lambda file: (ROOT / file).read_text(encoding="utf-8").splitlines())
    for entry in list_entries():
        report = OpReport([], entry.adapter.op, [entry])
        data = json.loads(json.dumps(report.to_json()))
        assert data["meaning"] and data["formula"] and data["error_bound"] and data["sources"], entry.label
        for source in data["sources"]:
            quoted = [line.strip() for line in source["source"].splitlines()]
            actual = read_lines(source["file"])[source["line"] - 1 :][: len(quoted)]
            assert quoted and quoted == [line.strip() for line in actual], entry.label
        assert f"{source['file']}:{source['line']}" in str(report)


def test_every_adapter_that_computes_declares_a_kernel():
    """The exceptions are ONNX adapters whose own body is the op's formula."""
    formula_adapters = """
        Adagrad Adam AffineGrid Celu Dropout FlexAttention GatedAdd LpNormalization Momentum
        NegativeLogLikelihoodLoss Normalizer Scaler Shrink Softsign TfIdfVectorizer
    """
    computing = [entry for entry in list_entries() if entry.adapter.kind in ("rounded", "native", "quantized")]
    missing = {(entry.format, entry.adapter.op) for entry in computing if not entry.adapter.kernels}
    assert missing - {("onnx", op) for op in formula_adapters.split()} == set()
