"""Checks the outputs of the model beside this file. Needs: pip install onnxruntime"""

from __future__ import annotations

import os
import re
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()


def version() -> str:
    return f"onnxruntime {onnxruntime.__version__}"


def run(model_path: str, inputs: dict[str, Any], outputs: list[str], options: dict[str, Any]) -> dict[str, Any]:
    provider, available = options.get("provider") or "CPU", onnxruntime.get_available_providers()
    chosen = [name for name in available if name.lower() in (provider.lower(), f"{provider}ExecutionProvider".lower())]
    if not chosen:  # The runtime itself would quietly use the CPU.
        raise ValueError(f"no execution provider {provider}; this build has {', '.join(available)}")
    settings = onnxruntime.SessionOptions()
    level = options.get("level", "ORT_ENABLE_ALL")
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    settings.log_severity_level = 1 if options.get("log_passes") else 3
    for key, value in options.get("config", {}).items():
        settings.add_session_config_entry(key, value)
    disabled = options.get("disabled", [])
    session = onnxruntime.InferenceSession(model_path, settings, chosen, disabled_optimizers=disabled)
    if chosen[0] not in session.get_providers():
        raise ValueError(f"{chosen[0]} could not be started")
    # NumPy has no type for the others, so the runtime cannot hand them over.
    unreadable = {end.name for end in session.get_outputs() if re.search(r"bfloat|float[468]|int[24]\b", end.type)}
    readable = [name for name in outputs if name not in unreadable]
    return dict(zip(readable, session.run(readable, inputs))) if readable else {}


if __name__ == "__main__":
    import pathlib
    import sys

    import numpy as np

    here = pathlib.Path(__file__).parent
    inputs, expected, allowed = (dict(np.load(here / f"{name}.npz")) for name in ("input", "expected", "allowed"))
    outputs = run(str(here / "model.onnx"), inputs, list(expected), {})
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
