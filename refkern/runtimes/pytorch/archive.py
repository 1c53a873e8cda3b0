"""Read a `.pt2` archive as data: a JSON graph and raw weights. This needs no PyTorch.

`torch.export.load` is never called, because it runs code from the file. It unpickles sample inputs, weights and custom
objects, evaluates shape expressions with SymPy, pastes names and guards into generated Python, imports the modules that
tree specs name, and loads AOTInductor libraries. Here a pickled weight or object is refused, and the rest is not read.
"""

import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from refkern import limits
from refkern.errors import RefkernError, UnsupportedError
from refkern.io.archives import open_zip, read_zip_member
from refkern.io.model_files import HEADER_BYTES, reject_placeholder_file
from refkern.ir.graph import Graph, Tensor

SCHEMA_MAJOR_VERSION = 8
# The values of ScalarType in torch/_export/serde/schema.py.
DTYPES: dict[int, Any] = {
    1: np.uint8, 2: np.int8, 3: np.int16, 4: np.int32, 5: np.int64, 6: np.float16, 7: np.float32, 8: np.float64,
    10: np.complex64, 11: np.complex128, 12: np.bool, 13: ml_dtypes.bfloat16, 28: np.uint16, 34: np.uint32,
    35: np.uint64,
}  # fmt: skip
_SCALAR_DTYPES = {"as_sym_int": np.int64, "as_sym_float": np.float64, "as_sym_bool": np.bool}
# The field of each kind of input spec that names the tensor's entry in the weights or constants.
_STORED_NAME_FIELDS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
_SYMBOL = re.compile(r"Symbol\('(\w+)'[\w, =]*\)")
_GRAPH_MEMBER = "models/model.json"
_PAYLOAD_CONFIGS = {"data/weights": "model_weights_config.json", "data/constants": "model_constants_config.json"}


@dataclass(frozen=True)
class Parameter:
    """A parameter, buffer or constant tensor."""

    path: str  # As in `state_dict()`.
    value: np.ndarray


@dataclass(frozen=True)
class ExportedModel:
    serialized_graph: dict[str, Any]  # `Graph` in torch/_export/serde/schema.py.
    interface: Graph  # The user's inputs and outputs, with no nodes.
    parameters: dict[str, Parameter]  # By their names in `serialized_graph`.
    output_values: dict[str, str]  # For each of `interface.outputs`, its name in `serialized_graph`.


def is_pt2_file(path: Path) -> bool:
    """Whether `path` has the suffix `.pt2` or, under another name, the members of one."""
    if path.suffix.lower() == ".pt2":
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/{_GRAPH_MEMBER}") for name in archive.namelist())
    except OSError, zipfile.BadZipFile, NotImplementedError, ValueError:
        return False


def read_pt2_file(path: Path) -> ExportedModel:
    try:
        with path.open("rb") as file:
            reject_placeholder_file(file.read(HEADER_BYTES), str(path))
            return read_pt2_archive(file, str(path))
    except OSError as error:
        raise RefkernError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_pt2_archive(file: IO[bytes], label: str) -> ExportedModel:
    try:
        with open_zip(file, label) as archive:
            return _read_model(archive, label)
    except RefkernError, OSError:
        raise
    except Exception as error:
        raise RefkernError(
            f"{label} is truncated, damaged or not a .pt2 archive. Save it again with torch.export.save. ({error!r})"
        ) from error


def _read_model(archive: zipfile.ZipFile, label: str) -> ExportedModel:
    # The root directory is named after the file as it was first saved.
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    required_members = [_GRAPH_MEMBER, *map("/".join, _PAYLOAD_CONFIGS.items())]
    if missing := next((name for name in required_members if name not in members), None):
        raise RefkernError(
            f"{label} has no member {missing}, so it is a checkpoint, an AOTInductor package, or an older archive "
            "with pickled weights. Save the ExportedProgram with torch.export.save from a current PyTorch."
        )
    program = json.loads(read_zip_member(archive, members[_GRAPH_MEMBER]))
    if (version := program["schema_version"]["major"]) != SCHEMA_MAJOR_VERSION:
        raise UnsupportedError(f"{label} has schema version {version}, expected {SCHEMA_MAJOR_VERSION}.")
    graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
    payloads = {
        path: (directory, payload)
        for directory, config in _PAYLOAD_CONFIGS.items()
        for path, payload in json.loads(read_zip_member(archive, members[f"{directory}/{config}"]))["config"].items()
    }

    storages: dict[str, bytes] = {}  # Tied weights share one.
    inputs, parameters = [], {}
    for ((kind, spec),) in map(dict.items, signature["input_specs"]):
        if kind == "user_input":
            inputs += _describe_value(graph, spec["arg"])
        elif kind in _STORED_NAME_FIELDS:
            directory, payload = payloads[path := spec[_STORED_NAME_FIELDS[kind]]]
            if payload["use_pickle"]:
                raise RefkernError(
                    f"{label} stores {path!r} as a pickle, which refkern never opens. "
                    "Export the model with plain tensors as weights, not tensor subclasses."
                )
            if (member := members[f"{directory}/{payload['path_name']}"]) not in storages:
                storages[member] = read_zip_member(archive, member)
            parameters[spec["arg"]["name"]] = Parameter(path, _view_tensor(storages[member], payload["tensor_meta"]))
        elif kind != "constant_input":
            raise UnsupportedError(
                f"{label} has an input of kind {kind!r}, expected a tensor. refkern never opens a pickled object."
            )

    tensors, output_values = {tensor.name: tensor for tensor in inputs}, dict[str, str]()
    for spec in (spec["user_output"] for spec in signature["output_specs"] if "user_output" in spec):
        for tensor in _describe_value(graph, spec["arg"]):
            value_name = tensor.name
            if value_name in output_values:  # One tensor can be returned twice.
                tensor.name = f"{value_name}.{len(output_values)}"
            tensors[tensor.name], output_values[tensor.name] = tensor, value_name
    interface = Graph(label, [], tensors, tuple(tensor.name for tensor in inputs), tuple(output_values))
    return ExportedModel(graph, interface, parameters, output_values)


def _describe_value(graph: dict[str, Any], argument: dict[str, Any]) -> list[Tensor]:
    """The tensor or symbolic scalar that `argument` names. Empty for a literal, which the export has fixed."""
    ((kind, value),) = argument.items()
    if kind in _SCALAR_DTYPES and "as_name" in value:
        return [Tensor(value["as_name"], np.dtype(_SCALAR_DTYPES[kind]), ())]
    if kind != "as_tensor":
        return []
    metadata = graph["tensor_values"][value["name"]]
    return [Tensor(value["name"], _get_dtype(metadata), tuple(map(_parse_dimension, metadata["sizes"])))]


def _parse_dimension(size: dict[str, Any]) -> int | str | None:
    if "as_int" in size:
        return int(size["as_int"])
    symbol = _SYMBOL.fullmatch(size["as_expr"]["expr_str"])
    return symbol[1] if symbol else None


def _get_dtype(metadata: dict[str, Any]) -> np.dtype:
    if metadata["dtype"] not in DTYPES:
        raise UnsupportedError(f"PyTorch's serialized scalar type {metadata['dtype']!r} is not supported.")
    return np.dtype(DTYPES[metadata["dtype"]])


def _view_tensor(storage: bytes, metadata: dict[str, Any]) -> np.ndarray:
    dtype, shape = _get_dtype(metadata), [size["as_int"] for size in metadata["sizes"]]
    limits.require_size(shape)
    if 0 in shape:
        return np.zeros(shape, dtype)
    if not storage:
        raise RefkernError("A weight in the archive has no data. Export the model with real weights, not fake tensors.")
    strides = [stride["as_int"] * dtype.itemsize for stride in metadata["strides"]]
    offset = metadata["storage_offset"]["as_int"] * dtype.itemsize
    # NumPy's own bounds check overflows on very large strides, so it is done here with Python integers.
    end = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + dtype.itemsize
    if min([offset, *shape, *strides]) < 0 or end > len(storage):
        raise ValueError(f"a tensor of shape {shape} lies outside its storage of {len(storage)} bytes")
    return np.ndarray(shape, dtype, storage, offset, strides)
