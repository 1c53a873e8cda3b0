"""The interpreter: run a graph's nodes in order, and free each tensor after its last use."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from refkern import limits
from refkern.errors import RefkernError, UnsupportedError
from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.execution.op_context import current_frame
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.traversal import find_consumers, find_free_tensors, sort_topologically

# Called after each node as (executor, operands, results, frame). It may change the list of results in place.
type Observer = Callable[[NodeExecutor, list[Value], list[Value], Frame], None]


@np.errstate(all="ignore")  # NaN and infinity are valid results here.
def run_graph(
    graph: Graph,
    inputs: Mapping[str, Value],
    context: ExecutionContext,
    *,
    observer: Observer | None = None,
    keep_all: bool = False,
) -> dict[str, Value]:
    """Run a graph on inputs that already match it. Returns its outputs, among the other tensors still alive."""
    if graph not in context.plans:
        require_supported(graph, context)
    inputs = {name: context.to_storage(value) for name, value in inputs.items()}
    return Frame(context, observer, keep_all).run(get_plan(graph, context), inputs)


class Plan:
    """A graph, prepared for many runs. Nodes that depend on constants alone are computed here."""

    def __init__(self, graph: Graph, context: ExecutionContext) -> None:
        self.graph, self.free_tensors = graph, find_free_tensors(graph)
        # The empty name stands for an omitted optional operand.
        self.constants: dict[str, Value] = {"": None} | {k: context.to_storage(v) for k, v in graph.constants.items()}
        # A variable's contents are in `context.state`, so its operand is only a placeholder.
        self.constants |= {name: None for name, tensor in graph.tensors.items() if tensor.is_variable}
        self.folded: list[NodeExecutor] = []
        self.executors: list[NodeExecutor] = []
        for node in sort_topologically(graph):
            constants = [self.constants[name] for name in node.inputs if name in self.constants]
            executor = NodeExecutor(node, graph, context, constants)
            executor.is_folded = len(constants) == len(node.inputs) and executor.is_pure and not node.implicit_inputs
            if executor.is_folded:
                self.constants |= {name: _freeze(y) for name, y in zip(node.outputs, executor(constants)) if name}
            (self.folded if executor.is_folded else self.executors).append(executor)
        nodes = [executor.node for executor in self.executors]
        last_use = {name: node for node in nodes for name in (*node.dependencies, *node.outputs)}
        self.dead_after: dict[Node, list[str]] = defaultdict(list)
        for name in last_use.keys() - {"", *graph.outputs}:
            self.dead_after[last_use[name]].append(name)

    def run(self, frame: Frame) -> None:
        values, observer = frame.values, frame.observer
        if observer:
            for executor in self.folded:
                node = executor.node
                observer(executor, [values[x] for x in node.inputs], [values[y] for y in node.outputs], frame)
        for executor in self.executors:
            node = executor.node
            operands = [values[name] for name in node.inputs]
            results = executor(operands)
            if observer:
                observer(executor, operands, results, frame)
            for name, y in zip(node.outputs, results):
                if name:
                    values[name] = y
            if not frame.keep_all:
                for name in self.dead_after.get(node, ()):
                    del values[name]


@dataclass(eq=False)
class Frame:
    """One execution of one graph: the whole model, a branch, or one iteration of a loop body."""

    context: ExecutionContext
    observer: Observer | None = None
    keep_all: bool = False
    parent: Frame | None = None
    caller: Node | None = None
    iteration: int | None = None
    values: dict[str, Value] = field(default_factory=dict)
    # Counted in the outermost frame, so that nested subgraphs share one limit.
    iteration_count: int = 0
    call_count: int = 0

    @property
    def path(self) -> list[Frame]:
        """The frames from the outermost down to this one."""
        return [*(self.parent.path if self.parent else ()), self]

    def run(self, plan: Plan, inputs: Mapping[str, Value]) -> dict[str, Value]:
        self.values = {**plan.constants, **inputs}
        for name in plan.free_tensors:
            if name not in self.values:
                consumer = next(iter(find_consumers(plan.graph)[name]), "the graph's output")
                raise RefkernError(
                    f"Nothing produces '{name}', which {consumer} reads. `refkern lint` shows what it breaks."
                )
        with current_frame.set(self):
            plan.run(self)
        return self.values

    def call(self, caller: Node, graph: Graph, arguments: Sequence[Value], iteration: int | None) -> list[Value]:
        """Run a subgraph of the node `caller` in a new frame."""
        root, *_ = path = self.path
        limits.require_depth(len(path))
        if iteration is not None:
            root.iteration_count += 1
            limits.require_iterations(root.iteration_count)
        else:
            root.call_count += 1
            limits.require_calls(root.call_count)
        if len(arguments) != len(graph.inputs):
            raise RefkernError(f"its subgraph expects {len(graph.inputs)} inputs, got {len(arguments)}.")
        plan = get_plan(graph, self.context)
        enclosing = {name: self.values[name] for name in plan.free_tensors if name in self.values}
        frame = Frame(self.context, self.observer, self.keep_all, self, caller, iteration)
        values = frame.run(plan, enclosing | dict(zip(graph.inputs, arguments)))
        return [values[name] for name in graph.outputs]


def get_plan(graph: Graph, context: ExecutionContext) -> Plan:
    if graph not in context.plans:
        context.plans[graph] = (context.format.plan or Plan)(graph, context)
    return context.plans[graph]


def require_supported(graph: Graph, context: ExecutionContext) -> None:
    """Refuse a graph with unsupported nodes, and list all of them."""
    groups = defaultdict(list)
    for node, reason in context.format.find_unsupported_nodes(graph).items():
        groups[node.op, reason].append(node)
    if groups:
        lines = [
            f"  {nodes[0]}{f' and {len(nodes) - 1} more' if nodes[1:] else ''}: {reason}"
            for (_, reason), nodes in groups.items()
        ]
        raise UnsupportedError("\n".join(["This model cannot run; `refkern ops` lists what is supported.", *lines]))


def _freeze(value: Value) -> Value:
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return value
