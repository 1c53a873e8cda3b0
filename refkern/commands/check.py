"""`refkern check`: does this runtime compute each op correctly?"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from refkern.analysis.numerics.precision import ArithmeticName, validate_arithmetic
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.capture_files import DUMP_SUFFIXES
from refkern.analysis.verification.external_capture import verify_capture
from refkern.analysis.verification.report import CheckReport, build_report
from refkern.analysis.verification.reproducer_directory import validate_check_directory
from refkern.analysis.verification.samples import verify_runtime
from refkern.errors import RefkernError
from refkern.inputs.options import InputOptions
from refkern.inputs.steps import validate_steps
from refkern.io.paths import parse_path
from refkern.ir.graph import Value
from refkern.ir.traversal import select_nodes
from refkern.model import Model, load
from refkern.reporting.report import FailOn, validate_fail_on, validate_min_coverage
from refkern.runtimes import RUNTIMES, RuntimeSpec
from refkern.runtimes.session import Session
from refkern.runtimes.user_driver import build_driver_spec


def check(
    model: Any,
    inputs: Any = None,
    *,
    against: str | os.PathLike[str] | Mapping[str, Value] | Session | None = None,
    driver: str | Path | None = None,
    samples: Any = None,
    steps: int | None = None,
    dim: Mapping[str, int] | None = None,
    image_range: Sequence[float] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    op: str | int | None = None,
    python: str | None = None,
    provider: str | None = None,
    float16: bool = False,
    arithmetic: ArithmeticName | None = None,
    exact_like: str | None = None,
    repro: str | Path | None = None,
    timeout: float = 120,
    signature: str | None = None,
    fail_on: FailOn = "error",
    min_coverage: float | None = None,
    show_progress: bool = False,
) -> CheckReport:
    """Verify a runtime, given by name or as a `driver` file, or the tensors captured from one: files or a dict."""
    validate_fail_on(fail_on)
    validate_min_coverage(min_coverage)
    validate_arithmetic(arithmetic, float16)
    if against is None and driver is None:
        raise RefkernError("Give --against a runtime or captured tensors, or give --driver a Python file.")
    validate_steps(steps)
    options = InputOptions(dim=dim, image_range=image_range, mean=mean, std=std)
    with contextlib.ExitStack() as stack:
        runtime: object = against
        if driver is not None:
            runtime = _build_driver_runtime(driver, against, model := load(model, signature=signature))
        if isinstance(runtime, RuntimeSpec) or (isinstance(runtime, str) and not _is_file_name(runtime)):
            session = Session(runtime, python=python, timeout=timeout, provider=provider, float16=float16)
            against = stack.enter_context(session)
        model = model if driver is not None else load(model, signature=signature)
        if repro:
            validate_check_directory(repro, model.format.suffix)
        nodes = model.graph.nodes if op is None else select_nodes(model.graph, op)
        runtime_name = against.runtime.name if isinstance(against, Session) else None
        model.format.get_profile(exact_like)  # Refuses a name that is no profile.
        policy = TolerancePolicy(model.format, runtime_name, float16, arithmetic, exact_like=exact_like)

        if isinstance(against, Session):
            result = verify_runtime(
                against,
                model,
                inputs,
                nodes,
                policy,
                samples=samples,
                steps=steps,
                options=options,
                show_progress=show_progress,
            )
        elif samples is not None or (steps or 1) > 1 or dim:
            raise RefkernError("A capture is one invocation, so --samples, --steps and --dim need a runtime.")
        else:
            source = dict(against) if isinstance(against, Mapping) else parse_path(against, "against")
            result = verify_capture(source, model, inputs, policy, options, show_progress=show_progress)
        return build_report(result, nodes, repro=repro, min_coverage=min_coverage, fail_on=fail_on)


def _build_driver_runtime(driver: str | Path, against: object, model: Model) -> RuntimeSpec:
    spec = build_driver_spec(driver, against)
    if spec.formats and model.format.name not in spec.formats:
        raise RefkernError(f"The driver {driver} runs {', '.join(spec.formats)} models, not {model.format.name}.")
    return replace(spec, formats=(model.format.name,))


def _is_file_name(against: str) -> bool:
    return against not in RUNTIMES and (os.path.exists(against) or against.lower().endswith((".npz", *DUMP_SUFFIXES)))
