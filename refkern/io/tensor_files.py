"""Read and write the files that hold tensors. Nothing is ever unpickled."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from refkern import limits
from refkern.errors import RefkernError
from refkern.io.atomic import open_atomic
from refkern.io.model_files import HEADER_BYTES, find_graph_file, reject_placeholder_file
from refkern.io.text_arrays import read_csv, read_json
from refkern.ir.graph import ModelFile, Value
from refkern.text import escape_line, join_names
from refkern_kernels._arrays import Array


class NamedTensorProto(dict[str, Value]):
    """The one array of a TensorProto file, by the name that is stored in it."""


def split_name(argument: str) -> tuple[str | None, Path]:
    """NAME=FILE or FILE. Either may itself contain an equals sign."""
    if not os.path.exists(argument):
        for index in (i for i, character in enumerate(argument) if character == "="):
            if os.path.exists(argument[index + 1 :]):
                return argument[:index], Path(argument[index + 1 :])
    return None, Path(argument)


def read_inputs(argument: str) -> Array | dict[str, Value]:
    """What an INPUT argument holds: an array, or arrays by name."""
    name, path = split_name(argument)
    content = read_arrays(path)
    if name is None or not isinstance(content, dict):
        return content if name is None else {name: content}
    if name not in content and len(content) != 1:
        raise RefkernError(f"{path} holds {join_names(content)}, so it is unclear which is '{name}'.")
    return {name: content.get(name, next(iter(content.values())))}


def read_arrays(path: Path) -> Array | dict[str, Value]:
    """A .npy or an unnamed TensorProto as an array; an .npz or a named TensorProto as a dict.

    Those are known by their content. CSV, JSON and safetensors files are known by their suffix.
    """
    try:
        with path.open("rb") as file:
            reject_placeholder_file(magic := file.read(HEADER_BYTES), str(path))
            file.seek(0)
            if not magic:
                raise RefkernError(f"{path} is empty. Save it again.")
            if magic.startswith(b"\x93NUMPY"[: len(magic)]):
                return _read_npy(file, path.stat().st_size)
            if re.match(rb"PK?\Z|PK[\x03\x05]", magic):
                return _read_archive(file, path)
            if reader := _READERS.get(path.suffix.lower()):
                return reader(path)
            if magic[:1] in (b"\x08", b"\x10"):  # A TensorProto starts with its dimensions or its type.
                import onnx

                proto = onnx.TensorProto.FromString(file.read())
                proto.ClearField("data_location")  # An input file must not reference other files.
                array = onnx.numpy_helper.to_array(proto)
                return NamedTensorProto({proto.name: array}) if proto.name else array
    except RefkernError:
        raise
    except OSError as error:
        raise RefkernError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        if "pickle" in str(error):
            raise RefkernError(f"{path} holds pickled objects, which refkern never opens. Save plain arrays.") from None
        raise RefkernError(f"{path} is truncated, damaged or not an array. Save it again. ({error})") from error
    raise RefkernError(f"{path} is not a .npy, an .npz or another known type of input. Save it with numpy.save.")


def _read_safetensors(path: Path) -> dict[str, Value]:
    import ml_dtypes  # noqa: F401 - registers bfloat16 and float8 with NumPy
    from safetensors.numpy import load_file

    return dict(load_file(path))


_READERS = {".csv": read_csv, ".tsv": read_csv, ".json": read_json, ".safetensors": _read_safetensors}


def read_stacked_arrays(path: Path) -> Array | dict[str, Value]:
    """Like `read_arrays`, but a .npy or an .npz is memory-mapped, so that memory does not grow with the first axis."""
    import tempfile

    from refkern.io.archives import open_zip

    # `read_arrays` reads the other types, and explains any failure.
    with contextlib.suppress(Exception), path.open("rb") as file:
        if file.read(2) != b"PK":
            return _map_npy(path)
        with open_zip(file, str(path)) as archive, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
            # A mapping outlives the removal of its file. Two names can extract to one path, so each has a directory.
            return {
                member.filename.removesuffix(".npy"): _map_npy(archive.extract(member, Path(root, str(index))))
                for index, member in enumerate(archive.infolist())
            }
    return read_arrays(path)


def _map_npy(path: Path | str) -> Array:
    with open(path, "rb") as file:
        _validate_npy_header(file, os.path.getsize(path))
    return np.lib.format.open_memmap(path, mode="r")


def _read_npy(file: IO[bytes], byte_count: int) -> Array:
    _validate_npy_header(file, byte_count)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _validate_npy_header(file: IO[bytes], byte_count: int) -> None:
    """NumPy allocates the declared shape before it reads any data."""
    is_version_1 = np.lib.format.read_magic(file)[0] == 1
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0)(
        file
    )
    data_bytes = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (data_bytes > byte_count - file.tell() and not dtype.hasobject):
        raise ValueError(f"its header declares {dtype}{list(shape)}, but it has {byte_count:,} bytes")
    if not data_bytes:  # The file's size does not bound the other axes of an empty array.
        limits.require_size(shape)


def _read_archive(file: IO[bytes], path: Path) -> dict[str, Value]:
    from refkern.io.archives import open_zip

    with open_zip(file, str(path)) as archive:
        members = archive.infolist()
        if other := next((member.filename for member in members if not member.filename.endswith(".npy")), None):
            raise RefkernError(
                f"{path} is a zip archive, not an .npz: it holds '{escape_line(other)}'. Unpack it first."
            )
        return {
            member.filename.removesuffix(".npy"): _read_npy(archive.open(member), member.file_size)
            for member in members
        }


def require_not_an_input(target: Path, sources: Iterable[Any]) -> None:
    """`sources` are INPUT arguments, paths, and model files, which stand for all their files. Others are ignored."""
    for source in sources if os.path.exists(target) else ():
        if isinstance(source, ModelFile):
            require_not_an_input(target, _list_model_files(source))
        elif isinstance(source, str | os.PathLike):
            path = split_name(os.fspath(source))[1]
            if os.path.exists(path) and target.samefile(path):
                raise RefkernError(
                    f"{target} is an input of this command and will not be overwritten. Choose another name."
                )


def _list_model_files(model_file: ModelFile) -> list[Path]:
    if isinstance(model_file.source, bytes):
        return model_file.external_files  # The container that it was extracted from, if any.
    file = find_graph_file(model_file.source)
    fingerprint = file.with_name("fingerprint.pb")
    return [file, *model_file.external_files, fingerprint, *file.parent.glob("variables/variables.*")]


def write_arrays(path: Path, values: Mapping[str, Value]) -> None:
    """Write an .npz. Items of sequences and maps become NAME[KEY]. Handles and empty optionals are omitted."""
    with open_array_writer(path) as write:
        write(values, None)


@contextlib.contextmanager
def open_array_writer(path: Path) -> Iterator[Callable[[Mapping[str, Value], str | int | None], None]]:
    """Yields `write(values, sample)`, which appends to an .npz. Unless `sample` is None, names become NAME[SAMPLE]."""
    import zipfile

    def write(values: Mapping[str, Value], sample: str | int | None) -> None:
        for name, array in flatten_values(values if sample is None else {k: {sample: x} for k, x in values.items()}):
            # Not numpy.savez, which would take a tensor named "file" for its own argument.
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                plain = np.array(array.tolist()) if array.dtype.kind == "O" else array
                if plain.dtype.str[1:] == "f1":  # The type string of float8_e5m2, which NumPy cannot read back.
                    plain = plain.view("V1")
                np.lib.format.write_array(member, plain, allow_pickle=False)

    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        yield write


def flatten_values(values: Mapping[str, Value]) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in values.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from flatten_values({name + f"[{key}]": item for key, item in items})
        elif isinstance(value, np.ndarray | np.generic | float | int | str | bytes):
            yield name, np.asarray(value)
