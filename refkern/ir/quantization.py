"""The affine mapping between a tensor's quantized values and the real values that they represent."""

from dataclasses import dataclass

import numpy as np

from refkern.errors import RefkernError
from refkern_kernels._arrays import Array, reshape_along
from refkern_kernels.quantization import dequantize


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (quantized - zero_point): one pair for the tensor, or one per slice or per block along `axis`.

    With `block_shape`, blocks extend along every axis, `block_size` is its last entry, and zero points may be floats.
    """

    scale: Array
    zero_point: Array
    axis: int = 0
    block_size: int = 0
    block_shape: tuple[int, ...] = ()

    def broadcast_parameters(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Scale and zero point, shaped to broadcast against a tensor."""

        def broadcast(values: Array) -> Array:
            if self.block_shape:
                for axis, (size, block_size) in enumerate(zip(shape, self.block_shape, strict=True)):
                    if values.shape[axis] > 1 and block_size > 1:
                        values = values.take(np.arange(size) // block_size, axis)
                return values
            if not self.block_size and values.size != 1 and shape[self.axis :][:1] != (values.size,):
                raise RefkernError(
                    f"got {values.size} scales or zero points, expected one per index "
                    f"of axis {self.axis} of shape {list(shape)}."
                )
            if not self.block_size or values.size == 1:
                return reshape_along(values, self.axis, max(len(shape), 1))
            blocks = values.reshape(*shape[: self.axis], -1, *shape[self.axis + 1 :])
            return blocks.take(np.arange(shape[self.axis]) // self.block_size, self.axis)

        return broadcast(self.scale), broadcast(self.zero_point)

    def dequantize(self, quantized: Array) -> Array:
        scale, zero_point = self.broadcast_parameters(quantized.shape)
        if zero_point.dtype == np.float32:
            return (quantized.astype(np.float64) - zero_point) * scale
        return dequantize(quantized, scale, zero_point)
