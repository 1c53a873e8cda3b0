"""Ops that run subgraphs."""

import itertools

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import read_integer
from refkern.formats.tflite.ops import register
from refkern.ir.graph import Graph, Value
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array


def _is_true(condition: Value) -> bool:
    if not isinstance(condition, np.ndarray):
        raise ValueError(f"expected a condition of one bool, got {type(condition).__name__}")
    if condition.dtype != bool or condition.size != 1:
        raise ValueError(f"expected a condition of one bool, got {condition.dtype}{list(condition.shape)}")
    return bool(condition.item())


@register("IF", kind="control", category=OpCategory.BRANCH)
def if_(op: OpContext, condition: Array, *arguments: Value, then_subgraph: Graph, else_subgraph: Graph) -> tuple:
    """The results of one of two subgraphs, chosen by a condition."""
    return tuple(op.call_subgraph(then_subgraph if _is_true(condition) else else_subgraph, arguments))


@register("WHILE", kind="control", category=OpCategory.LOOP)
def while_(op: OpContext, *initial: Value, cond_subgraph: Graph, body_subgraph: Graph) -> tuple:
    """Apply the body to the loop variables while the condition subgraph returns true."""
    values = list(initial)
    for iteration in itertools.count():
        if not _is_true(*op.call_subgraph(cond_subgraph, values)):
            break
        values = op.call_subgraph(body_subgraph, values, iteration)
    return tuple(values)


@register("STABLEHLO_CASE", kind="control", category=OpCategory.BRANCH)
def case(op: OpContext, index: Array, *arguments: Value, branch_subgraphs: list[Graph]) -> tuple:
    """The results of the branch with this index. An index out of range selects the last branch."""
    branch_index = read_integer(index)
    return tuple(
        op.call_subgraph(branch_subgraphs[branch_index if 0 <= branch_index < len(branch_subgraphs) else -1], arguments)
    )


@register("STABLEHLO_COMPOSITE", kind="control")
def composite(
    op: OpContext,
    *arguments: Value,
    decomposition_subgraph: Graph,
    name: str = "",
    version: int = 0,
    composite_attributes: bytes = b"",
) -> tuple:
    """A named operation that is defined by its decomposition. A runtime may use a fused kernel instead."""
    return tuple(op.call_subgraph(decomposition_subgraph, arguments))


@register("CALL_ONCE", kind="control")
def call_once(op: OpContext, *, init_subgraph: Graph) -> tuple:
    """Run a subgraph that initializes variables and tables, unless some signature has already run it."""
    if init_subgraph not in op.context.state:
        op.call_subgraph(init_subgraph, [])
        op.context.state[init_subgraph] = True
    return ()
