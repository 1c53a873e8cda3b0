"""How time and memory grow with ten times the work: `python -m benchmarks.scaling`."""

import functools
import math
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import refkern
from benchmarks.synthetic_models import build_lstm, build_network
from refkern.runtimes.session import Session


def measure_cost(command: Callable[..., Any], arguments: dict[str, Any]) -> np.ndarray:
    """The best of three times, and the peak of what this process allocates."""
    seconds = math.inf
    for _ in range(3):
        started = time.perf_counter()
        command(**arguments)
        seconds = min(seconds, time.perf_counter() - started)
    tracemalloc.start()
    command(**arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([seconds, peak])


def build_arguments(model: bytes, x: np.ndarray, sample_count: int = 0, **options: Any) -> dict[str, Any]:
    samples = np.random.default_rng(0).standard_normal((sample_count, *x.shape), np.float32)
    return {"model": model, **({"samples": samples} if sample_count else {"inputs": x}), **options}


# The arguments of a command for a scale of 1 or 10.
WORKLOADS: dict[str, Callable[[int], dict[str, Any]]] = {
    "batch": lambda scale: build_arguments(*build_network(2 * scale, 64, 4)),
    "image area": lambda scale: build_arguments(*build_network(1, round(100 * scale**0.5), 4)),
    "nodes": lambda scale: build_arguments(*build_network(1, 8, 100 * scale)),
    "sequence length": lambda scale: build_arguments(*build_lstm(200 * scale)),
    "samples": lambda scale: build_arguments(*build_network(1, 64, 4), sample_count=4 * scale),
    "steps": lambda scale: build_arguments(*build_network(1, 64, 4), steps=4 * scale),
}

if __name__ == "__main__":
    with Session("onnxruntime") as session:
        commands: dict[str, Callable[..., Any]] = {
            "run": refkern.run,
            "check": functools.partial(refkern.check, against=session),
            "diff": lambda model, **options: refkern.diff(model, model, **options),
            "lint": lambda model, **options: refkern.lint(model),
        }
        print(f"| Ten times the | {' | '.join(commands)} |\n" + "|---" * 5 + "|")
        for name, build_workload in WORKLOADS.items():
            small, large = build_workload(1), build_workload(10)
            ratios = (measure_cost(command, large) / measure_cost(command, small) for command in commands.values())
            print(f"| {name} |", " | ".join("{:.1f} / {:.1f}".format(*ratio) for ratio in ratios), "|", flush=True)
