"""Verify a runtime on generated inputs. One that does not suit the model or the runtime is no fault of either."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from refkern.analysis.verification.model_faults import UnsuitableInputError
from refkern.analysis.verification.runtime_verifier import RuntimeVerifier
from refkern.errors import RefkernError
from refkern.inputs.binding import Feed, generate_feed
from refkern.inputs.generation import GENERATED_HINT, InputGenerator, build_generator
from refkern.inputs.options import InputOptions
from refkern.ir.graph import Graph
from refkern.runtimes.session import RuntimeRefusal
from refkern.text import escape_line

_STYLE_LABELS = {"signed": "signed", "left-padded": "left-padded", "zero": "all zeros", "large": "large"}


def verify_generated_inputs(verifier: RuntimeVerifier, generator: InputGenerator, options: InputOptions) -> None:
    """Verify each style of input, and leave a note of what was tried."""
    generator, first, notes = _verify_first_style(verifier, generator, options)
    labels = [_STYLE_LABELS["signed"]]
    for style in generator.styles[1:]:
        feed = replace(generate_feed(generator, style), notes=[])
        if all(np.array_equal(np.asarray(x), np.asarray(first.values[name])) for name, x in feed.values.items()):
            continue  # Token ids have no large variant.
        try:
            if verifier.verify_steps(feed):
                labels.append(_STYLE_LABELS[style])
        except RefkernError as error:
            notes.append(f"The generated input '{_STYLE_LABELS[style]}' was skipped: {error}")
    if first.values:
        *others, last = labels
        tried = f"seeded ones were tried: {', '.join(others)} and {last}" if others else "a seeded one was tried"
        summary = f"No input was given, so {tried}. {generator.describe()}".rstrip()
        verifier.result.notes.append("\n".join([summary, *map(escape_line, notes)]))


def _verify_first_style(
    verifier: RuntimeVerifier, generator: InputGenerator, options: InputOptions
) -> tuple[InputGenerator, Feed, list[str]]:
    """The first generator whose shapes can be run, its feed, and a note for each that was skipped."""
    notes, tried_shapes, failure = list[str](), [], None
    for candidate, candidate_options in _iter_generators(verifier, generator, options):
        if candidate.shapes in tried_shapes:
            continue
        tried_shapes.append(candidate.shapes)
        feed = replace(generate_feed(candidate), notes=[], options=candidate_options)
        try:
            verifier.verify_steps(feed)
            return candidate, feed, notes
        except (RuntimeRefusal, UnsuitableInputError) as error:
            failure, generator = error, candidate
            reason = error.reason if isinstance(error, RuntimeRefusal) else error
            notes.append(f"An earlier input could not be run. {candidate.describe()} The error: {reason}")
    is_guessed = isinstance(failure, UnsuitableInputError) or _has_unconstrained_inputs(generator.graph)
    message = f"{failure}{f'{GENERATED_HINT} {generator.describe()}'.rstrip() if is_guessed else ''}"
    if isinstance(failure, RuntimeRefusal):
        raise RuntimeRefusal(message, reason=failure.reason)
    raise RefkernError(message)


def _iter_generators(
    verifier: RuntimeVerifier, generator: InputGenerator, options: InputOptions
) -> Iterator[tuple[InputGenerator, InputOptions]]:
    """`generator`, then those for a runtime that cannot resize its inputs: a batch of 1, and the stored shapes."""
    yield generator, options
    stored_sizes = {
        f"{tensor.name}:{axis}": size
        for tensor in generator.graph.required_inputs
        for axis, (declared, size) in enumerate(zip(tensor.shape or (), tensor.stored_shape or ()))
        if declared != size
    }
    for dim in {"batch": 1, **(options.dim or {})}, options.dim or stored_sizes:
        with contextlib.suppress(RefkernError):  # The model may have no batch dimension.
            if not (fallback := build_generator(generator.graph, verifier.model.format, dim)).has_failed_trial:
                yield fallback, replace(options, dim=dim)


def _has_unconstrained_inputs(graph: Graph) -> bool:
    """Whether generating this graph's inputs means guessing a size or an index."""
    sizes = (size for tensor in graph.required_inputs for size in (tensor.shape or ())[1:])
    has_indices = any(tensor.type_name.startswith("int") for tensor in graph.required_inputs)
    return has_indices or not all(isinstance(size, int) for size in sizes)
