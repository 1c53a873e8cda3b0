"""Reading the operands and attributes of TensorFlow ops."""

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.metadata import get_node_metadata
from refkern_kernels._arrays import Array


def read_shape_operand(shape: Array) -> list[int]:
    """Read an operand that gives the shape of a new tensor. Raises if that exceeds the allocation limit."""
    sizes = shape.ravel().tolist()
    limits.require_size(sizes)
    return sizes


def get_type_attribute(op: OpContext, attribute: str, default: np.dtype) -> np.dtype:
    """A type attribute such as T, which is not passed to adapters. The run's precision does not change it."""
    dtype = get_node_metadata(op.node).type_attributes.get(attribute)
    return default if dtype is None else dtype
