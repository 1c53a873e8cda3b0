"""Load a Keras model from an untrusted .keras archive or HDF5 file.

Keras's safe mode refuses bytecode, pickles and files outside the archive. It still lets a configuration call nearly any
function of Keras, and allocate weights of any size, so both are validated here.
"""

import io
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from refkern.errors import RefkernError
from refkern.formats.detection import is_hdf5
from refkern.formats.tensorflow.keras_upgrade import KERAS2_HARD_SIGMOID, upgrade_entry
from refkern.io.archives import open_zip, read_zip_member

EXPORT_ADVICE = "If you trust it, load it in Keras, call model.export(DIRECTORY), and give that directory."
_WEIGHTS_FILE = "model.weights.h5"
_ALLOWED_CLASSES = re.compile(
    r"keras\.(Sequential|Model|\w*DTypePolicy\w*|src\.applications\.[\w.]+)|builtins\.\w+|keras\.(src\.)?"
    r"(activations|constraints|dtype_policies|initializers|layers|legacy\.layers|losses|metrics|models|ops|optimizers"
    r"|quantizers|regularizers)\.[\w.]+"
)
_ALLOWED_WITHOUT_MODULE = re.compile(
    r"(?!TypeSpec|CompositeTensor)[A-Z]\w*|__(tuple|ellipsis|slice|bytes|numpy|tensor|keras_tensor)__"
)
_CODE_EXECUTING_LAYERS = re.compile(r"Lambda|__lambda__|TFSMLayer|TorchModuleWrapper|JaxLayer|FlaxLayer")
_ALLOWED_FUNCTIONS = re.compile(r"(builtins|keras\.(src\.)?(activations|losses|metrics|ops)[\w.]*)\.\w+")


def load_keras(tf: Any, keras: Any, content: bytes) -> Any:
    if not is_hdf5(content):
        config, weight_bytes = _read_archive_config(content)
        _validate_config(keras, config | {"compile_config": None})  # The loss and the optimizer are not loaded.
        return _load_in_safe_mode(tf, keras, content, "model.keras", weight_bytes)
    from refkern.formats.tensorflow import keras_hdf5

    config, major_version = keras_hdf5.read_hdf5_config(content)
    for entry in _iter_objects(config):
        upgrade_entry(entry, major_version)

    def keras2_hard_sigmoid(x: Any) -> Any:  # A wrapper such as Bidirectional looks it up again by this name.
        return tf.clip_by_value(0.2 * x + 0.5, 0.0, 1.0)

    keras.saving.get_custom_objects()[KERAS2_HARD_SIGMOID] = keras2_hard_sigmoid
    _validate_config(keras, config)
    return _load_in_safe_mode(tf, keras, keras_hdf5.replace_hdf5_config(content, config), "model.h5", len(content))


def _read_archive_config(content: bytes) -> tuple[Any, int]:
    """The configuration in a .keras archive, and the size of its weights in bytes."""
    with open_zip(io.BytesIO(content), "The model") as archive:
        if _WEIGHTS_FILE not in archive.namelist():
            raise RefkernError(
                f"The .keras archive lacks {_WEIGHTS_FILE}. Save it again, without sharding the weights."
            )
        return json.loads(read_zip_member(archive, "config.json")), archive.getinfo(_WEIGHTS_FILE).file_size


def _validate_config(keras: Any, config: Any) -> None:
    for entry in _iter_objects(config):
        if name := _get_disallowed_name(entry, keras.saving.get_registered_object):
            raise RefkernError(f"refkern loads Keras models in safe mode, and this one uses {name}. {EXPORT_ADVICE}")


def _load_in_safe_mode(tf: Any, keras: Any, content: bytes, file_name: str, weight_bytes: int) -> Any:
    remaining_size = weight_bytes

    def create_if_stored(create: Callable[..., Any], **variable: Any) -> Any:
        """Keras allocates and initializes every weight before it reads the first."""
        nonlocal remaining_size
        if variable.get("shape") is not None:
            remaining_size -= tf.TensorShape(variable["shape"]).num_elements() or 0
        if remaining_size < 0:
            raise ValueError("Its layers have more weights than the file holds")
        return create(**variable)

    with tempfile.TemporaryDirectory() as directory, tf.variable_creator_scope(create_if_stored):
        path = Path(directory, file_name)  # Keras detects the format by the extension.
        path.write_bytes(content)
        try:
            return keras.saving.load_model(path, compile=False, safe_mode=True)
        except Exception as error:  # Layers and HDF5 raise many types for invalid values.
            raise RefkernError(
                f"Keras cannot load the model in safe mode: {summarize_keras_error(error)}. {EXPORT_ADVICE}"
            ) from error


def summarize_keras_error(error: BaseException) -> str:
    """The first sentence of the first cause. Keras wraps it in pages of configuration."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    text = re.sub(r"^A total of .*?>: ", "", " ".join(str(error).split()))  # Skip to the example that follows.
    return text.partition(". ")[0].rstrip(".")[:200]


def _iter_objects(config: Any) -> Iterator[dict[str, Any]]:
    """Every part of a configuration that names a class or a function."""
    if isinstance(config, dict):
        if "class_name" in config:
            yield config
        config = list(config.values())
    for item in config if isinstance(config, list) else ():
        yield from _iter_objects(item)


def _get_disallowed_name(entry: dict[str, Any], get_registered: Callable[[str], Any]) -> str | None:
    """What the entry names, unless that is an allowed part of Keras or an object that the user registered."""
    is_function = entry["class_name"] == "function"
    name = str(entry.get("config") if is_function else entry["class_name"])
    path = f"{entry['module']}.{name}" if entry.get("module") else name
    if _CODE_EXECUTING_LAYERS.search(name):
        return f"a {name} layer"
    if get_registered(name if is_function else str(entry.get("registered_name", name))):
        return None
    if not entry.get("module"):  # Keras imports nothing then, but calls any name that its layers package defines.
        return None if is_function or _ALLOWED_WITHOUT_MODULE.fullmatch(name) else f"'{name}'"
    allowed = (
        _ALLOWED_FUNCTIONS if is_function or name.islower() else _ALLOWED_CLASSES
    )  # Keras finds a function either way.
    is_allowed = name.isidentifier() and allowed.fullmatch(path)
    return None if is_allowed else f"'{path}'"
