"""Every TensorFlow case against TensorFlow, or against a result worked out from its documentation."""

import numpy as np
import pytest
from tensorflow.python.framework import op_def_registry

import refkern
from refkern.formats.tensorflow.builder import build_op_model
from refkern.formats.tensorflow.format import FORMAT
from refkern.formats.tensorflow.messages import GraphDef
from refkern.formats.tensorflow.references import OUTPUT_ARGUMENTS
from refkern.formats.tensorflow.tensors import write_array
from refkern.ir.graph import Node
from refkern.ir.traits import OpCategory
from tests.formats.tensorflow import graphs
from tests.formats.tensorflow.runtime import assert_each_op_matches, run_tensorflow
from tests.support import assert_model_matches, assert_warm_runs_agree, gather_cases

CASES = gather_cases("tests.formats.tensorflow.cases")
KINDS = {adapter.op: adapter.kind for adapter in FORMAT.registry}


def load_case(name):
    row = CASES[name]
    content, feed = build_op_model(row.op, row.arguments, **row.options)
    return refkern.load(content), content, feed


@pytest.mark.parametrize(
    "name", [name for name, row in CASES.items() if not row.rejected and KINDS[row.op] != "random"]
)
def test_case_matches_reference(name):
    model, _, feed = load_case(name)
    if expected := CASES[name].expected:
        assert assert_model_matches(model, feed, dict(zip(model.graph.outputs, expected))) == 1
    else:
        assert assert_each_op_matches(model, feed) == 1


@pytest.mark.parametrize("name", [name for name, row in CASES.items() if KINDS[row.op] == "random"])
def test_random_op_has_tensorflows_distribution(name):
    model, content, feed = load_case(name)
    tensorflow_outputs = run_tensorflow(content, feed, model.graph.outputs)
    for output, actual in model.run(feed).items():
        expected = tensorflow_outputs[output]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        # The Kolmogorov-Smirnov distance, which two samples of one distribution exceed once in 10^7 times.
        points = np.union1d(actual, expected)
        ranks = [np.searchsorted(np.sort(y, None), points, "right") / y.size for y in (actual, expected)]
        assert np.abs(ranks[0] - ranks[1]).max() < 4.2 / np.sqrt(actual.size)


@pytest.mark.parametrize("name", [name for name, row in CASES.items() if not row.rejected])
def test_repeated_runs_are_identical(name):
    assert_warm_runs_agree(*load_case(name)[1:])


@pytest.mark.parametrize("name", [name for name, row in CASES.items() if row.rejected])
def test_invalid_case_raises_with_op_name(name):
    model, _, feed = load_case(name)
    with pytest.raises(refkern.RefkernError, match=f"(?s){CASES[name].op}.*{CASES[name].rejected}"):
        model.run(feed)


def test_every_op_is_tested():
    models = (refkern.load(graphs.build_frozen_graph(name)) for name in graphs.BUILDERS)
    in_graphs = {node.op for model in models for graph in model.graph.walk() for node in graph.nodes}
    assert set(KINDS) - in_graphs - {row.op for row in CASES.values()} == {"BatchNormWithGlobalNormalization"}


@pytest.mark.parametrize(("scaled", "expected"), [(True, 110), (False, 101)])
def test_batch_norm_that_tensorflow_no_longer_builds(scaled, expected):
    proto = GraphDef()
    for name, value in {"x": 5, "mean": 3, "variance": 3, "offset": 100, "scale": 10}.items():
        write_array(np.float32([value]), proto.node.add(name=name, op="Const").attr["value"].tensor)
    node = proto.node.add(name="y", op="BatchNormWithGlobalNormalization", input=[node.name for node in proto.node])
    node.attr["variance_epsilon"].f, node.attr["scale_after_normalization"].b = 1, scaled
    assert refkern.load(proto).run()["y:0"] == expected


def test_signatures_agree_with_tensorflows_definitions():
    for adapter in FORMAT.registry:
        definition = op_def_registry.get(adapter.op)
        names = [argument.name for argument in definition.output_arg]
        assert OUTPUT_ARGUMENTS.get(adapter.op, names[:1] or None) == names, adapter.op
        defaults = adapter.function.__kwdefaults__ or {}
        for attribute in definition.attr:
            kind = attribute.default_value.WhichOneof("value")
            if kind in ("i", "f", "b") and attribute.name in defaults:
                assert defaults[attribute.name] == getattr(attribute.default_value, kind), adapter.op
        assert adapter.function.__doc__, adapter.op


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("Sum", OpCategory.SUM),
        ("AddN", OpCategory.ADD),
        ("Max", OpCategory.EXTREMUM),
        ("Maximum", OpCategory.MAXIMUM),
        ("Where", OpCategory.OTHER),  # Unlike ONNX's, it returns indices.
        ("RandomGamma", OpCategory.RANDOM),
        ("RefSwitch", OpCategory.SWITCH),
    ],
)
def test_category_follows_the_semantics_of_the_op(op, expected):
    assert FORMAT.get_traits(Node(0, op, "", (), ())).category is expected
