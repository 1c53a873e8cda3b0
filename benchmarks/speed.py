"""Time refkern beside its peers, warm, through the Python API: `python -m benchmarks.speed MODEL_OR_DIRECTORY...`.

The peer of a TFLite model is LiteRT with its reference kernels, and that of an ONNX model is onnx.reference.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx.reference import ReferenceEvaluator

import refkern
from benchmarks.files import find_input, find_models
from refkern.inputs.binding import bind_inputs


def measure_milliseconds(work: Callable[[], Any], budget: float = 1.5) -> float:
    """The median of at least five runs, after two that warm up."""
    work(), work()
    times, deadline = list[float](), time.perf_counter() + budget
    while len(times) < 5 or time.perf_counter() < deadline:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def build_peer(path: Path, feed: dict[str, Any]) -> Callable[[], Any]:
    if path.suffix == ".onnx":
        evaluator = ReferenceEvaluator(onnx.load(path))
        return lambda: evaluator.run(None, feed)
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()

    def invoke() -> None:
        for details, x in zip(interpreter.get_input_details(), feed.values()):
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()

    return invoke


def format_row(path: Path) -> str:
    model = refkern.load(path)
    feed = bind_inputs(model.graph, find_input(path)).values
    refkern_ms, nodes = measure_milliseconds(lambda: model.run(feed)), len(model.graph.nodes)
    start = f"| {path.name} | {nodes} | {1000 * refkern_ms / nodes:,.1f} | {refkern_ms:.3g} |"
    try:
        peer_ms = measure_milliseconds(build_peer(path, feed))
    except Exception:
        return f"{start} refuses | |"
    return f"{start} {peer_ms:.4g} | {peer_ms / refkern_ms:.1f}x |"


if __name__ == "__main__":
    print("| Model | Nodes | µs a node | refkern, ms | Peer, ms | Ratio |\n|---|---|---|---|---|---|")
    for model_path in find_models(sys.argv[1:]):
        print(format_row(model_path), flush=True)
