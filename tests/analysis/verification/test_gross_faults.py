"""For every registered op, a zeroed, negated or shuffled output is never verified, and a correct one never wrong."""

import contextlib
import copy
from collections import Counter

import numpy as np
import pytest

import refkern
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.graph_verifier import verify_graph
from refkern.execution.interpreter import run_graph
from refkern.ir.graph import is_float_or_complex
from tests.analysis.verification import sweep_models
from tests.support.gpu_simulation import CONVERSIONS

MODES = ["default", "float16 arithmetic", "float16 tensors", "tf32", "bfloat16"]
MAX_CASES = 4  # Per op and combination of tensor types, besides the long reductions.
REDUCED_MODES = ("tf32", "bfloat16")  # Swept on one case per op.


def corrupt_array(y, fault):
    if fault == "shuffled":
        return np.random.default_rng(0).permutation(y.flatten()).reshape(y.shape)
    if y.dtype.kind in "OSU":
        return np.full_like(y, "" if fault == "zeroed" else "other")
    if fault == "ones":
        return np.ones_like(y)
    if fault == "zeroed":
        return np.zeros_like(y)
    return np.asarray(~y if y.dtype == bool else -y.astype(y.dtype if y.dtype.kind in "iuc" else float)).astype(y.dtype)


def corrupt_value(y, fault):
    if isinstance(y, list):
        return [corrupt_value(item, fault) for item in y]
    if isinstance(y, dict):
        return dict(zip(y, corrupt_array(np.array(list(y.values())), fault).tolist()))
    return corrupt_array(y, fault) if isinstance(y, np.ndarray) else y


def is_gross_difference(expected, actual):
    """By 30% in norm, over the finite elements."""
    if isinstance(expected, list):
        return any(map(is_gross_difference, expected, actual))
    if isinstance(expected, dict):
        expected, actual = (np.array(list(y.values())) for y in (expected, actual))
    if not isinstance(expected, np.ndarray):
        return False
    if expected.dtype.kind in "OSU":
        return bool(np.any(expected != actual))
    expected, actual = expected.astype(complex), actual.astype(complex)
    is_finite = np.isfinite(expected) & np.isfinite(actual)
    return np.linalg.norm((actual - expected)[is_finite]) > 0.3 * np.linalg.norm(expected[is_finite])


def convert_to_float16(graph, feed):
    def convert(x):
        return x.astype(np.float16) if isinstance(x, np.ndarray) and x.dtype == np.float32 else x

    graph = copy.deepcopy(graph)
    for tensor in (tensor for inner in graph.walk() for tensor in inner.tensors.values()):
        if tensor.dtype == np.float32:
            tensor.dtype, tensor.data = np.dtype(np.float16), convert(tensor.data)
    return graph, {name: convert(x) for name, x in feed.items()}


def round_to_bfloat16(y):
    is_float32 = isinstance(y, np.ndarray) and y.dtype == np.float32
    return CONVERSIONS["bfloat16"](y) if is_float32 else y


def sweep_model(model, feed, mode):
    """The failures, and whether any corrupted output was tried."""
    arithmetic = mode if mode in REDUCED_MODES else None
    policy = TolerancePolicy(model.format, float16=mode == "float16 arithmetic", arithmetic=arithmetic)
    graph = model.graph
    values = run_graph(graph, feed, policy.create_context(), keep_all=True)
    if mode != "default" and not any(map(is_float_or_complex, values.values())):
        return [], False
    if mode == "float16 tensors":
        graph, feed = convert_to_float16(graph, feed)
        values = {}
        with contextlib.suppress(refkern.RefkernError):  # Not every op is defined in float16.
            values = run_graph(graph, feed, policy.create_context(), keep_all=True)
    outputs = {name: values[name] for name in graph.outputs if name in values and name in graph.producers}
    if mode == "bfloat16":
        outputs = {name: round_to_bfloat16(y) for name, y in outputs.items()}
    if not outputs:
        return [], False
    results = verify_graph(policy, graph, feed, outputs).results
    failures, is_tried = ["correct output is wrong" for result in results.values() if result.verdict == "wrong"], False
    for name, expected in outputs.items():
        is_zero = isinstance(expected, np.ndarray) and expected.dtype.kind in "fiu" and not expected.any()
        allows_ties = model.format.get_adapter(graph.producers[name], graph).tie  # Then index 1 may be as valid as 0.
        for fault in ["ones"] if is_zero and not allows_ties else ["zeroed", "negated", "shuffled"]:
            if is_gross_difference(expected, actual := corrupt_value(expected, fault)):
                is_tried = True
                result = verify_graph(policy, graph, feed, outputs | {name: actual}).results[graph.producers[name]]
                if result.is_verified:
                    failures.append(f"{fault} {name} is {result.verdict}: {result.reason}")
    return failures, is_tried


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format_name", list(sweep_models.LOADERS))
def test_grossly_wrong_outputs_are_never_verified(format_name, mode):
    failures, swept_ops, case_counts = [], set(), Counter()
    with np.errstate(all="ignore"):
        for name, model, feed in sweep_models.load_models(format_name):
            ops = frozenset(node.op for graph in model.graph.walk() for node in graph.nodes)
            key = ops, frozenset(tensor.dtype for tensor in model.graph.tensors.values())
            if case_counts[key] >= (1 if mode in REDUCED_MODES else MAX_CASES) and not name.startswith("long"):
                continue
            model_failures, is_tried = sweep_model(model, feed, mode)
            failures += [f"{name}: {failure}" for failure in model_failures]
            case_counts[key] += is_tried
            swept_ops |= ops if is_tried else set()
    assert not failures, "\n".join(failures)
    if mode == "default":
        assert {adapter.op for adapter in model.format.registry if adapter.kind != "random"} - swept_ops == set()
    else:
        assert len(swept_ops) > 80
