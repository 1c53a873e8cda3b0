"""A quantized op's results before rounding: its own adapter, run with a profile that does not round."""

from collections.abc import Sequence

from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.formats.onnx.profiles import UNROUNDED
from refkern.ir.graph import Value, is_float_array


def compute_unrounded(executor: NodeExecutor, operands: Sequence[Value]) -> list[Value]:
    """Each output in units of its scale, neither rounded nor saturated; None for a float output."""
    context = ExecutionContext(executor.context.format, UNROUNDED)
    unrounded = NodeExecutor(executor.node, executor.graph, context)(operands)
    return [None if is_float_array(y) else value for y, value in zip(executor(operands), unrounded)]
