"""Generate test cases, and verify a runtime on each as `check` does."""

import difflib
import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from refkern.analysis.conformance.sampler import CaseGenerator, CaseSampler
from refkern.analysis.numerics.precision import ArithmeticName
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.findings import Crash
from refkern.analysis.verification.op_results import build_op_results
from refkern.analysis.verification.reproducer import write_reproducers
from refkern.analysis.verification.results import ModelResult
from refkern.analysis.verification.samples import verify_runtime
from refkern.errors import RefkernError
from refkern.formats import FORMAT_NAMES
from refkern.ir.graph import Graph, Tensor
from refkern.model import Model, load
from refkern.reporting.findings import Finding
from refkern.runtimes.session import RuntimeFailure, RuntimeRefusal, Session, WorkerError
from refkern.runtimes.smoke_models import build_smoke_models
from refkern_kernels._arrays import Array

OUTCOMES = ("exact", "rounding", "refused", "unchecked", "wrong", "crash")
# Multiples of each generator's base number of cases.
_DEFAULT_CASE_MULTIPLIER = 2
_SELECTED_CASE_MULTIPLIER = 12  # When the user selects ops.


@dataclass
class CaseResult:
    format: str
    op: str
    name: str
    description: str
    outcome: str  # One of OUTCOMES.
    reason: str = ""
    finding: Finding | None = None  # Set if the outcome is "wrong" or "crash".
    is_harness_error: bool = False  # The driver failed, or the outputs of an exported case could not be read.

    def to_json(self) -> dict[str, Any]:
        keys = {
            "format": self.format,
            "op": self.op,
            "name": self.name,
            "description": self.description,
            "outcome": self.outcome,
        }
        if self.reason:
            keys["reason"] = self.reason
        return keys | (self.finding.get_json_fields() if self.finding else {})


def select_generators(formats: Sequence[str], ops: Sequence[str], case_fraction: float = 1) -> list[CaseGenerator]:
    """The generators of `ops`, or of all ops if it is empty, each with the number of cases to run."""
    modules = (importlib.import_module(f"refkern.analysis.conformance.{name}") for name in formats)
    generators = [generator for module in modules for generator in module.GENERATORS]
    known_ops = {_normalize_op_name(generator.op): generator.op for generator in generators}
    selected_ops = {_normalize_op_name(op): op for op in ops}
    for key, op in selected_ops.items():
        if key not in known_ops:
            similar = " or ".join(known_ops[name] for name in difflib.get_close_matches(key, known_ops))
            advice = f"Did you mean {similar}?" if similar else "Omit --op to list the ops that have cases."
            raise RefkernError(f"There are no cases of '{op}' for {' or '.join(formats)} models. {advice}")
    multiplier = _SELECTED_CASE_MULTIPLIER if ops else _DEFAULT_CASE_MULTIPLIER * case_fraction
    return [
        replace(generator, count=max(1, round(multiplier * generator.count)))
        for generator in generators
        if not ops or _normalize_op_name(generator.op) in selected_ops
    ]


def _normalize_op_name(op: str) -> str:
    return op.lower().replace("_", "")


def detect_formats(session: Session) -> list[str]:
    """The formats of which a driver that declares none runs a trivial model."""
    formats, reasons = [], []
    for format_name in FORMAT_NAMES:
        try:
            session.run(*next(build_smoke_models(format_name, session.make_scratch_path)))
        except (RuntimeFailure, WorkerError) as error:
            reasons.append(f"{format_name}: {error}")
        else:
            formats.append(format_name)
    if not formats:
        raise RefkernError(
            "\n".join(
                [f"{session.runtime.name} runs a one-op Add in no format. Fix it, or declare its FORMATS.", *reasons]
            )
        )
    return formats


def run_cases(
    session: Session, generator: CaseGenerator, seed: int, repro: Path | None, arithmetic: ArithmeticName | None
) -> list[CaseResult]:
    """Run a generator's cases up to the first crash, since each crash costs several restarts of the worker."""
    results = []
    for index in range(generator.count):
        results.append(_run_case(session, generator, index, seed, repro, arithmetic))
        if results[-1].outcome == "crash":
            break
    return results


@np.errstate(all="ignore")
def _run_case(
    session: Session,
    generator: CaseGenerator,
    index: int,
    seed: int,
    repro: Path | None,
    arithmetic: ArithmeticName | None,
) -> CaseResult:
    name, _, model, feed = build_case(generator, index, seed)
    case, nodes = (model.format.name, generator.op, name, describe_case(model.graph)), model.graph.nodes
    try:
        policy = TolerancePolicy(model.format, session.runtime.name, False, arithmetic)
        result = verify_runtime(session, model, feed, nodes, policy, steps=1, repeats_first_run=False)
    except RuntimeRefusal as refusal:
        return CaseResult(*case, "refused", refusal.reason)
    except WorkerError as error:
        return CaseResult(*case, "unchecked", str(error), is_harness_error=True)
    return build_case_result(name, result, repro)


def build_case(generator: CaseGenerator, index: int, seed: int) -> tuple[str, bytes, Model, dict[str, Array]]:
    """The case's name, its model as a file and loaded, and its inputs."""
    content, feed = generator.build(CaseSampler(generator.op, generator.dtype, index, seed))
    return f"{generator.op}-{generator.dtype}-{index}", content, load(content), feed


def build_case_result(name: str, result: ModelResult, repro: Path | None) -> CaseResult:
    model, nodes = result.model, result.model.graph.nodes
    case = model.format.name, nodes[-1].op, name, describe_case(model.graph)
    errors = [finding for finding in result.collect_findings(nodes)[0] if finding.severity == "error"]
    if not errors:
        op_result = build_op_results(result, nodes)[-1]
        return CaseResult(*case, op_result.verdict, op_result.reason)
    if repro:
        write_reproducers(repro / f"{model.format.name}-{name}", result, errors)
    outcome = "crash" if isinstance(errors[0], Crash) else "wrong"
    return CaseResult(*case, outcome, next(iter(errors[0].format_lines())), errors[0])


def describe_case(graph: Graph) -> str:
    node = graph.nodes[-1]
    operands = [_describe_operand(graph.get_tensor(name)) for name in node.dependencies]
    attributes = [
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in node.attributes.items()
    ]
    return f"{node.op}({', '.join(operands + attributes)})"


def _describe_operand(x: Tensor) -> str:
    """A small integer constant, such as axes or sizes, by its value, and any other tensor by its type."""
    if x.data is not None and x.data.dtype.kind == "i" and x.data.size <= 8 and not x.quantization:
        return str(x.data.tolist())
    return str(x)
