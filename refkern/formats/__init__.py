"""The model formats. Each is a package with a reader, a writer, rounding profiles and the adapters in `ops/`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refkern.execution.format import Format

FORMAT_NAMES = ("tflite", "onnx", "tensorflow")


def load_format(name: str) -> Format:
    """Import a format on first use, so that a TFLite run does not pay for importing `onnx`."""
    return importlib.import_module(f"{__name__}.{name}.format").FORMAT
