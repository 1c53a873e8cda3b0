"""Write the cases to a directory for a device, and verify the outputs that it adds there."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from refkern.analysis.conformance.runner import CaseResult, build_case, build_case_result, describe_case
from refkern.analysis.conformance.sampler import CaseGenerator
from refkern.analysis.numerics.precision import ArithmeticName
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.capture_files import DUMP_SUFFIXES, Dump, read_dump
from refkern.analysis.verification.external_capture import verify_capture
from refkern.errors import RefkernError
from refkern.formats import FORMAT_NAMES, load_format
from refkern.inputs.options import InputOptions
from refkern.io.directories import list_visible_files
from refkern.model import load
from refkern_kernels._arrays import Array

MANIFEST_NAME = "manifest.json"
_MANIFEST_VERSION = 1


@dataclass
class TensorEntry:
    name: str
    dtype: str
    shape: list[int]
    file: str  # Relative to the manifest, without the suffix .npy or .bin.


@dataclass
class CaseEntry:
    name: str
    format: str
    op: str
    model: str
    sha256: str  # Of the model and the raw inputs, which the device and the verifier must both have used.
    inputs: list[TensorEntry]
    outputs: list[TensorEntry]


def validate_export_directory(directory: Path) -> None:
    if os.path.lexists(directory) and (not directory.is_dir() or list_visible_files(directory)):
        raise RefkernError(f"{directory} is not an empty directory, and will not be overwritten. Choose another.")


def export_cases(directory: Path, generator: CaseGenerator, seed: int) -> Iterator[CaseEntry]:
    for index in range(generator.count):
        name, content, model, feed = build_case(generator, index, seed)
        case_directory = f"{model.format.name}-{name}"
        inputs = {name: np.asarray(feed[name]) for name in model.graph.inputs}
        outputs = {name: np.asarray(y) for name, y in model.run(feed).items()}
        entry = CaseEntry(
            name,
            model.format.name,
            generator.op,
            f"{case_directory}/model{model.format.suffix}",
            _compute_digest(content, inputs),
            _describe_tensors(inputs, f"{case_directory}/input"),
            _describe_tensors(outputs, f"{case_directory}/output"),
        )
        _create_file(directory / entry.model, content)
        for tensor, x in zip(entry.inputs, inputs.values()):
            np.save(buffer := io.BytesIO(), x.copy(order="C"))
            _create_file(directory / f"{tensor.file}.npy", buffer.getvalue())
            _create_file(directory / f"{tensor.file}.bin", x.tobytes())
        yield entry


def write_manifest(directory: Path, seed: int, cases: list[CaseEntry]) -> None:
    manifest = {"version": _MANIFEST_VERSION, "seed": seed, "cases": [asdict(case) for case in cases]}
    _create_file(directory / MANIFEST_NAME, json.dumps(manifest, indent=1).encode())


def read_manifest(directory: Path) -> tuple[int, list[CaseEntry]]:
    """The seed and the cases."""
    path = directory / MANIFEST_NAME
    if not path.is_file():
        raise RefkernError(f"{directory} has no {MANIFEST_NAME}. Give a directory that `conform --export` wrote.")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["version"] != _MANIFEST_VERSION:
            raise RefkernError(f"{path} has version {manifest['version']!r}, expected {_MANIFEST_VERSION}.")
        return int(manifest["seed"]), [_parse_case(case) for case in manifest["cases"]]
    except (ValueError, LookupError, TypeError) as error:
        raise RefkernError(f"{path} is damaged, or `conform --export` did not write it. ({error!r})") from error


def find_unmatched_files(directory: Path, cases: list[CaseEntry]) -> list[str]:
    """The dumps that are no input or output of any case."""
    stems = {tensor.file for case in cases for tensor in (*case.inputs, *case.outputs)}
    files = (file.relative_to(directory) for file in list_visible_files(directory))
    dumps = (file for file in files if file.suffix.lower() in DUMP_SUFFIXES)
    return [file.as_posix() for file in dumps if file.with_suffix("").as_posix() not in stems]


@np.errstate(all="ignore")
def verify_exported_case(
    directory: Path, case: CaseEntry, repro: Path | None, arithmetic: ArithmeticName | None
) -> CaseResult:
    """A file that is missing or unreadable makes the case `unchecked`: it shows nothing about a kernel."""
    description = ""
    try:
        outputs = {tensor.name: _read_output(directory, tensor) for tensor in case.outputs}
        inputs = {tensor.name: np.asarray(read_dump(directory / f"{tensor.file}.npy")) for tensor in case.inputs}
        if _compute_digest(content := (directory / case.model).read_bytes(), inputs) != case.sha256:
            raise RefkernError(f"{case.model} or its inputs changed after the export.")
        description = describe_case((model := load(content)).graph)
        result = verify_capture(
            outputs,
            model,
            inputs,
            TolerancePolicy(model.format, None, False, arithmetic),
            InputOptions(),
            show_progress=False,
        )
    except (RefkernError, OSError) as error:
        return CaseResult(case.format, case.op, case.name, description, "unchecked", str(error), is_harness_error=True)
    return build_case_result(case.name, result, repro)


def _read_output(directory: Path, tensor: TensorEntry) -> Dump:
    paths = [path for suffix in DUMP_SUFFIXES if (path := directory / f"{tensor.file}{suffix}").exists()]
    if not paths:
        raise RefkernError(f"{tensor.file}.bin or .npy is missing.")
    if len(paths) > 1:
        raise RefkernError(f"{paths[0]} and {paths[1]} both hold '{tensor.name}'. Remove one.")
    return read_dump(paths[0])


def _parse_case(fields: dict) -> CaseEntry:
    inputs, outputs = ([TensorEntry(**tensor) for tensor in fields[key]] for key in ("inputs", "outputs"))
    case = replace(CaseEntry(**fields), inputs=inputs, outputs=outputs)
    # The directory comes back from another machine, so its manifest must not name a path outside it.
    paths = [case.model, *(tensor.file for tensor in (*case.inputs, *case.outputs))]
    if not re.fullmatch(r"[\w-]+", case.name) or not all(re.fullmatch(r"[\w-]+/\w[\w.]*", path) for path in paths):
        raise ValueError(f"case {case.name} has an invalid name or path")
    if case.format not in FORMAT_NAMES or not case.model.endswith(load_format(case.format).suffix):
        raise ValueError(f"case {case.name} has an invalid format")
    return case


def _describe_tensors(arrays: dict[str, Array], prefix: str) -> list[TensorEntry]:
    return [
        TensorEntry(name, x.dtype.name, list(x.shape), f"{prefix}_{index}")
        for index, (name, x) in enumerate(arrays.items())
    ]


def _compute_digest(content: bytes, inputs: dict[str, Array]) -> str:
    return hashlib.sha256(b"".join([content, *(x.tobytes() for x in inputs.values())])).hexdigest()


def _create_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise RefkernError(f"Cannot write {path}: {error.strerror or error}.") from error
