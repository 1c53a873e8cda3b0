"""Detect a model's format from its content, and identify files that are not models."""

import re
from pathlib import Path

from refkern.errors import RefkernError
from refkern.io.model_files import HEADER_BYTES, MODEL_SUFFIXES, find_graph_file, reject_placeholder_file

# The magic bytes of other file types, with the message for each.
_OTHER_FILE_TYPES = {
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!": "is an archive. Unpack it first",
    rb".{257}ustar": "is a tar archive. Unpack it first",
    rb"\x93NUMPY": "is a NumPy array, not a model. The model comes first, then its inputs",
    rb"GGUF": "is a GGUF file, which refkern does not read",
    rb'.{4}\0{4}\{"': "is a safetensors file, which holds weights but no graph. Export the model to ONNX",
    rb"\x80[\x02-\x05]": "is a pickle, which refkern never opens. Export it to ONNX",
    rb".{4}ORTM": "is in ONNX Runtime's own .ort format. Give the .onnx it was made from",
    rb"\Z": "is empty. Download or export it again",
}


def detect_format(source: Path | bytes) -> str:
    """The name of the model's format."""
    file = source if isinstance(source, bytes) else find_graph_file(source)
    header, label = _read_header(file), "The data" if isinstance(file, bytes) else str(file)
    if is_tflite(header):
        return "tflite"
    if is_hdf5(header):
        return "tensorflow"
    reject_placeholder_file(header, label)
    for pattern, message in _OTHER_FILE_TYPES.items():
        if re.match(pattern, header, re.DOTALL):
            raise RefkernError(f"{label} {message}.")
    if is_zip(header):
        return _detect_zip_format(file, label)
    if len(header) < 8:
        raise RefkernError(f"{label} has only {len(header)} bytes, so it is truncated. Download or export it again.")
    if not header.strip(b"\0"):
        raise RefkernError(f"{label} begins with nothing but zeros, as an unfinished download does. Fetch it again.")
    # A GraphDef that is truncated inside its first name can look like text.
    text = " ".join(header.decode(errors="replace").split()).rstrip("\ufffd")
    if text and text.isprintable() and "\ufffd" not in text and not re.match(rb"\n..?\n", header, re.DOTALL):
        raise RefkernError(f"{label} is text, not a model in binary form. It begins: {text[:60]}")
    # The rest are protobufs. A GraphDef starts with a node, and a ModelProto with a number, its IR version.
    if header[:1] == b"\x0a" or is_saved_model(header):
        return "tensorflow"
    if header[:1] == b"\x08":
        return "onnx"
    raise RefkernError(f"{label} is not a TFLite, ONNX, TensorFlow or Keras model.")


def is_tflite(header: bytes) -> bool:
    return header[4:8] == b"TFL3"


def is_zip(header: bytes) -> bool:
    return header.lstrip(b"\0").startswith(b"PK")  # MediaPipe pads its .task bundles in front.


def is_hdf5(header: bytes) -> bool:
    return header.startswith(b"\x89HDF")


def is_keras_file(header: bytes) -> bool:
    """Whether a file that was detected as TensorFlow's is a .keras archive or Keras's HDF5 format."""
    return is_zip(header) or is_hdf5(header)


def is_saved_model(source: Path | bytes) -> bool:
    """A SavedModel starts with its version, 1, then the length and the first field of its graph."""
    return bool(re.match(rb"\x08\x01\x12[\x80-\xff]*[\x00-\x7f][\x0a\x12]", _read_header(source)))


def _read_header(source: Path | bytes) -> bytes:
    if isinstance(source, bytes):
        return source[:HEADER_BYTES]
    if source.is_fifo():
        raise RefkernError(f"{source} is a pipe, which can be read only once. Save the model to a file.")
    with find_graph_file(source).open("rb") as file:
        return file.read(HEADER_BYTES)


def _detect_zip_format(source: Path | bytes, label: str) -> str:
    import io
    import zipfile

    try:
        names = zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source).namelist()
    except zipfile.BadZipFile, NotImplementedError, ValueError:
        raise RefkernError(f"{label} is a truncated or damaged zip file. Download it again.") from None
    if any(name.endswith("data.pkl") for name in names):
        raise RefkernError(f"{label} is a PyTorch checkpoint, which refkern never opens. Export it to ONNX.")
    if all(name.endswith(".npy") for name in names):
        raise RefkernError(f"{label} is a zip archive with no model in it. The model comes first, then its inputs.")
    models = [name for name in names if name.lower().endswith(MODEL_SUFFIXES) and not name.startswith("__MACOSX")]
    if "config.json" in names and ("model.weights.h5" in names or ("metadata.json" in names and not models)):
        return "tensorflow"
    model = min(models, key=lambda name: not name.endswith("saved_model.pb"), default="the model in it")
    raise RefkernError(f"{label} is a zip archive. Unpack it and give {model}.")
