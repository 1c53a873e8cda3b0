"""Which files of a reproducer directory may be replaced: only those that refkern wrote and nobody has changed.

The last lines of repro.py hold the SHA-256 digest of each file, and of the script above those lines.
"""

import contextlib
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from refkern.errors import RefkernError
from refkern.formats import FORMAT_NAMES, load_format
from refkern.io.model_files import MODEL_SUFFIXES
from refkern.io.paths import parse_path
from refkern.io.tensor_files import read_arrays
from refkern.ir.graph import Value
from refkern.model import load

SCRIPT_NAME = "repro.py"
ARRAY_FILE_NAMES = ("input.npz", "expected.npz", "allowed.npz")
_MODEL_FILE_NAMES = [f"model{suffix}" for suffix in MODEL_SUFFIXES]
_DIGEST_HEADER = b"\n# refkern replaces the files of this directory only while they have these SHA-256 digests.\n"
# Release 0.5.0 recorded no digests. These are of its script for each runtime, without the line that holds the options.
_LEGACY_SCRIPT_DIGESTS = {
    "e598bc21cdc96cb6",  # litert
    "9f767c773638fa15",  # tflm
    "b4b38d941454dc55",  # onnxruntime
    "eb323b8b7816183b",  # openvino
    "22a89eef692fd4f1",  # tensorflow
}
_LEGACY_WRITE_SECONDS = 2  # It wrote repro.py last, directly after allowed.npz.


def list_file_names(model_suffix: str) -> list[str]:
    return [f"model{model_suffix}", f"model{model_suffix}.data", *ARRAY_FILE_NAMES, SCRIPT_NAME]


def is_reproducer_file_name(name: str) -> bool:
    return name in (*ARRAY_FILE_NAMES, SCRIPT_NAME) or name.removesuffix(".data") in _MODEL_FILE_NAMES


def validate_directory(directory: Path, model_suffix: str) -> None:
    """Raise if writing a reproducer to `directory` would fail, or would replace a file of the user's."""
    with _convert_os_error(directory):
        ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
        if not ancestor.is_dir():
            raise RefkernError(f"Cannot write {directory}: {ancestor} is not a directory, and will not be overwritten.")
        if ancestor == directory:
            with _lock_directory(directory):
                _find_replaceable_files(directory, model_suffix)


def validate_check_directory(repro: str | Path, model_suffix: str) -> None:
    """Validate `repro` and the subdirectories that `check` uses for further faults."""
    validate_directory(directory := parse_path(repro, "repro"), model_suffix)
    for path in directory.glob("*"):
        if re.fullmatch(r"(op\d+|whole)(-\d+)?", path.name):
            validate_directory(path, model_suffix)


def validate_conform_directory(repro: str | Path) -> None:
    """Validate the subdirectories of `repro` that `conform` uses, one per failing case."""
    directory = parse_path(repro, "repro")
    if os.path.lexists(directory) and not directory.is_dir():
        raise RefkernError(f"Cannot write {directory}: it is not a directory, and will not be overwritten.")
    for format_name in FORMAT_NAMES:
        for path in directory.glob(f"{format_name}-*-*-[0-9]*/"):
            validate_check_directory(path, load_format(format_name).suffix)


@contextlib.contextmanager
def stage_files(directory: Path, model_suffix: str) -> Iterator[Path]:
    """Yield a temporary directory to write a reproducer to. Its files move to `directory` once all are complete."""
    with _convert_os_error(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", directory) as staging_name:
            yield (staging_directory := Path(staging_name))
            names = [name for name in list_file_names(model_suffix) if (staging_directory / name).exists()]
            digest_lines = "".join(f"# {_compute_digest(staging_directory / name)} {name}\n" for name in names)
            with (staging_directory / SCRIPT_NAME).open("ab") as script:
                script.write(_DIGEST_HEADER + digest_lines.encode())
            with _lock_directory(directory):
                for name in _find_replaceable_files(directory, model_suffix):
                    if name in names:
                        shutil.copymode(directory / name, staging_directory / name)
                    else:  # A model of another format, or its weights, which the new script would not describe.
                        (directory / name).unlink()
                for name in names:
                    (staging_directory / name).replace(directory / name)


def _find_replaceable_files(directory: Path, model_suffix: str) -> set[str]:
    """The names of the unmodified files of an earlier reproducer. Raises if another file has a name that is needed."""
    existing = [name for name in list_file_names(model_suffix) if os.path.lexists(directory / name)]
    unmodified = _find_unmodified_files(directory) if existing else set()
    if conflicts := [name for name in existing if name not in unmodified]:
        raise RefkernError(
            f"{directory} holds {', '.join(conflicts)}, which refkern did not write or which changed since, "
            "and which will not be overwritten. Choose another directory."
        )
    return unmodified


def _find_unmodified_files(directory: Path) -> set[str]:
    if not (directory / SCRIPT_NAME).is_file():
        return set()
    script, header, footer = (directory / SCRIPT_NAME).read_bytes().partition(_DIGEST_HEADER)
    if not header:
        return _find_unmodified_legacy_files(directory, script)
    digest_line = re.compile(r"# ([0-9a-f]{64}) (\w[\w.]*)\n")
    footer_text = footer.decode("latin-1")
    recorded = {name: digest for digest, name in digest_line.findall(footer_text)}
    paths = [path for path in directory.iterdir() if path.name in recorded and is_reproducer_file_name(path.name)]
    actual = {path.name: _compute_digest(path) for path in paths if path.is_file()}
    # Text that was appended to the script follows the digests.
    actual[SCRIPT_NAME] = "" if digest_line.sub("", footer_text) else hashlib.sha256(script).hexdigest()
    return {name for name, digest in actual.items() if digest == recorded.get(name)}


def _find_unmodified_legacy_files(directory: Path, script: bytes) -> set[str]:
    """All files of a 0.5.0 reproducer if its script is intact, none is newer, and they agree with each other."""
    options_line = re.search(rb'    outputs = run\(str\(here / "model(\.\w+)"\).*\n', script)
    if not options_line:
        return set()
    if hashlib.sha256(script.replace(options_line[0], b"")).hexdigest()[:16] not in _LEGACY_SCRIPT_DIGESTS:
        return set()
    names = list_file_names(options_line[1].decode())
    times = {name: (directory / name).stat().st_mtime for name in names if (directory / name).is_file()}
    write_time = min(times.get("allowed.npz", 0), times[SCRIPT_NAME])
    is_unmodified = max(times.values()) <= write_time + _LEGACY_WRITE_SECONDS and _is_consistent(directory / names[0])
    return set(times) if is_unmodified else set()


def _is_consistent(model_path: Path) -> bool:
    """Whether the model maps input.npz to expected.npz, under the rounding rules of some runtime."""
    try:
        model = load(model_path)
        inputs, expected, error_bounds = (read_arrays(model_path.with_name(name)) for name in ARRAY_FILE_NAMES)
        if not (isinstance(inputs, dict) and isinstance(expected, dict) and isinstance(error_bounds, dict)):
            return False
        results = (model.clone().run(inputs, like=like) for like in model.format.profiles)
        return any(
            actual.keys() == expected.keys() and all(_is_close(actual[name], expected[name]) for name in actual)
            for actual in results
        )
    except RefkernError:
        return False


def _is_close(actual: Value, expected: Value) -> bool:
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return False
    if actual.dtype.kind in "fc" and (actual.dtype, actual.shape) == (expected.dtype, expected.shape):
        return np.allclose(actual, expected, equal_nan=True)  # The order of summation depends on the machine.
    return actual.tolist() == expected.tolist()


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other threads and processes, so that a directory never mixes the files of two reproducers."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            with contextlib.suppress(OSError):  # NFS cannot lock a directory.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _convert_os_error(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefkernError(f"Cannot write {directory}: {error.strerror or error}.") from error
