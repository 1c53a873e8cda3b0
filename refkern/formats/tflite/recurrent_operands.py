"""The operands of TFLite's recurrent ops: their variables, their weights and the order of an LSTM's operands."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tflite.fused_activation import apply_activation
from refkern.formats.tflite.quantized import get_scale_and_zero_point
from refkern.ir.graph import Shape, matches_shape
from refkern_kernels import hybrid
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.bounded import value_of
from refkern_kernels.recurrent import Map, linear, quantized_on_the_fly

Operands = Sequence[Any]
Indices = Sequence[int]  # Indices into a node's operands.


class LstmIndices(NamedTuple):
    """The operand indices of one LSTM. The gate order is input, forget, candidate, output."""

    w: Indices
    r: Indices
    peepholes: Indices
    biases: Indices
    projection: int
    projection_bias: int
    h: int
    c: int
    gains: Indices = ()
    auxiliary: Indices = ()

    @staticmethod
    def locate(operands: Operands, first: int, state: int, *, gains: int = 0, auxiliary: int = 0) -> LstmIndices:
        """An omitted group is empty. With coupled gates, the forget gate's index replaces that of the input gate."""

        def find_group(start: int, count: int = 4) -> Indices:
            present = [
                index for index in range(start, start + count) if start and get_operand(operands, index) is not None
            ]
            if present and present != list(range(start + (operands[first] is None), start + count)):
                raise ValueError(f"expected all or none of the inputs {start} to {start + count - 1}, got {present}")
            return present[:1] * (count - len(present)) + present

        groups = find_group(first), find_group(first + 4), find_group(first + 8, 3), find_group(first + 11)
        indices = LstmIndices(
            *groups, first + 15, first + 16, state, state + 1, find_group(gains), find_group(auxiliary)
        )
        indices.validate_shapes(operands)
        return indices

    def validate_shapes(self, operands: Operands) -> None:
        units, projection = len(operands[self.w[1]]), operands[self.projection]
        validate_shape(operands, [*self.w, *self.auxiliary], (units, "input size"))
        validate_shape(operands, [*self.peepholes, *self.biases, *self.gains], (units,))
        if projection is None:
            validate_shape(operands, self.r, (units, units), (units,))
        else:
            validate_shape(operands, [self.projection], ("output size", units))
            validate_shape(operands, [self.projection_bias], (len(projection),))
            validate_shape(operands, self.r, (units, len(projection)), *[(units,)] * (units == len(projection)))

    @property
    def is_coupled(self) -> bool:
        return self.w[0] == self.w[1]


def get_operand(operands: Operands, index: int) -> Any:
    return operands[index] if index < len(operands) else None


def validate_shape(operands: Operands, indices: Indices, *shapes: Shape) -> None:
    """Each operand that is present must have one of `shapes`. NumPy would broadcast another, to any size."""
    for index in indices:
        if (x := operands[index]) is not None and not any(matches_shape(x.shape, shape) for shape in shapes):
            expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
            raise ValueError(f"input {index} has shape {list(x.shape)}, expected {expected}")


def load_state(op: OpContext, operands: Operands, index: int, shape: tuple[int, ...]) -> Array:
    """A variable's contents. It starts at zero, and again if the batch size changes, as it does in LiteRT."""
    tensor = op.inputs[index]
    if operands[index] is not None:
        return operands[index].reshape(shape)
    if (stored := op.context.state.get(tensor)) is not None and stored.shape == shape:
        return stored
    limits.require_size(shape)
    return np.full(
        shape, get_scale_and_zero_point(tensor)[1] if tensor.type_name in ("qint8", "quint8") else 0, tensor.dtype
    )


def store_state(op: OpContext, index: int, value: Array) -> None:
    tensor = op.inputs[index]
    op.context.state[tensor] = value_of(value).astype(op.context.get_storage_dtype(np.dtype(tensor.dtype)))


def get_activation(name: str) -> Map:
    return np.tanh if name == "TANH" else lambda x: apply_activation(x, name)


def dequantize_operand(op: OpContext, operands: Operands, index: int) -> Array:
    """Weights as floats. Hybrid ops read all quantized weights as int8 with zero point 0."""
    w = operands[index]
    return w if is_float(w.dtype) else w.view(np.int8) * np.float64(get_scale_and_zero_point(op.inputs[index])[0])


def concatenate_weights(op: OpContext, operands: Operands, indices: Indices) -> Any:
    """The dequantized weights at `indices`, concatenated along axis 0."""
    if not indices:
        return None
    return op.memoize(
        "concatenated_weights",
        lambda *_: np.concatenate([dequantize_operand(op, operands, index) for index in indices]),
        *(operands[index] for index in indices),
    )


def build_matmul(op: OpContext, operands: Operands, indices: Indices, asymmetric: bool) -> Map:
    """The function that multiplies by the concatenated weights.

    With quantized weights, it quantizes its input first. A weight vector is a diagonal matrix.
    """
    weights = [operands[index] for index in indices]
    if any(w.ndim == 1 for w in weights):
        parts = [
            functools.partial(np.multiply, w) if w.ndim == 1 else build_matmul(op, operands, [index], asymmetric)
            for index, w in zip(indices, weights)
        ]
        return lambda x: np.concatenate([part(x) for part in parts], axis=-1)
    multiply = op.memoize("matmul", lambda *_: linear(concatenate_weights(op, operands, indices)), *weights)
    if is_float(weights[0].dtype):
        return multiply
    quantizer = hybrid.asymmetric if asymmetric else hybrid.symmetric
    return lambda x: multiply(quantized_on_the_fly(x, quantizer=quantizer))


def to_time_major(x: Array, time_major: bool) -> Array:
    """Swap the batch and time axes unless x is time-major. The function is its own inverse."""
    if x.ndim != 3:
        raise ValueError(f"expected a sequence with 3 axes, got shape {list(x.shape)}")
    return x if time_major else x.swapaxes(0, 1)
