"""Locate the files that belong to a model, and recognize the placeholders that a failed download leaves."""

import codecs
import os
import re
from pathlib import Path

import numpy as np

from refkern.errors import RefkernError
from refkern_kernels._arrays import Array

HEADER_BYTES = 4096  # Read to detect a file's type.
MODEL_SUFFIXES = (".tflite", ".onnx", ".pb", ".keras")
MIN_MAPPED_BYTES = 1 << 24  # A mapped file stays open, and a model may have thousands of small ones.


def reject_placeholder_file(head: bytes, label: str) -> None:
    """Refuse a Git LFS pointer or a web page that was saved in place of the file."""
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = head.decode(encoding, errors="replace").lstrip().lower()
    if text.startswith("version https://git-lfs"):
        raise RefkernError(f"{label} is a Git LFS pointer. Run `git lfs pull`, or download the raw file.")
    if re.match(r"<(!doctype|!--|\?xml|html|head|body|meta|script|title)[\s>]", text):
        raise RefkernError(f"{label} is a web page. Download the raw file.")


def find_graph_file(path: Path) -> Path:
    """The file itself, or the one that holds a SavedModel directory's graph."""
    if not path.is_dir():
        return path
    files = sorted(path.iterdir())
    if graph := next((file for file in files if file.name.lower() == "saved_model.pb" and file.is_file()), None):
        return graph
    if (path / "model.weights.h5").exists():
        raise RefkernError(f"{path} is an unpacked Keras model. Load it in Keras and save it as one .keras file.")
    models = [x for x in files if x.suffix.lower() in MODEL_SUFFIXES or os.path.exists(x / "saved_model.pb")]
    example = f", such as {models[0]}" if models else ""
    raise RefkernError(f"{path} is a directory without saved_model.pb. Give the model file itself{example}.")


def _resolve_external_file(model: Path, location: str) -> Path:
    """The file that a model names as holding its weights. It must lie in the model's directory, links followed."""
    directory, label = model.parent, f"The model's external data '{location}'"
    is_named_inside = not os.path.isabs(location) and os.path.normpath(location).split(os.sep)[0] != os.pardir
    # In Hugging Face's cache, the model and its data are both links into one directory of blobs.
    target = (directory / location).resolve()
    is_stored_inside = target.is_relative_to(directory.resolve()) or target.is_relative_to(model.resolve().parent)
    if not (is_named_inside and is_stored_inside):
        raise RefkernError(
            f"{label} is outside the model's directory, so it is not read. If you trust it, copy it beside the model."
        )
    if not target.is_file():
        raise RefkernError(f"{label} is missing. Put that file beside the model.")
    with target.open("rb") as file:
        reject_placeholder_file(file.read(HEADER_BYTES), label)
    return target


class ExternalData:
    """The files beside a model. Large ones are memory-mapped, so a model may be larger than memory."""

    def __init__(self, source: Path | bytes | None) -> None:
        self.paths: list[Path] = []
        self._source = source
        self._contents: dict[str, Array] = {}

    def read_all(self, location: str) -> Array:
        if not isinstance(self._source, Path):
            raise RefkernError(f"The weights are in the external file '{location}'. Load the model by its path.")
        if location not in self._contents:
            self.paths.append(path := _resolve_external_file(self._source, location))
            is_large = path.stat().st_size >= MIN_MAPPED_BYTES
            self._contents[location] = (
                np.asarray(np.memmap(path, mode="r")) if is_large else np.fromfile(path, np.uint8)
            )
        return self._contents[location]

    def read(self, location: str, offset: int, size: int) -> Array:
        if offset < 0 or size < 0:
            raise ValueError(f"size {size} and offset {offset} in '{location}' must not be negative")
        if offset + size > len(content := self.read_all(location)):
            raise RefkernError(
                f"The model's external data '{location}' is truncated: it has {len(content):,} bytes, "
                f"and a tensor ends at {offset + size:,}. Fetch it again."
            )
        return content[offset : offset + size]
