"""Small graphs of several nodes, for the tests of control flow and state."""

import numpy as np

from refkern.formats.tflite.metadata import TensorMetadata
from refkern.ir.graph import Graph, Node, Tensor

RESOURCE = TensorMetadata(type_code=13)


def build_graph(inputs, node_specs, outputs, **tensors):
    """A node is (op, "its inputs", "its outputs") and optionally attributes. Names are separated by spaces.

    A keyword gives a tensor's (dtype, shape), or its constant value. Any other tensor is a resource.
    """
    nodes = [
        Node(
            index,
            op,
            next(iter(node_outputs.split()), ""),
            tuple(node_inputs.split()),
            tuple(node_outputs.split()),
            dict(*attributes),
        )
        for index, (op, node_inputs, node_outputs, *attributes) in enumerate(node_specs)
    ]
    declared = {name: Tensor(name, None, (), metadata=RESOURCE) for node in nodes for name in node.outputs}
    for name, declaration in tensors.items():
        data = None if isinstance(declaration, tuple) else np.asarray(declaration)
        dtype, shape = declaration if data is None else (data.dtype, data.shape)
        declared[name] = Tensor(name, np.dtype(dtype), shape, data=data)
    return Graph("", nodes, declared, tuple(inputs.split()), tuple(outputs.split()))


def build_binary_graph(op, dtype=np.float32, shape=()):
    """The graph of op(a, b), or without an op the one that returns b."""
    operands = {"a": (dtype, shape), "b": (dtype, shape)}
    return (
        build_graph("a b", [(op, "a b", "y")], "y", y=(dtype, shape), **operands)
        if op
        else build_graph("a b", [], "b", **operands)
    )
