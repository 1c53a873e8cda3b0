"""Shared test helpers: seeded data, paths, and comparing a runtime's tensors with refkern's."""

import contextlib
import importlib
import os
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

import refkern
from refkern.analysis.numerics.tolerance import preserve_state
from refkern.ir.graph import is_float_or_complex
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded

ROOT = Path(__file__).parents[2]
FAILURES = ROOT / "tests" / "failures"
SHARED = Path(os.environ.get("REFKERN_SHARED", ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public models in ../shared")


class DataGenerator:
    """Seeded arrays. Each table of cases has its own, so that adding a case changes no other table."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def floats(self, *shape, scale=1.0, dtype=np.float32):
        return np.asarray(self.random.standard_normal(shape) * scale).astype(dtype)

    def between(self, low, high, *shape, dtype=np.float32):
        if np.dtype(dtype).kind in "iu":
            return np.asarray(self.random.integers(low, high, shape, dtype, endpoint=True))
        return np.asarray(self.random.uniform(low, high, shape)).astype(dtype)

    def quantized(self, *shape, dtype=np.int8):
        return self.between(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)


@dataclass
class Case:
    """A test case: the arguments of the format's `build_op_model`, and what to compare the result with."""

    op: str
    arguments: tuple
    options: dict
    expected: list | None = None  # Calculated from the specification, where no runtime can validate the op.
    rejected: str | None = None  # Part of the message with which refkern must refuse it.
    without: dict = field(default_factory=dict)  # Runtimes that cannot validate it, each with the reason.


def make_case(op, *arguments, expected=None, rejected=None, without=None, **options):
    return Case(op, arguments, options, expected, rejected, without or {})


def gather_cases(package):
    """The CASES of every module in a package, by a name such as `linear-CONV_2D-3`."""
    modules = (module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__))
    tables = {name: importlib.import_module(f"{package}.{name}").CASES for name in modules}
    return {f"{name}-{row.op}-{index}": row for name, rows in tables.items() for index, row in enumerate(rows)}


def assert_node_matches(executor, operands, results, actual_outputs, allowances=None):
    """A runtime's outputs for these operands equal refkern's: floats within their derived bound, the rest exactly."""
    kind = executor.adapter.kind
    floats = [y for y in (results if kind == "quantized" else [*results, *operands]) if is_float_or_complex(y)]
    for outputs in results, actual_outputs:
        bounds = results
        if floats and kind in ("rounded", "native", "quantized"):
            with np.errstate(all="ignore"), preserve_state(executor):
                bounds = executor.compute_bounds(operands, Arithmetic.of(floats[0].dtype, allowances), outputs)
        for result, bound, values in zip(results, bounds, outputs, strict=True):
            assert_within(executor.node, result, bound, values)


def assert_within(node, result, bound, values):
    if not isinstance(result, np.ndarray):
        return np.testing.assert_equal(result, values)
    assert (result.dtype, result.shape) == (values.dtype, values.shape), node
    if not (isinstance(bound, Bounded) and is_float_or_complex(result)):
        return np.testing.assert_array_equal(result, values, err_msg=str(node))
    with np.errstate(all="ignore"):
        distance, rounded = np.abs(values.astype(bound.dtype) - bound.value), bound.value.astype(result.dtype)
    passes = (distance <= bound.error) | (values == rounded) | (np.isnan(values) & np.isnan(rounded))
    assert passes.all(), f"{node}: {values[~passes][:4]} for {bound.value[~passes][:4]} ± {bound.error[~passes][:4]}"


def assert_model_matches(model, inputs, tensors, *, like=None, allowances=None):
    """Compare each node with a runtime's `tensors`, on the runtime's operands. Returns the node count."""
    compared, before = [], dict(model.state)

    def compare(executor, operands, results, frame):
        names = [name for name in executor.node.outputs if name]
        if frame.parent is None and names and all(name in tensors for name in names):
            actual_outputs = [tensors[name] if name else y for name, y in zip(executor.node.outputs, results)]
            if executor.adapter.kind not in ("random", "control") or len(model.graph.nodes) == 1:
                with preserve_state(executor):
                    model.state.clear()
                    model.state.update(before)
                    assert_node_matches(executor, operands, results, actual_outputs, allowances)
                compared.append(executor.node)
            results[:] = actual_outputs
        before.update(model.state)

    model.run(inputs, like=like, observer=compare)
    return len(compared)


def assert_warm_runs_agree(source, feed):
    """What earlier runs prepared and kept, on another first input, changes nothing in a later run."""
    warm_model, cold_model = refkern.load(source), refkern.load(source)
    other = {name: np.flip(x).copy() if isinstance(x, np.ndarray) else x for name, x in list(feed.items())[:1]}
    for earlier in feed, feed | other, feed | other:
        with contextlib.suppress(refkern.RefkernError):
            warm_model.run(earlier)
    warm_model.reset()
    np.testing.assert_equal(warm_model.run(feed), cold_model.run(feed))
