"""Rewrite the configuration of an HDF5 file in place, so that Keras 3 builds the model that was saved."""

import re
from collections.abc import Iterator
from typing import Any

from refkern.errors import RefkernError

KERAS2_HARD_SIGMOID = "keras2_hard_sigmoid"  # Its slope is 0.2. Keras 3's `hard_sigmoid` has 1/6.

_ANY_VALUE = object()
# By class name: the arguments that Keras 2 stores and Keras 3 rejects, each with the value at which it has no effect.
_UNUSED_ARGUMENTS: dict[str, dict[str, object]] = {
    r"\w*(RNN|LSTM|GRU)\w*": {"time_major": False},
    r"(Depthwise|Separable)Conv\dD|Conv\dDTranspose": {"groups": 1},
    r"(Depthwise|Separable)Conv\dD": dict.fromkeys(
        ["kernel_initializer", "kernel_regularizer", "kernel_constraint"], _ANY_VALUE
    ),
    r"SpatialDropout\dD": dict.fromkeys(["trainable", "noise_shape"], _ANY_VALUE),
    "MultiHeadAttention": dict.fromkeys(["query_shape", "key_shape", "value_shape"], _ANY_VALUE)
    | {"softmax_robust_masking": False},
}
_MODEL_MODULES = {"Sequential": "keras", "Model": "keras", "Functional": "keras.src.models.functional"}
_KERAS2_LAYER_MODULES = re.compile(r"(tf_)?keras(\.layers|\.src\.engine\.\w+)?")


def upgrade_entry(entry: dict[str, Any], major_version: int) -> None:
    """`entry` names a class and holds its configuration. Entries that it contains are upgraded by later calls."""
    name = str(entry["class_name"])
    if name == "Sequential" and isinstance(entry.get("config"), list):
        entry["config"] = {"layers": entry["config"]}
    if not isinstance(config := entry.get("config"), dict):
        return
    # Keras's loader silently replaces an axis that is neither an integer nor a list of one by the layer's default.
    if "name" in config and isinstance(axis := config.get("axis"), dict | list):
        axes = axis.get("items") if isinstance(axis, dict) else axis
        if not isinstance(axes, list) or len(axes) != 1:
            raise RefkernError(f"Keras 3 cannot load a {name} layer with axis {axes} from HDF5. Save it as .keras.")
        config["axis"] = axes[0]
    if major_version == 2:
        _upgrade_arguments(name, config)
        _upgrade_modules(config)
        if name == "Sequential":
            _insert_input_layer(config["layers"])
        elif name in _MODEL_MODULES:
            _upgrade_connectivity(config)


def _upgrade_arguments(class_name: str, config: dict[str, Any]) -> None:
    for pattern, arguments in _UNUSED_ARGUMENTS.items():
        for argument, unused_value in arguments.items() if re.fullmatch(pattern, class_name) else ():
            if unused_value is _ANY_VALUE or config.get(argument) == unused_value:
                config.pop(argument, None)
    for argument in "activation", "recurrent_activation":
        if config.get(argument) == "hard_sigmoid":
            config[argument] = {"class_name": "function", "config": KERAS2_HARD_SIGMOID}


def _upgrade_modules(config: dict[str, Any]) -> None:
    """Keras 3 converts a model's old layers only if they name no module, and finds a wrapped layer only by one."""
    for layer in config.get("layers", ()):
        if _KERAS2_LAYER_MODULES.fullmatch(str(layer.get("module"))):
            del layer["module"]
    for layer in filter(None, map(config.get, ["layer", "backward_layer", "cell"])):
        if _KERAS2_LAYER_MODULES.fullmatch(str(layer.get("module", "keras"))):
            layer["module"] = _MODEL_MODULES.get(layer["class_name"], "keras.layers")


def _insert_input_layer(layers: list[dict[str, Any]]) -> None:
    if layers and layers[0]["class_name"] != "InputLayer" and "batch_input_shape" in (first := layers[0]["config"]):
        declared = {"batch_shape": first.pop("batch_input_shape"), "dtype": first.get("dtype"), "name": "input"}
        layers.insert(0, {"class_name": "InputLayer", "config": declared})


def _upgrade_connectivity(config: dict[str, Any]) -> None:
    """Keras 2 refers to a tensor as [layer name, call index, output index], and to a call as a list of those."""
    class_names = {layer["name"]: layer["class_name"] for layer in config["layers"]}

    def is_reference(item: Any) -> bool:
        return isinstance(item, list) and len(item) > 2 and isinstance(item[0], str) and item[0] in class_names

    def iter_references(item: Any) -> Iterator[list[Any]]:
        if is_reference(item):
            yield item
        for child in item.values() if isinstance(item, dict) else item if isinstance(item, list) else ():
            yield from iter_references(child)

    outputs = list(iter_references(config["output_layers"]))
    operands = list(iter_references([layer["inbound_nodes"] for layer in config["layers"]]))
    # Call 0 of a nested model is its own graph, if it has one. Keras 3 skips it only for an output of a Functional.
    counted_from_zero = {reference[0] for reference in operands + outputs if reference[1] == 0}
    for reference in operands + [output for output in outputs if class_names[output[0]] == "Sequential"]:
        reference[1] -= class_names[reference[0]] in _MODEL_MODULES and reference[0] not in counted_from_zero

    def convert_argument(item: Any) -> Any:
        if not is_reference(item):
            return list(map(convert_argument, item)) if isinstance(item, list) else item
        placeholder = {"shape": [], "dtype": "float32", "keras_history": item[:3]}
        return {"class_name": "__keras_tensor__", "config": placeholder}

    def convert_call(references: list[Any]) -> Any:
        if not isinstance(references, list) or not all(map(is_reference, references)):
            return references
        keywords = references[0][3] if len(references[0]) > 3 else {}
        argument = convert_argument(references[0] if len(references) == 1 else references)
        return {"args": [argument], "kwargs": {key: convert_argument(value) for key, value in keywords.items()}}

    for layer in config["layers"]:
        layer["inbound_nodes"] = list(map(convert_call, layer["inbound_nodes"]))
    for key in "input_layers", "output_layers":
        if isinstance(config[key], list) and len(config[key]) == 1:  # Keras 2 stores a single tensor as a list of one.
            config[key] = config[key][0]
