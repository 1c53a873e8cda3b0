"""Decide whether TensorFlow may run a user's file as it is, and describe that run for the driver."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from refkern.errors import RefkernError
from refkern.formats.detection import is_keras_file, is_saved_model
from refkern.formats.tensorflow.checkpoint import Checkpoint
from refkern.formats.tensorflow.inlining import InlinedGraph
from refkern.formats.tensorflow.messages import GraphDef, Message, SavedModel
from refkern.formats.tensorflow.references import find_ancestors, get_node_name, get_tensor_name
from refkern.formats.tensorflow.saved_model import find_init_ops, select_meta_graph
from refkern.formats.tensorflow.side_effects import has_external_effects
from refkern.io.model_files import find_graph_file
from refkern.ir.graph import Graph

# Every SavedModel with variables has these, in the functions that save and restore it.
_CHECKPOINT_OPS = ("SaveV2", "MergeV2Checkpoints", "RestoreV2")


def build_driver_options(source: Path | bytes, graph: Graph) -> dict[str, Any]:
    """The driver's options for running the signature `graph` of `source`. Raises `RefkernError` if that is unsafe."""
    file = source if isinstance(source, bytes) else find_graph_file(source)
    content = file if isinstance(file, bytes) else file.read_bytes()
    if is_keras_file(content):
        raise RefkernError("a Keras file contains no graph that TensorFlow can run")
    if not is_saved_model(content):
        _validate_ops(GraphDef.FromString(content), allowed_ops=())
        return {"original_file": {"outputs": {name: name for name in graph.outputs}}}
    saved = SavedModel.FromString(content)
    meta = select_meta_graph(saved)
    _validate_ops(meta.graph_def, allowed_ops=_CHECKPOINT_OPS)
    outputs = {graph.aliases[key]: x.name for key, x in meta.signature_def[graph.name].outputs.items()}
    init_ops = find_init_ops(meta)
    _validate_no_checkpoint_access(_extract_ancestors(meta.graph_def, [*outputs.values(), *init_ops]), meta.graph_def)
    run = {"meta_graph_index": list(saved.meta_graphs).index(meta), "outputs": outputs, "init_ops": init_ops}
    if isinstance(file, Path) and (file.parent / "variables/variables.index").exists():
        _validate_restore(meta)
        Checkpoint(file).validate_shards()
        run["checkpoint_prefix"] = str(file.parent.absolute() / "variables/variables")
    return {"original_file": run}


def _validate_ops(proto: Message, allowed_ops: Collection[str]) -> None:
    for node in [*proto.node, *(node for function in proto.library.function for node in function.node_def)]:
        stream = node.attr["output_stream"].s.decode(errors="replace") if "output_stream" in node.attr else ""
        if node.op not in allowed_ops and has_external_effects(node.op, stream):
            raise _build_refusal(node)


def _build_refusal(node: Message) -> RefkernError:
    return RefkernError(f"{node.op} '{node.name}' could access other files or run other code")


def _extract_ancestors(proto: Message, references: Iterable[str]) -> list[Message]:
    names = find_ancestors({node.name: node for node in proto.node}, references)
    return [node for node in proto.node if node.name in names]


def _validate_no_checkpoint_access(nodes: Iterable[Message], proto: Message) -> None:
    """Raise if one of the nodes is a checkpoint op, or names a function that leads to one."""
    names: list[bytes] = []

    def has_access(node: Message) -> bool:
        # A search of the bytes finds the name in an op type or an attribute at any depth.
        return node.op in _CHECKPOINT_OPS or any(name in node.SerializeToString() for name in names)

    remaining = list(proto.library.function)
    while found := [function for function in remaining if any(map(has_access, function.node_def))]:
        for function in found:
            if "api_implements" in function.attr:  # Grappler may substitute it for another function.
                raise _build_refusal(next(filter(has_access, function.node_def)))
        names += [function.signature.name.encode() for function in found]
        remaining = [function for function in remaining if function.signature.name.encode() not in names]
    if node := next(filter(has_access, nodes), None):
        raise _build_refusal(node)


def _validate_restore(meta: Message) -> None:
    """Raise unless the restore op accesses only the checkpoint that the driver feeds it."""
    nodes = _extract_ancestors(meta.graph_def, [meta.saver_def.restore_op_name])
    inlined = InlinedGraph(GraphDef(node=nodes, library=meta.graph_def.library)).nodes
    prefix = get_tensor_name(meta.saver_def.filename_tensor_name, {})
    others = [node for node in inlined.values() if node.op != "RestoreV2" or not _is_copy(inlined, node.input, prefix)]
    _validate_no_checkpoint_access(others, meta.graph_def)


def _is_copy(nodes: Mapping[str, Message], inputs: Sequence[str], tensor: str) -> bool:
    """Whether the first of `inputs` is `tensor`, directly or through Identity nodes."""
    for _ in nodes:
        producer = nodes.get(get_node_name(inputs[0]))
        if inputs[0] == tensor or producer is None or producer.op != "Identity":
            break
        inputs = producer.input
    return inputs[0] == tensor
