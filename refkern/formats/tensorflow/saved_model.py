"""Read a SavedModel. Loading one in TensorFlow would run its restoring and initializing ops, so it is only parsed."""

import functools
from collections.abc import Collection, Mapping
from pathlib import Path

from refkern.errors import RefkernError
from refkern.formats.tensorflow.checkpoint import Checkpoint
from refkern.formats.tensorflow.freezing import FrozenSignature, find_updating_nodes, freeze
from refkern.formats.tensorflow.inlining import InlinedGraph
from refkern.formats.tensorflow.messages import Message, SavedModel
from refkern.formats.tensorflow.references import get_node_name
from refkern.formats.tensorflow.updates import UNSUPPORTED_ATTRIBUTE
from refkern.io.model_files import find_graph_file
from refkern_kernels._arrays import Array

_INIT_SIGNATURE, _INIT_COLLECTIONS = "__saved_model_init_op", ("saved_model_main_op", "legacy_init_op")


def freeze_saved_model(source: Path | bytes) -> dict[str, FrozenSignature]:
    """Each signature that has only dense inputs and outputs, the default one first."""
    file = source if isinstance(source, bytes) else find_graph_file(source)
    saved = SavedModel.FromString(file if isinstance(file, bytes) else file.read_bytes())
    meta = select_meta_graph(saved)
    graph = InlinedGraph(meta.graph_def)
    keys = _find_checkpoint_keys(graph.nodes)
    _merge_shared_handles(graph.nodes, restored=keys)
    for variable, update in find_updating_nodes(graph, find_init_ops(meta)).items():
        reason = f"the model's init op overwrites its saved value in '{update}', which is not implemented"
        graph.nodes[variable].attr[UNSUPPORTED_ATTRIBUTE].s = reason.encode()
        keys.pop(variable, None)
    load_checkpoint = functools.cache(lambda: Checkpoint(file))  # A model without variables need not have one.

    @functools.cache
    def get_saved_value(name: str) -> Array | None:
        return load_checkpoint()[keys[name]] if name in keys else None

    signatures = {}
    for name in sorted(meta.signature_def, key=lambda name: (name != "serving_default", name)):
        inputs = _get_tensor_names(meta.signature_def[name].inputs)
        outputs = _get_tensor_names(meta.signature_def[name].outputs)
        if not name.startswith("__saved_model") and all([*inputs.values(), *outputs.values()]):
            signatures[name] = inputs, outputs
    if not signatures:
        raise RefkernError("The SavedModel has no signature of dense tensors. Save it again with `signatures=`.")
    return freeze(graph, signatures, get_saved_value)


def select_meta_graph(saved: Message) -> Message:
    """The graph that is tagged for serving, or else the first."""
    return min(saved.meta_graphs, key=lambda meta: list(meta.meta_info_def.tags) != ["serve"])


def find_init_ops(meta: Message) -> list[str]:
    """The nodes that TensorFlow runs after it restores the variables."""
    if _INIT_SIGNATURE in meta.signature_def:
        return [get_node_name(output.name) for output in meta.signature_def[_INIT_SIGNATURE].outputs.values()]
    keys = [key for key in _INIT_COLLECTIONS if key in meta.collection_def]
    return [get_node_name(name) for key in keys[:1] for name in meta.collection_def[key].node_list.value]


def _get_tensor_names(tensors: Mapping[str, Message]) -> dict[str, str]:
    """A signature has no order of its own. This one puts output_2 before output_10."""

    def get_sort_key(key: str) -> tuple[str, int, str]:
        return key.rstrip("0123456789"), len(key), key

    return {key: tensors[key].name for key in sorted(tensors, key=get_sort_key)}


def _merge_shared_handles(nodes: Mapping[str, Message], restored: Collection[str]) -> None:
    """Handles with the same container and shared name refer to one variable, so each becomes an alias of one node."""
    first_handles: dict[tuple[bytes, bytes], str] = {}
    for name in [*restored, *(name for name in nodes if name not in restored)]:
        if (node := nodes[name]).op == "VarHandleOp" and "shared_name" in node.attr and node.attr["shared_name"].s:
            container = node.attr["container"].s if "container" in node.attr else b""
            first = first_handles.setdefault((container, node.attr["shared_name"].s), name)
            if first != name and name not in restored:
                node.op, node.input[:] = "Identity", [f"{first}:0", *node.input]
                node.attr.clear()


def _find_checkpoint_keys(nodes: Mapping[str, Message]) -> dict[str, bytes]:
    """Each variable's key, read from the ops that would restore it."""

    def find_producer(name: str) -> tuple[Message, int]:
        for _ in nodes:
            if nodes[get_node_name(name)].op != "Identity":
                break
            name = nodes[get_node_name(name)].input[0]
        return nodes[get_node_name(name)], int(name.rpartition(":")[2])

    keys = {}
    for node in nodes.values():
        if node.op in ("Assign", "AssignVariableOp"):
            (variable, _), (source, index) = map(find_producer, node.input[:2])
            if source.op == "RestoreV2":
                keys[variable.name] = find_producer(source.input[1])[0].attr["value"].tensor.string_val[index]
    return keys
