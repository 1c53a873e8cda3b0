"""Flex ops: TensorFlow nodes inside a TFLite model. TensorFlow's adapters run them."""

import functools
from dataclasses import replace

from flatbuffers import flexbuffers

from refkern.errors import UnsupportedError
from refkern.execution.executor import NodeExecutor
from refkern.execution.op_context import OpContext
from refkern.execution.registry import Adapter
from refkern.formats.tensorflow.format import FORMAT
from refkern.formats.tensorflow.reader import read_node
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.traits import OpTraits


def get_flex_traits(node: Node) -> OpTraits:
    """The traits of the TensorFlow op, which is named like the Flex op without its prefix."""
    return FORMAT.get_traits(replace(node, op=node.op.removeprefix("Flex"), domain=""))


def build_flex_adapter(node: Node, graph: Graph) -> Adapter:
    try:
        stored = _parse_node(node.attributes.get("custom_options", b""))
    except Exception as error:  # Both parsers raise many types on malformed bytes.
        raise UnsupportedError(f"the TensorFlow node in its options cannot be read ({error})") from error
    tf_node = replace(stored, index=node.index, name=node.name, inputs=node.inputs, outputs=node.outputs)
    adapter = FORMAT.get_adapter(tf_node, graph)

    def get_tf_executor(op: OpContext) -> NodeExecutor:
        context = replace(op.context, format=FORMAT, profile=FORMAT.get_profile(None))
        return op.memoize("tensorflow_executor", lambda: NodeExecutor(tf_node, graph, context))

    def run(op: OpContext, *operands: Value, custom_options: bytes) -> Value:
        return adapter(get_tf_executor(op), *operands, **tf_node.attributes)

    def is_valid_tie(op: OpContext, outputs: list[Value], *operands: Value, custom_options: bytes) -> bool:
        return bool(adapter.tie and adapter.tie(get_tf_executor(op), outputs, *operands, **tf_node.attributes))

    run.__doc__ = adapter.function.__doc__
    return replace(adapter, op=node.op, domain=node.domain, function=run, tie=adapter.tie and is_valid_tie)


@functools.lru_cache(maxsize=1024)
def _parse_node(custom_options: bytes) -> Node:
    """The options are a FlexBuffer vector of the op's name and its NodeDef."""
    return read_node(bytes(flexbuffers.GetRoot(custom_options).AsVector[1].AsStringBytes))
