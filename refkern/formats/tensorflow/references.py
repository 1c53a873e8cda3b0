"""How nodes refer to each other's outputs: "node:2" in a graph, and "node:argument:0" inside a function."""

from collections.abc import Iterable, Mapping

from refkern.formats.tensorflow.messages import Message

CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
LOOP_OPS = ("While", "StatelessWhile")
_BATCH_NORM = "y batch_mean batch_variance reserve_space_1 reserve_space_2"
# The ops that do not have exactly one output argument.
_OUTPUT_ARGUMENT_TABLE = {
    "NoOp Assert PrintV2 AssignVariableOp AssignAddVariableOp AssignSubVariableOp SaveV2 TensorArrayCloseV3": "",
    "FusedBatchNorm FusedBatchNormV2": _BATCH_NORM,
    "FusedBatchNormV3": _BATCH_NORM + " reserve_space_3",
    "Switch": "output_false output_true",
    "Merge": "output value_index",
    "TopKV2": "values indices",
    "Unique": "y idx",
    "UniqueWithCounts": "y idx count",
    "ListDiff": "out idx",
    "TensorArrayV3": "handle flow",
    "TensorArrayConcatV3": "value lengths",
    "TensorListConcat TensorListConcatV2": "tensor lengths",
    "TensorListPopBack": "output_handle tensor",
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
    "NonMaxSuppressionV4": "selected_indices valid_outputs",
    "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
    "StatelessRandomGetKeyCounter": "key counter",
}
OUTPUT_ARGUMENTS = {op: names.split() for ops, names in _OUTPUT_ARGUMENT_TABLE.items() for op in ops.split()}
# The ops whose one output argument is a list, and the attribute that gives its length or its types.
_LIST_OUTPUT_ATTRIBUTES = {
    **dict.fromkeys(["Split", "SplitV"], "num_split"),
    **dict.fromkeys(["IdentityN", *LOOP_OPS], "T"),
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase", *CALL_OPS], "Tout"),
    "Unpack": "num",
    "ShapeN": "N",
    "DynamicPartition": "num_partitions",
    "RestoreV2": "dtypes",
}


def count_outputs(node: Message) -> int:
    if node.op in _LIST_OUTPUT_ATTRIBUTES and _LIST_OUTPUT_ATTRIBUTES[node.op] in node.attr:
        length = node.attr[_LIST_OUTPUT_ATTRIBUTES[node.op]]
        return length.i or len(length.list.type)
    return len(OUTPUT_ARGUMENTS.get(node.op, ["output"]))


def get_node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def get_tensor_name(reference: str, nodes: Mapping[str, Message]) -> str:
    """Normalize a reference to "node:index". A control input, "^node", stays as it is."""
    name, *rest = reference.split(":")
    if len(rest) < 2:
        return reference if rest or name.startswith("^") else f"{name}:0"
    arguments = OUTPUT_ARGUMENTS.get(nodes[name].op, []) if name in nodes else []
    return f"{name}:{arguments.index(rest[0]) if rest[0] in arguments else rest[1]}"


def find_ancestors(nodes: Mapping[str, Message], references: Iterable[str], *, control: bool = True) -> set[str]:
    """The names of the referenced nodes and of all that they depend on, through control inputs too if `control`."""
    pending, found = list(references), set()
    while pending:
        if (name := get_node_name(pending.pop())) in nodes and name not in found:
            found.add(name)
            pending += (reference for reference in nodes[name].input if control or reference[0] != "^")
    return found


def get_function_attributes(node: Message) -> list[Message]:
    """The attribute values by which a node names functions."""
    values = (node.attr[key] for key in sorted(node.attr) if not key.startswith("_"))
    return [func for value in values for func in ([value.func] if value.HasField("func") else value.list.func)]
