"""Rarely used ops that run as the function body of their schema."""

from typing import Any

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.functions import Values, run_schema_function
from refkern.formats.onnx.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array


@register("Pack", kind="exact", since=29)
def pack(op: OpContext, *operands: Array | None, **attributes: Any) -> Values:
    """Sub-byte integers, packed into 8-bit or 32-bit words along an axis, lowest bits first."""
    return run_schema_function(op, operands)


@register("Unpack", kind="exact", since=29)
def unpack(op: OpContext, *operands: Array | None, **attributes: Any) -> Values:
    """The sub-byte integers that are packed into words along an axis, lowest bits first."""
    return run_schema_function(op, operands)


@register("FlexAttention", domain="ai.onnx.preview", category=OpCategory.ATTENTION)
def flex_attention(op: OpContext, *operands: Array | None, **attributes: Any) -> Values:
    """softmax(Q K' * scale) V, where subgraphs may change the scores and the probabilities."""
    if op.node.implicit_inputs:
        raise NotImplementedError("a subgraph that reads tensors from outside it")
    return run_schema_function(op, operands)
