"""Control flow: ops that call functions, and the TensorFlow 1 ops that `BranchingPlan` builds on."""

import itertools

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.ops import register
from refkern.ir.graph import Graph, Value
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array


def _is_true(condition: Value) -> bool:
    """A scalar is true unless it is zero or "". Any other tensor is true unless it is empty."""
    if not isinstance(condition, np.ndarray | np.generic):
        raise ValueError(f"the condition is a {type(condition).__name__}, expected a tensor")
    return bool(condition.size if condition.ndim else condition.item())


@register("PartitionedCall", "StatefulPartitionedCall", kind="control")
def call(op: OpContext, *arguments: Value, f: Graph) -> tuple[Value, ...]:
    """The results of a function."""
    return tuple(op.call_subgraph(f, arguments))


@register("If", "StatelessIf", kind="control", category=OpCategory.BRANCH)
def branch(
    op: OpContext, condition: Array, *arguments: Value, then_branch: Graph, else_branch: Graph
) -> tuple[Value, ...]:
    """The results of one of two functions, as the condition chooses."""
    return tuple(op.call_subgraph(then_branch if _is_true(condition) else else_branch, arguments))


@register("Case", "StatelessCase", kind="control", category=OpCategory.BRANCH)
def case(op: OpContext, index: Array, *arguments: Value, branches: list[Graph]) -> tuple[Value, ...]:
    """The results of the function at an index, or of the last one if there is none."""
    return tuple(op.call_subgraph(branches[index.item() if 0 <= index < len(branches) else -1], arguments))


@register("While", "StatelessWhile", kind="control", category=OpCategory.LOOP)
def loop(op: OpContext, *values: Value, cond: Graph, body: Graph) -> tuple[Value, ...]:
    """Replace the values by the body's results for as long as the condition holds."""
    for iteration in itertools.count():
        if not _is_true(op.call_subgraph(cond, values)[0]):
            break
        values = tuple(op.call_subgraph(body, values, iteration))
    return values


register.declare("RefSwitch", category=OpCategory.SWITCH)


@register("Switch", kind="control", category=OpCategory.SWITCH)
def switch(op: OpContext, x: Value, condition: Array) -> tuple[Value, Value]:
    """x goes to the second output if the condition holds, else to the first. The other output is dead."""
    return (None, x) if condition.item() else (x, None)


@register("Merge", kind="control")
def merge(op: OpContext, *branches: Value) -> tuple[Value, Array]:
    """The input that is not dead, and its index."""
    index = next(index for index, x in enumerate(branches) if x is not None)
    return branches[index], np.array(index, np.int32)


@register("Enter", kind="control", category=OpCategory.IDENTITY)
def enter(op: OpContext, x: Value, *, frame_name: str, is_constant: bool = False) -> Value:
    """Forward x into a loop: to its first iteration, or to every iteration if `is_constant`."""
    return x


@register("Exit", "NextIteration", kind="control", category=OpCategory.IDENTITY)
@register("LoopCond", kind="control")
def forward(op: OpContext, x: Value) -> Value:
    """Forward x out of a loop, to its next iteration, or to the Switch nodes that choose between the two."""
    return x


@register("Assert", kind="exact")
def assert_true(op: OpContext, condition: Array, *data: Array) -> tuple[()]:
    """Raise unless the condition holds."""
    if not condition.item():
        raise ValueError(f"the model's assertion failed, with data {[x.ravel()[:3].tolist() for x in data]}")
    return ()


@register("PrintV2", kind="exact")
def print_text(op: OpContext, text: Array, *, output_stream: str = "", end: str = "") -> tuple[()]:
    """TensorFlow prints a message here. It changes no result, so refkern does not."""
    return ()
