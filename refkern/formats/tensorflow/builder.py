"""Build a frozen graph of one op, for tests and `conform`. TensorFlow fills in the attributes that state types."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern.formats.tensorflow.dependency import import_tensorflow
from refkern_kernels._arrays import Array


def build_op_model(op: str, operands: Sequence[Any], **attributes: Any) -> tuple[bytes, dict[str, Array]]:
    """The graph, and the values of its inputs.

    An array becomes an input, a number or a list becomes a constant, and a tuple holds a variadic argument.
    """
    feed: dict[str, Array] = {}
    with import_tensorflow("Building a TensorFlow graph") as tf, tf.Graph().as_default() as graph:

        def convert_operand(x: Any) -> Any:
            if isinstance(x, tuple):
                return [convert_operand(item) for item in x]
            if not isinstance(x, np.ndarray | np.generic):
                return x
            placeholder = tf.compat.v1.placeholder(x.dtype, name=f"x{len(feed)}")
            feed[placeholder.name] = np.asarray(x)
            return placeholder

        add_op = getattr(tf.raw_ops, op)
        add_op(**dict(zip(inspect.signature(add_op).parameters, map(convert_operand, operands))), **attributes, name=op)
        proto = graph.as_graph_def()
        for node in proto.node:  # Shapes are set last, so that TensorFlow does not reject invalid operands.
            if f"{node.name}:0" in feed:
                node.attr["shape"].shape.CopyFrom(tf.TensorShape(feed[f"{node.name}:0"].shape).as_proto())
    return proto.SerializeToString(), feed
