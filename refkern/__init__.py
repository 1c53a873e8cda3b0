"""refkern runs TFLite, ONNX and TensorFlow models on reference kernels, to find the op that makes one wrong."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refkern.commands.check import check
    from refkern.commands.conform import conform
    from refkern.commands.diff import diff
    from refkern.commands.explain import explain
    from refkern.commands.extract import extract
    from refkern.commands.lint import lint
    from refkern.commands.ops import ops
    from refkern.commands.run import run
    from refkern.commands.show import show
    from refkern.commands.tune import tune
    from refkern.errors import RefkernError
    from refkern.formats.tflite.plugins import custom_op
    from refkern.model import Model, load

__all__ = [
    "Model",
    "RefkernError",
    "check",
    "conform",
    "custom_op",
    "diff",
    "explain",
    "extract",
    "lint",
    "load",
    "ops",
    "run",
    "show",
    "tune",
]
_MODULES = {"Model": "model", "load": "model", "RefkernError": "errors", "custom_op": "formats.tflite.plugins"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a command pays only for what it needs.
    if name not in __all__:
        raise AttributeError(f"module 'refkern' has no attribute {name!r}")
    return getattr(importlib.import_module(f"refkern.{_MODULES.get(name, f'commands.{name}')}"), name)
