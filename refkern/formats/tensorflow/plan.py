"""Run TensorFlow 1 control flow, which is encoded in the graph's edges.

A Switch forwards its value to one of two outputs, and the other is dead. A consumer of a dead tensor is dead too,
up to a Merge, which forwards its live input. A loop is the part of the graph between its Enter and Exit nodes.
It repeats for as long as a NextIteration node has a live value for the Merge at its head.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from refkern import limits
from refkern.errors import RefkernError
from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame, Plan
from refkern.execution.op_context import current_frame
from refkern.formats.tensorflow.metadata import get_tensor_metadata
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.traversal import find_free_tensors, sort_topologically

Values = dict[str, Value]


@dataclass
class _Loop:
    head: Node  # Identifies the loop in a `Frame`.
    body: list[NodeExecutor | _Loop]
    carried: list[str]


class BranchingPlan(Plan):
    """A plan that skips dead nodes and repeats loops. For a graph with neither, it is the ordinary one."""

    def __init__(self, graph: Graph, context: ExecutionContext) -> None:
        self.has_control_flow = any(node.op in ("Switch", "Merge", "Enter") for node in graph.nodes)
        if not self.has_control_flow:
            super().__init__(graph, context)
            return
        self.graph, self.free_tensors, self.context = graph, find_free_tensors(graph), context
        self.constants = {name: context.to_storage(data) for name, data in graph.constants.items()}
        back_edges = {name for node in graph.nodes if node.op == "NextIteration" for name in node.outputs}
        # Keyed by copies without back edges, which can be sorted topologically.
        self.originals = {replace(n, inputs=tuple(x for x in n.inputs if x not in back_edges)): n for n in graph.nodes}
        self.enclosing_loops = _find_enclosing_loops(replace(graph, nodes=list(self.originals)))
        self.schedule = self._build_schedule(list(self.originals), 0)

    def _build_schedule(self, nodes: list[Node], depth: int) -> list[NodeExecutor | _Loop]:
        """The nodes in order, each loop among them as one item."""
        limits.require_depth(depth)
        items: dict[Node, NodeExecutor | _Loop] = {}
        loops = defaultdict(list)
        for node in nodes:
            if len(self.enclosing_loops[node]) > depth:
                loops[self.enclosing_loops[node][depth]].append(node)
            else:
                constants = [self.constants[name] for name in node.inputs if name in self.constants]
                items[node] = NodeExecutor(self.originals[node], self.graph, self.context, constants)
        for members in loops.values():
            direct_members = [self.originals[node] for node in members if len(self.enclosing_loops[node]) == depth + 1]
            head = next((node for node in direct_members if node.op == "LoopCond"), direct_members[0])
            carried = [node.outputs[0] for node in direct_members if node.op == "NextIteration"]
            inputs = tuple(name for node in direct_members if node.op == "Enter" for name in node.dependencies)
            outputs = tuple(node.outputs[0] for node in direct_members if node.op == "Exit")
            loop_node = Node(head.index, head.op, head.name, inputs, outputs)
            items[loop_node] = _Loop(head, self._build_schedule(members, depth + 1), carried)
        order = sort_topologically(replace(self.graph, nodes=list(items)))
        # Every Merge must have read the previous iteration's value before the next one replaces it.
        return [items[node] for node in sorted(order, key=lambda node: node.op == "NextIteration")]

    def run(self, frame: Frame) -> None:
        if not self.has_control_flow:
            super().run(frame)
            return
        self._run_schedule(self.schedule, frame)
        if dead := next((name for name in self.graph.outputs if name not in frame.values), None):
            raise RefkernError(f"The output '{dead}' is in a branch that these inputs do not take.")

    def _run_schedule(self, schedule: list[NodeExecutor | _Loop], frame: Frame) -> None:
        for item in schedule:
            if isinstance(item, _Loop):
                self._run_loop(item, frame)
            elif item.node.op == "Exit":
                self._run_node(item, frame.values, frame.parent or frame)
            elif item.node.op != "Enter":
                self._run_node(item, frame.values, frame)
            elif frame.parent and (frame.iteration == 0 or item.node.attributes.get("is_constant")):
                self._run_node(item, frame.parent.values, frame)

    def _run_node(self, executor: NodeExecutor, visible: Values, frame: Frame) -> None:
        """Run a node if it is live. It belongs to the frame that gets its results."""
        node = executor.node
        if node.op == "Merge":
            operands = [
                visible.get(name) if self._has_live_control_inputs(name, visible) else None for name in node.inputs
            ]
            is_live = any(x is not None for x in operands)
        else:
            operands = [visible.get(name) for name in node.inputs]
            is_live = all(name in visible for name in node.dependencies)
        if node.op == "NextIteration":
            frame.values.pop(node.outputs[0], None)
        if is_live:
            current_frame.set(frame)  # It may be a loop's. `Frame.run` resets this when the graph ends.
            results = executor(operands)
            if frame.observer:
                frame.observer(executor, operands, results, frame)
            frame.values.update((name, y) for name, y in zip(node.outputs, results) if y is not None)

    def _has_live_control_inputs(self, name: str, values: Values) -> bool:
        """A constant inside a branch is dead with the branch."""
        dependencies = get_tensor_metadata(self.graph.get_tensor(name)).control_dependencies
        return all(dependency in values for dependency in dependencies)

    def _run_loop(self, loop: _Loop, outer: Frame) -> None:
        carried: Values = {}
        iteration, root = 0, outer.path[0]
        while carried or not iteration:
            root.iteration_count += 1
            limits.require_iterations(root.iteration_count)
            frame = Frame(outer.context, outer.observer, outer.keep_all, outer, loop.head, iteration)
            frame.values = self.constants | carried
            self._run_schedule(loop.body, frame)
            carried = {name: frame.values[name] for name in loop.carried if name in frame.values}
            iteration += 1


class StatefulPlan(BranchingPlan):
    """A plan that starts each run of a signature from the variable values that the previous run left."""

    def __init__(self, graph: Graph, context: ExecutionContext) -> None:
        # A subgraph that was extracted from a signature has no aliases, and no state.
        tensors = graph.tensors.values() if graph.aliases else ()
        self.state_inputs = [tensor for tensor in tensors if get_tensor_metadata(tensor).state_input]
        self.state_outputs = [tensor for tensor in tensors if get_tensor_metadata(tensor).state_output]
        if self.state_inputs:  # As inputs, they are not constant-folded.
            inputs = {tensor.name: replace(tensor, data=None) for tensor in self.state_inputs}
            graph = replace(graph, tensors=graph.tensors | inputs, inputs=(*graph.inputs, *inputs))
        super().__init__(graph, context)
        if not self.has_control_flow:
            retained = {tensor.name for tensor in self.state_outputs}
            for expiring in self.dead_after.values():
                expiring[:] = [name for name in expiring if name not in retained]

    def run(self, frame: Frame) -> None:
        state = frame.context.state
        for tensor in self.state_inputs:
            variable = get_tensor_metadata(tensor).state_input
            frame.values[tensor.name] = frame.context.to_storage(state.get(variable, tensor.data))
        super().run(frame)
        for tensor in self.state_outputs:
            # An update in a branch that was not taken is dead.
            if isinstance(final_value := frame.values.get(tensor.name), np.ndarray | np.generic):
                value = state[get_tensor_metadata(tensor).state_output] = final_value.copy()
                value.flags.writeable = False


def _find_enclosing_loops(graph: Graph) -> dict[Node, tuple[str, ...]]:
    """The names of the loops that each node is in, the outermost first. Enter and Exit count as inside."""
    loops_by_node: dict[Node, tuple[str, ...]] = {}
    loops_by_tensor: dict[str, tuple[str, ...]] = {}
    for node in sort_topologically(graph):
        path = max((loops_by_tensor.get(name, ()) for name in node.dependencies), key=len, default=())
        loops_by_node[node] = (*path, node.attributes["frame_name"]) if node.op == "Enter" else path
        loops_by_tensor |= dict.fromkeys(node.outputs, path[:-1] if node.op == "Exit" else loops_by_node[node])
    return loops_by_node
