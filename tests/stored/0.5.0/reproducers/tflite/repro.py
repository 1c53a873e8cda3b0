"""Checks the outputs of the model beside this file. Needs: pip install ai-edge-litert"""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import numpy as np

MODULES = ["ai_edge_litert.interpreter", "tflite_runtime.interpreter", "tensorflow.lite.python.interpreter"]
MODULE = next((name for name in MODULES if importlib.util.find_spec(name.split(".")[0])), MODULES[0])
lite = importlib.import_module(MODULE)
facts: dict[str, Any] = {}


def version() -> str:
    package = MODULE.split(".")[0]
    return f"{package.replace('_', '-')} {importlib.import_module(package).__version__}"


def run(model_path: str, inputs: dict[str, Any], outputs: list[str], options: dict[str, Any]) -> dict[str, Any]:
    resolver = getattr(lite.OpResolverType, options["resolver"])
    interpreter = lite.Interpreter(model_path=model_path, experimental_op_resolver_type=resolver)
    ends = list(zip(interpreter.get_input_details(), inputs.values()))
    for end, x in ends:
        if tuple(end["shape"]) != x.shape:
            interpreter.resize_tensor_input(end["index"], x.shape)
    interpreter.allocate_tensors()
    for _ in range(options.get("steps", 1)):
        for end, x in ends:
            interpreter.set_tensor(end["index"], x)
        interpreter.invoke()
    if options["resolver"] == "AUTO":
        facts["delegated"] = delegated_nodes(interpreter._get_ops_details())
    return {
        name: interpreter.get_tensor(end["index"]) if all(end["shape"]) else np.empty(end["shape"], end["dtype"])
        for name, end in zip(outputs, interpreter.get_output_details())
    }


def delegated_nodes(nodes: list[dict[str, Any]]) -> list[int]:
    """The nodes that XNNPACK took: those between the outputs and the inputs of each DELEGATE node."""
    producers = {int(t): node for node in nodes if node["op_name"] != "DELEGATE" for t in node["outputs"]}
    taken = set()
    for partition in (node for node in nodes if node["op_name"] == "DELEGATE"):
        pending, seen = [int(t) for t in partition["outputs"]], {int(t) for t in partition["inputs"]}
        while pending:
            tensor = pending.pop()
            if tensor in producers and tensor not in seen:
                seen.add(tensor)
                taken.add(int(producers[tensor]["index"]))
                pending += [int(t) for t in producers[tensor]["inputs"]]
    return sorted(taken)


if __name__ == "__main__":
    import pathlib
    import sys

    import numpy as np

    here = pathlib.Path(__file__).parent
    inputs, expected, allowed = (dict(np.load(here / f"{name}.npz")) for name in ("input", "expected", "allowed"))
    outputs = run(str(here / "model.tflite"), inputs, list(expected), {'resolver': 'AUTO'})
    failed = False
    for name, right in expected.items():
        got = np.asarray(outputs[name])
        if got.shape != right.shape and not got.size == right.size == 1:
            sys.exit(f"{version()}: {name!a} has shape {got.shape}, not {right.shape}")
        got = got.reshape(right.shape)
        wrong = (got != right) & ((got == got) | (right == right))
        if right.dtype.kind in "fiuc":
            wrong &= ~(np.abs(got.astype(complex) - right) <= allowed[name])
        print(f"{version()}: {wrong.sum()} of {wrong.size} values of {name!a} are wrong")
        if wrong.any():
            failed = True
            print("  expected", right[wrong][:5], "\n  got     ", got[wrong][:5])
    sys.exit(failed)
