"""Choose the inputs to verify a runtime on: the user's, or else several seeded ones."""

import os
from dataclasses import replace

import numpy as np

from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.generated_inputs import verify_generated_inputs
from refkern.analysis.verification.results import ModelResult
from refkern.analysis.verification.runner import RuntimeRunner
from refkern.analysis.verification.runtime_verifier import RuntimeVerifier
from refkern.analysis.verification.state import has_state
from refkern.errors import RefkernError
from refkern.inputs.options import DEFAULT_OPTIONS, InputOptions
from refkern.inputs.samples import open_samples
from refkern.ir.graph import Node
from refkern.model import Model
from refkern.reporting.progress import track_progress
from refkern.reporting.samples import FindingCollector
from refkern.runtimes import find_runtimes
from refkern.runtimes.session import Session


@np.errstate(all="ignore")
def verify_runtime(
    session: Session,
    model: Model,
    inputs: object,
    nodes: list[Node],
    policy: TolerancePolicy,
    *,
    samples: object = None,
    steps: int | None = None,
    options: InputOptions = DEFAULT_OPTIONS,
    repeats_first_run: bool = True,
    show_progress: bool = False,
) -> ModelResult:
    """Verify `nodes` in the session's runtime, once per step of each sample. State shows only in a second step."""
    _require_format_support(session, model)
    data = open_samples(model.graph, model.format, inputs, samples, options)
    steps = steps or (2 if has_state(model.graph) else 1)
    policy = replace(policy, architecture=session.architecture)
    runner = RuntimeRunner(session, model, policy)
    stacked_file = [os.fspath(samples)] if isinstance(samples, str | os.PathLike) else []
    result = ModelResult(model, policy, FindingCollector(data), runner, input_files=stacked_file)
    total = data.count and data.count * steps * len(nodes)
    with runner, track_progress("Checking", total, enabled=show_progress) as advance:
        has_further_runs = (data.count, steps) != (1, 1)
        verifier = RuntimeVerifier(runner, model, nodes, result, steps, has_further_runs, repeats_first_run, advance)
        if data.generator:
            verify_generated_inputs(verifier, data.generator, options)
            return result
        for feed in data:
            with data.skip_on_error(feed):
                verifier.verify_steps(feed)
    return result


def _require_format_support(session: Session, model: Model) -> None:
    if model.format.name not in session.runtime.formats:
        choices = ", ".join(runtime.name for runtime in find_runtimes(model.format.name))
        raise RefkernError(f"{session.runtime.name} does not run {model.format.name} models. Choose from {choices}.")
