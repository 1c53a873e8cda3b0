"""Every TFLite case against every runtime, under that runtime's profile."""

from dataclasses import fields

import pytest

import refkern
from refkern.formats.tflite.builder import build_op_model
from refkern.formats.tflite.format import FORMAT
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.profiles import Profile
from refkern.formats.tflite.writer import write
from refkern.runtimes.allowances import get_allowances
from tests.support import assert_model_matches, assert_warm_runs_agree, gather_cases
from tests.support.tflite_cases import build_case_model
from tests.support.tflite_runtimes import RESOLVERS, run_on_runtime

CASES = gather_cases("tests.formats.tflite.cases")
RUNTIME_CASES = [
    (name, runtime)
    for name, case in CASES.items()
    for runtime in [*RESOLVERS, "tflm"]
    if not case.rejected and case.expected is None and runtime not in case.without
]


@pytest.mark.parametrize(("name", "runtime"), RUNTIME_CASES)
def test_matches_runtime(name, runtime):
    content, feed = build_case_model(CASES[name])
    model = refkern.load(content)
    actual = dict(zip(model.graph.outputs, run_on_runtime(runtime, content, list(feed.values()))))
    assert assert_model_matches(model, feed, actual, like=runtime, allowances=get_allowances(runtime)) == 1


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.expected is not None])
def test_matches_calculated_result(name):
    content, feed = build_case_model(CASES[name])
    model = refkern.load(content)
    assert assert_model_matches(model, feed, dict(zip(model.graph.outputs, CASES[name].expected))) == 1


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.rejected])
def test_warm_run_equals_cold_run(name):
    assert_warm_runs_agree(*build_case_model(CASES[name]))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.rejected])
def test_error_names_the_node_and_the_reason(name):
    with pytest.raises(refkern.RefkernError, match=f"(?s)op 0 {CASES[name].op}.*{CASES[name].rejected}"):
        build_case_model(CASES[name])


def test_every_op_has_a_case():
    graphs = (
        build_op_model(case.op, *case.arguments, **case.options)[0] for case in CASES.values() if not case.rejected
    )
    covered = {node.op for graph in graphs for subgraph in graph.walk() for node in subgraph.nodes}
    assert {adapter.op for adapter in register} - covered == set()


@pytest.mark.parametrize("op", sorted({case.op for case in CASES.values()}))
def test_adapter_declares_every_rule_that_it_reads(op, monkeypatch):
    accessed = set()

    def record_access(profile, field):
        if not field.startswith("_"):
            accessed.add(field.removesuffix("_delegable"))
        return object.__getattribute__(profile, field)

    monkeypatch.setattr(Profile, "__getattribute__", record_access, raising=False)
    for case in CASES.values():
        if case.op == op and not case.rejected:
            graph, feed = build_op_model(op, *case.arguments, **case.options)
            accessed.clear()
            refkern.load(write(graph)).run(feed)
            assert accessed <= set(FORMAT.get_adapter(graph.nodes[0], graph).rules)


def test_declared_rules_are_the_fields_of_a_profile():
    declared = {rule for adapter in register for rule in adapter.rules}
    assert declared == {field.name.removesuffix("_delegable") for field in fields(Profile)}
