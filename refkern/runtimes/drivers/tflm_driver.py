from __future__ import annotations

import importlib.metadata
from typing import Any

from tflite_micro.python.tflite_micro import runtime


def version() -> str:
    return f"tflite-micro {importlib.metadata.version('tflite-micro')}"


def run(model_path: str, inputs: dict[str, Any], outputs: list[str], options: dict[str, Any]) -> dict[str, Any]:
    cache = options.get("cache", {})
    if not cache:  # Pages of the arena that the model does not use cost nothing.
        cache["interpreter"] = runtime.Interpreter.from_file(model_path, arena_size=1 << 30)
    interpreter = cache["interpreter"]
    for index, x in enumerate(inputs.values()):
        interpreter.set_input(x, index)
    interpreter.invoke()
    return {name: interpreter.get_output(index) for index, name in enumerate(outputs)}
