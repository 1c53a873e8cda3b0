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


def load(model_path: str, inputs: dict[str, Any], options: dict[str, Any]) -> Any:
    resolver = getattr(lite.OpResolverType, options["resolver"])
    interpreter = lite.Interpreter(model_path=model_path, experimental_op_resolver_type=resolver)
    for details, x in zip(interpreter.get_input_details(), inputs.values()):
        if tuple(details["shape"]) != x.shape:
            interpreter.resize_tensor_input(details["index"], x.shape)
    interpreter.allocate_tensors()
    return interpreter


def run(model_path: str, inputs: dict[str, Any], outputs: list[str], options: dict[str, Any]) -> dict[str, Any]:
    cache, shapes = options.get("cache", {}), [x.shape for x in inputs.values()]
    if cache.get("shapes") != shapes:
        cache.update(shapes=shapes, interpreter=load(model_path, inputs, options))
    interpreter = cache["interpreter"]
    for details, x in zip(interpreter.get_input_details(), inputs.values()):
        interpreter.set_tensor(details["index"], x)
    interpreter.invoke()
    if options["resolver"] == "AUTO":
        facts["delegated"] = find_delegated_nodes(interpreter._get_ops_details())
    return {
        name: interpreter.get_tensor(details["index"])
        if all(details["shape"])
        else np.empty(details["shape"], details["dtype"])
        for name, details in zip(outputs, interpreter.get_output_details())
    }


def find_delegated_nodes(nodes: list[dict[str, Any]]) -> list[int]:
    """The nodes delegated to XNNPACK: those between the outputs and the inputs of each DELEGATE node."""
    producers = {int(t): node for node in nodes if node["op_name"] != "DELEGATE" for t in node["outputs"]}
    delegated = set()
    for partition in (node for node in nodes if node["op_name"] == "DELEGATE"):
        pending, seen = [int(t) for t in partition["outputs"]], {int(t) for t in partition["inputs"]}
        while pending:
            tensor = pending.pop()
            if tensor in producers and tensor not in seen:
                seen.add(tensor)
                delegated.add(int(producers[tensor]["index"]))
                pending += [int(t) for t in producers[tensor]["inputs"]]
    return sorted(delegated)
