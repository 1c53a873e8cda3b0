"""Turn one correct conversion into cases. A runtime, never refkern, decides whether a fault is observable."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, Protocol

import numpy as np

from benchmarks.diff.cases import Case, Fault

# All of these are relative RMS errors of an output.
MAX_CONVERSION_ERROR = 0.2  # A conversion that loses more does not count as correct, and yields no case.
MIN_FAULT_EFFECT = 1e-4
MIN_GAIN_EFFECT = 1e-2
NOISE_MARGIN = 3  # Any other fault must also exceed the correct conversion's own error by this factor.

GAIN = 1.05
SINGLE_FAULT_COUNT = 2
MAX_ATTEMPTS = 30


@dataclass(frozen=True)
class Mutation:
    """An edit that keeps every op at its index. Ops that it leaves dead are removed on serialization."""

    kind: str
    description: str
    apply: Callable[[Any], None]
    op_indices: list[int]
    preceding_indices: list[int] = field(default_factory=list)


class ModelEditor(Protocol):
    """A converted model of one format, and the runtime that runs it on one input."""

    suffix: str

    def list_mutations(self, random: Random) -> list[Mutation]: ...

    def serialize(self, mutations: Sequence[Mutation], scramble: Random | None) -> tuple[bytes, dict[int, int]]:
        """Return the file, and the new index of each op that remains."""

    def run(self, content: bytes) -> list[np.ndarray] | None:
        """Return the outputs, or None if the runtime refuses the model."""


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    difference = actual.astype(np.float64) - expected
    return float(np.linalg.norm(difference) / max(np.linalg.norm(expected.astype(np.float64)), 1e-30))


def perturb_constant(values: np.ndarray, random: Random) -> tuple[str, np.ndarray]:
    """Return a description of a mistake in a weight, bias or scalar, and the wrong values."""
    options = {}
    if values.dtype.kind == "f":
        factor = random.choice([1.002, 1.02, 1.2, 0.5])
        options[f"multiplied by {factor}"] = values * values.dtype.type(factor)
    if values.size > 1:
        options["rotated by one element"] = np.roll(values, 1)
        options["largest element zeroed"] = zeroed = values.copy()
        zeroed.flat[np.abs(values).argmax()] = 0
    if values.ndim == 2 and values.shape[0] == values.shape[1]:
        options["transposed"] = values.T.copy()
    return random.choice(list(options.items()))


def write_cases(
    directory: Path, source: str, expected: list[np.ndarray], conversion: str, editor: ModelEditor
) -> Iterator[Case]:
    """Write the correct conversion and its faulty variants. `expected` holds the outputs of the file `source`."""
    random = Random(f"{directory.name}/{conversion}")
    correct = editor.run(editor.serialize([], None)[0])
    if correct is None:
        raise RuntimeError(f"The runtime refuses the {conversion} conversion of {directory.name}.")
    # Converters reorder outputs, so each is measured against the nearest of the source's.
    noise = [min(compute_relative_error(output, reference) for reference in expected) for output in correct]
    if not all(error <= MAX_CONVERSION_ERROR for error in noise):
        return

    def is_observable(*mutations: Mutation) -> bool:
        content, new_indices = editor.serialize(mutations, None)
        if any(mutation.op_indices and mutation.op_indices[0] not in new_indices for mutation in mutations):
            return False
        outputs = editor.run(content)
        if outputs is None or not all(np.isfinite(output).all() for output in outputs):
            return False
        is_gain = mutations[0].kind == "gain"
        thresholds = [MIN_GAIN_EFFECT if is_gain else max(MIN_FAULT_EFFECT, NOISE_MARGIN * error) for error in noise]
        return any(compute_relative_error(*pair) > limit for *pair, limit in zip(outputs, correct, thresholds))

    def draw_mutation(pool: list[Mutation]) -> Mutation | None:
        """Draw the kind first, so that the kinds with many candidates do not dominate."""
        for _ in range(min(MAX_ATTEMPTS, len(pool))):
            kind = random.choice(sorted({mutation.kind for mutation in pool}))
            pool.remove(mutation := random.choice([mutation for mutation in pool if mutation.kind == kind]))
            if is_observable(mutation):
                return mutation
        return None

    candidates = editor.list_mutations(random)
    gains = [mutation for mutation in candidates if mutation.kind == "gain"]
    others = [mutation for mutation in candidates if mutation.kind != "gain"]
    variants = {"correct": [], "gain": [draw_mutation(gains)]}
    variants |= {f"fault{index}": [draw_mutation(others)] for index in range(SINGLE_FAULT_COUNT)}
    if first := draw_mutation(others):
        occupied = {*first.op_indices, *first.preceding_indices}
        second = draw_mutation([m for m in others if occupied.isdisjoint(m.op_indices + m.preceding_indices)])
        if second and is_observable(first, second):
            variants["double"] = [first, second]

    for variant, mutations in variants.items():
        if None in mutations:
            continue
        content, new_indices = editor.serialize(mutations, random if random.random() < 0.5 else None)
        (path := directory / f"{conversion}.{variant}{editor.suffix}").write_bytes(content)
        faults = [
            Fault(
                mutation.kind,
                mutation.description,
                [new_indices[index] for index in mutation.op_indices if index in new_indices],
                [new_indices[index] for index in mutation.preceding_indices if index in new_indices],
            )
            for mutation in mutations
        ]
        yield Case(f"{directory.name}/{conversion}/{variant}", source, path.name, faults)
