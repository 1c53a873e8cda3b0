"""An integer convolution or matrix product, as the products and the output stage that `check` recomputes."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refkern.execution.executor import NodeExecutor
from refkern_kernels._arrays import Array, is_float

type Indices = tuple[Array, ...]  # Some elements of the output, as an array of indices per axis.
type Factors = tuple[Array, Array]  # The input and the weight of each product, as [element, term].
type OutputStage = tuple[Array | int, Array | int]  # output = accumulator * multiplier + zero point


@dataclass
class IntegerLayer(abc.ABC):
    """Each format that has such ops has a subclass, which knows their operand order and layouts."""

    executor: NodeExecutor
    input: Array
    weights: Array
    bias: Array | None
    channel_axis: int  # Of the output.

    @abc.abstractmethod
    def gather_factors(self, indices: Indices) -> Iterator[Factors]:
        """The factors of these output elements, once for each order of terms that kernels use."""

    @abc.abstractmethod
    def get_factor_offsets(self, channels: Array) -> tuple[int, Array | int]:
        """The zero points that are still to be subtracted from the gathered inputs and weights of these channels."""

    @abc.abstractmethod
    def get_output_range(self, dtype: np.dtype) -> tuple[float, float]:
        """The range that an output of `dtype` is clamped to, after any fused activation."""

    def get_output_stage(self, shape: tuple[int, ...]) -> OutputStage:
        """The multiplier and the zero point, which broadcast to the output's `shape`."""
        return get_declared_output_stage(self.executor, shape)


def get_declared_output_stage(executor: NodeExecutor, shape: tuple[int, ...]) -> OutputStage:
    """The output stage that follows from the quantization of the first two inputs and of the output."""
    if len(executor.inputs) < 2 or not shape:
        return 1, 0
    output = executor.outputs[0]
    x, w, y = executor.inputs[0].quantization, executor.inputs[1].quantization, output.quantization
    if not (x and w and all(quantization.scale.size in (1, shape[-1]) for quantization in (x, w, y) if quantization)):
        return 1, 0
    if y:
        return x.scale.astype(float) * w.scale / y.scale, y.zero_point
    return (x.scale.astype(float) * w.scale, 0) if output.dtype is not None and is_float(output.dtype) else (1, 0)


def gather_matmul_factors(a: Array, b: Array, indices: Indices) -> Factors:
    *batch, row, column = indices
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = (np.broadcast_to(x, batch_shape + x.shape[-2:]) for x in (a, b.swapaxes(-1, -2)))
    return rows[(*batch, row)], columns[(*batch, column)]


def gather_conv_factors(windows: Array, filters: Array, indices: Indices) -> Iterator[Factors]:
    """`windows` is [batch, *position, *tap, channel], and `filters` is [output channel, *tap, channel in group]."""
    *position, channel = indices
    count, group_size = len(channel), filters.shape[-1]
    group_count = windows.shape[-1] // group_size
    group = channel // (len(filters) // group_count)
    x = windows[tuple(position)].reshape(count, -1, group_count, group_size)[np.arange(count), :, group]
    w = filters[channel].reshape(x.shape)  # Both are [element, tap, input channel].
    padding = [(0, 0), (0, 0), (0, group_size % 2)]  # So that no pair of terms spans two taps.
    for a, b in (x, w), (x.swapaxes(1, 2), w.swapaxes(1, 2)), (np.pad(x, padding), np.pad(w, padding)):
        yield a.reshape(count, -1), b.reshape(count, -1)
