"""Extract a model from a file that contains it: a C array, or a zip bundle such as a MediaPipe .task.

CONTAINER/NAME selects one of several models, as in `bundle.task/detector.tflite` or `models.cc/g_detector`.
"""

import functools
import io
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

from refkern import limits
from refkern.errors import RefkernError
from refkern.formats.c_array import find_c_arrays, is_text
from refkern.formats.detection import is_tflite, is_zip
from refkern.io.model_files import HEADER_BYTES, MODEL_SUFFIXES, reject_placeholder_file
from refkern.text import join_names

MAX_NESTED_BUNDLES = 16

type ModelReaders = dict[str, Callable[[], bytes]]  # By each model's name in its container.


class ExtractedModel(bytes):
    """A model's content, with the `path` that the user gave for it and the `container` file that it came from."""

    path: Path
    container: Path


def extract_model(source: Path | bytes) -> Path | bytes:
    """The model that `source` contains or selects; `source` itself if it is no container."""
    if isinstance(source, bytes):
        models = _find_models(io.BytesIO(source), "The data")
        return _read_selected(models, "", "FILE") if models else source
    container = next((path for path in (source, *source.parents) if path.exists()), source)
    if not container.is_file():
        return source
    with container.open("rb") as file:
        if not (models := _find_models(file, str(container))):
            return source
        name = "" if source == container else source.relative_to(container).as_posix()
        model = ExtractedModel(_read_selected(models, name, str(container)))
    model.path, model.container = source, container
    return model


def _find_models(file: IO[bytes], label: str) -> ModelReaders:
    header = file.read(HEADER_BYTES)
    if is_zip(header):
        return _find_bundled_models(file, label)
    reject_placeholder_file(header, label)
    return find_c_arrays(file, label) if is_text(header) else {}


def _read_selected(models: ModelReaders, name: str, label: str) -> bytes:
    selected = [name] if name in models else [key for key in models if not name or key.startswith(f"{name}/")]
    if not selected:
        raise RefkernError(f"{label} contains no model '{name}', only {join_names(models)}.")
    if len(selected) > 1:
        raise RefkernError(
            f"{label} contains {len(selected)} models: {join_names(selected)}. "
            f"Select one by appending its name to the path, as in {label}/{selected[0]}"
        )
    return models[selected[0]]()


def _find_bundled_models(file: IO[bytes], label: str) -> ModelReaders:
    """The TFLite models of a zip archive and of the bundles in it. Empty if it holds a model of another format."""
    import zipfile

    from refkern.io.archives import validate_zip_member

    try:
        bundles = [("", zipfile.ZipFile(file))]
    except zipfile.BadZipFile, NotImplementedError, ValueError:
        return {}  # Format detection describes it.
    extra_bytes = -file.seek(0, io.SEEK_END)

    def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, size: int) -> bytes:
        nonlocal extra_bytes
        validate_zip_member(member, label)
        limits.require_expansion(extra_bytes := extra_bytes + size, label)
        limits.require_bytes(size)
        with archive.open(member) as stream:
            return stream.read(size)

    models: ModelReaders = {}
    for prefix, archive in bundles:
        for member in archive.infolist():
            name, suffix = prefix + member.filename, PurePosixPath(member.filename).suffix.lower()
            if not member.file_size or member.filename.startswith("__MACOSX"):
                continue
            read = functools.partial(read_member, archive, member)
            if suffix == ".task":
                if len(bundles) > MAX_NESTED_BUNDLES:
                    raise RefkernError(f"{label} nests more than {MAX_NESTED_BUNDLES} bundles. Unpack it first.")
                bundles.append((f"{name}/", zipfile.ZipFile(io.BytesIO(read(member.file_size)))))
            elif suffix == ".tflite" or (not suffix and is_tflite(read(8))):  # An LLM bundle's names have no suffix.
                models[name] = functools.partial(read, member.file_size)
            elif suffix in MODEL_SUFFIXES:
                return {}
    return models
