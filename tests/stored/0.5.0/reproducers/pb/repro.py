"""Checks the outputs of the model beside this file. Needs: pip install tensorflow"""

"""Run a frozen graph on TensorFlow."""

import numpy as np
import tensorflow as tf


def version() -> str:
    return tf.__version__


def run(model_path: str, inputs: dict[str, np.ndarray], outputs: list[str], options: dict) -> dict[str, np.ndarray]:
    with open(model_path, "rb") as file:
        proto = tf.compat.v1.GraphDef.FromString(file.read())
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(proto, name="")
    tensors = {tensor.name: tensor for op in graph.get_operations() for tensor in op.outputs}
    for node in proto.node:
        if "_refkern_tensor" in node.attr:  # It stands in for another node's later output, such as "split:1".
            tensors[node.attr["_refkern_tensor"].s.decode()] = tensors[node.name + ":0"]
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    if not options.get("optimize", True):
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = -1
    feed = {tensors[name]: value for name, value in inputs.items()}
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        possible = fetchable(session, feed)
        # Grappler fuses away a fetched tensor, such as the Softplus in a Mish, unless another node reads it too.
        wanted = {name: tf.identity(tensors[name]) for name in outputs if tensors[name].name in possible}
        results = session.run(wanted, feed)
    text = np.vectorize(lambda raw: raw.decode(errors="surrogateescape"), [object])
    return {
        k: text(np.array(y, object)) if tensors[k].dtype == tf.string else np.asarray(y) for k, y in results.items()
    }


def fetchable(session: tf.compat.v1.Session, feed: dict) -> set[str]:
    """Every tensor but handles, lists, and those in a TensorFlow 1 loop or in a branch that is not taken."""
    live: set = set()
    loops: dict = {}
    conditions: dict = {}
    flows: set = set()  # The scalars that stand for a TensorArray's contents.
    for op in session.graph.get_operations():
        around = max([loops.get(other, 0) for other in [*(x.op for x in op.inputs), *op.control_inputs]], default=0)
        loops[op] = around + (op.type == "Enter") - (op.type == "Exit")
        if op.type in ("TensorArrayV3", "TensorArrayWriteV3", "TensorArrayScatterV3"):
            flows.add(op.outputs[-1].name)
        elif op.inputs and op.inputs[0].name in flows:
            flows.update(x.name for x in op.outputs)
        if (any if op.type == "Merge" else all)(x.name in live for x in [*op.inputs, *op.control_inputs]):
            taken = op.outputs
            if op.type == "Switch" and not around:
                if op.inputs[1] not in conditions:
                    conditions[op.inputs[1]] = int(session.run(op.inputs[1], feed))
                taken = [op.outputs[conditions[op.inputs[1]]]]
            live.update(x.name for x in [op, *taken])
    plain = (x for op in loops if not loops[op] for x in op.outputs if x.dtype not in (tf.resource, tf.variant))
    return {x.name for x in plain} & (live - flows)


if __name__ == "__main__":
    import pathlib
    import sys

    import numpy as np

    here = pathlib.Path(__file__).parent
    inputs, expected, allowed = (dict(np.load(here / f"{name}.npz")) for name in ("input", "expected", "allowed"))
    outputs = run(str(here / "model.pb"), inputs, list(expected), {})
    failed = False
    for name, right in expected.items():
        got = np.asarray(outputs[name])
        if got.shape != right.shape and not got.size == right.size == 1:
            sys.exit(f"{version()}: {name!a} has shape {got.shape}, not {right.shape}")
        got = got.reshape(right.shape)
        wrong = (got != right) & ((got == got) | (right == right))
        if right.dtype.kind in "fiuc":
            wrong &= ~(np.abs(got.astype(complex) - right) <= allowed[name])
        print(f"{version()}: {wrong.sum()} of {wrong.size} values of {name!a} are wrong")
        if wrong.any():
            failed = True
            print("  expected", right[wrong][:5], "\n  got     ", got[wrong][:5])
    sys.exit(failed)
