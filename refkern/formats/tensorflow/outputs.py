"""Infer the outputs of a frozen graph, which declares none: the tensors without a consumer, except dead nodes."""

import re
from collections.abc import Callable, Collection

from refkern.formats.tensorflow.references import get_node_name
from refkern.ir.graph import Graph, Node
from refkern.ir.traversal import find_consumers, find_free_tensors

_INTERNAL_OPS = ("Switch", "NextIteration", "TensorArrayV3", "TensorListReserve", "EmptyTensorList")
_COND_HELPER_NAME = re.compile(r"(.*/)?(switch_[tf]|pred_id)")  # tf.cond adds these to every branch.


def infer_outputs(graph: Graph, control_inputs: Collection[str]) -> tuple[str, ...]:
    """`control_inputs` names the nodes that others list as control inputs."""
    consumers = find_consumers(graph)
    sinks = [node for node in graph.nodes if node.outputs and not any(name in consumers for name in node.outputs)]
    first_gap_index = min((node.index for name in find_free_tensors(graph) for node in consumers[name]), default=0)

    def is_orphaned(node: Node) -> bool:
        """Whether the node has a default name, and precedes a node that was removed from the graph."""
        return node.index < first_gap_index and bool(re.fullmatch(rf"(.*/)?{re.escape(node.op)}(_\d+)?", node.name))

    dead_node_tests: list[Callable[[Node], bool]] = [
        lambda node: node.op in _INTERNAL_OPS or bool(_COND_HELPER_NAME.fullmatch(node.name)),
        lambda node: node.name in control_inputs,
        lambda node: node.op == "Exit",
        lambda node: node.op != "Identity" and is_orphaned(node),
        lambda node: node.op == "Identity" and _is_scoped_under_input(node),
    ]
    for is_dead in dead_node_tests:
        sinks = [node for node in sinks if not is_dead(node)] or sinks
    single_result_ops = ("FusedBatchNorm", "Merge")
    names = [name for node in sinks for name in node.outputs[: 1 if node.op.startswith(single_result_ops) else None]]
    return tuple(names or (graph.nodes[-1].outputs[:1] if graph.nodes else graph.tensors))


def _is_scoped_under_input(node: Node) -> bool:
    """Such as "weights/read", or the "while/Identity_3" that a loop gets for each of its variables."""
    return any(node.name.startswith(get_node_name(name) + "/") for name in node.inputs)
