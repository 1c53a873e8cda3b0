"""Run a frozen graph or a SavedModel on TensorFlow."""

import pathlib

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2


def version() -> str:
    return tf.__version__


def run(model_path: str, inputs: dict[str, np.ndarray], outputs: list[str], options: dict) -> dict[str, np.ndarray]:
    if "original_file" in options:
        return run_original_file(pathlib.Path(model_path).read_bytes(), inputs, **options["original_file"])
    cache = options.get("cache", {})
    if not cache:
        cache["session"], cache["tensors"] = load(model_path, options)
        cache["fetches"] = {}
    session, tensors, fetches = cache["session"], cache["tensors"], cache["fetches"]
    feed = {tensors[name]: value for name, value in inputs.items()}
    fetchable = find_fetchable_tensors(session, feed)
    names = [name for name in outputs if tensors[name].name in fetchable]
    # Grappler fuses away a fetched tensor, such as the Softplus in a Mish, unless another node reads it too.
    with session.graph.as_default():
        fetches.update({name: tf.identity(tensors[name]) for name in names if name not in fetches})
    return fetch_arrays(session, {name: fetches[name] for name in names}, feed)


def load(model_path: str, options: dict) -> tuple[tf.compat.v1.Session, dict]:
    proto = tf.compat.v1.GraphDef.FromString(pathlib.Path(model_path).read_bytes())
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(proto, name="")
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    if not options.get("optimize", True):
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = -1
    return tf.compat.v1.Session(graph=graph, config=config), index_tensors(graph, proto)


def run_original_file(
    content: bytes,
    inputs: dict[str, np.ndarray],
    outputs: dict[str, str],
    meta_graph_index: int | None = None,
    checkpoint_prefix: str = "",
    init_ops: tuple[str, ...] = (),
) -> dict[str, np.ndarray]:
    """Run a user's file. `outputs` maps refkern's tensor names to the file's.

    This performs the steps of TensorFlow's SavedModel loader itself, so that only the ops that refkern validated run.
    """
    if meta_graph_index is None:
        proto = tf.compat.v1.GraphDef.FromString(content)
    else:
        meta = saved_model_pb2.SavedModel.FromString(content).meta_graphs[meta_graph_index]
        proto = meta.graph_def
    for node in [*proto.node, *(node for function in proto.library.function for node in function.node_def)]:
        node.device = ""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(proto, name="")
    tensors = index_tensors(graph, proto)
    with tf.compat.v1.Session(graph=graph, config=tf.compat.v1.ConfigProto(device_count={"GPU": 0})) as session:
        if checkpoint_prefix:
            session.run(meta.saver_def.restore_op_name, {meta.saver_def.filename_tensor_name: checkpoint_prefix})
        for name in init_ops:
            session.run(name)
        fetches = {name: graph.get_tensor_by_name(original) for name, original in outputs.items()}
        return fetch_arrays(session, fetches, {tensors[name]: value for name, value in inputs.items()})


def index_tensors(graph: tf.Graph, proto: tf.compat.v1.GraphDef) -> dict:
    tensors = {tensor.name: tensor for op in graph.get_operations() for tensor in op.outputs}
    for node in proto.node:
        if "_refkern_tensor" in node.attr:  # It replaces another node's later output, such as "split:1".
            tensors[node.attr["_refkern_tensor"].s.decode()] = tensors[node.name + ":0"]
    return tensors


def fetch_arrays(session: tf.compat.v1.Session, fetches: dict, feed: dict) -> dict[str, np.ndarray]:
    decode = np.vectorize(lambda raw: raw.decode(errors="surrogateescape"), [object])
    return {
        name: decode(np.array(y, object)) if fetches[name].dtype == tf.string else np.asarray(y)
        for name, y in session.run(fetches, feed).items()
    }


def find_fetchable_tensors(session: tf.compat.v1.Session, feed: dict) -> set[str]:
    """Every tensor but handles, lists, and those in a TensorFlow 1 loop or in a branch that is not taken."""
    live: set = set()
    loop_depths: dict = {}
    conditions: dict = {}
    flows: set = set()  # The scalars that represent a TensorArray's contents.
    for op in session.graph.get_operations():
        depth = max(
            [loop_depths.get(other, 0) for other in [*(x.op for x in op.inputs), *op.control_inputs]], default=0
        )
        loop_depths[op] = depth + (op.type == "Enter") - (op.type == "Exit")
        if op.type in ("TensorArrayV3", "TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3"):
            flows.add(op.outputs[-1].name)
        elif op.inputs and op.inputs[0].name in flows:
            flows.update(x.name for x in op.outputs)
        if (any if op.type == "Merge" else all)(x.name in live for x in [*op.inputs, *op.control_inputs]):
            live_outputs = op.outputs
            if op.type == "Switch" and not depth:
                if op.inputs[1] not in conditions:
                    conditions[op.inputs[1]] = int(session.run(op.inputs[1], feed))
                live_outputs = [op.outputs[conditions[op.inputs[1]]]]
            live.update(x.name for x in [op, *live_outputs])
    top_level = (
        x for op in loop_depths if not loop_depths[op] for x in op.outputs if x.dtype not in (tf.resource, tf.variant)
    )
    return {x.name for x in top_level} & (live - flows)
