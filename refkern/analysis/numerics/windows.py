"""The sliding window of a convolution or pool in any format, read from the call that its adapter makes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from refkern.analysis.numerics.tolerance import preserve_state
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Value
from refkern_kernels._arrays import Array, to_channels_first
from refkern_kernels._backend.observation import Call, recorded_calls
from refkern_kernels._backend.packing import unpack_weights
from refkern_kernels.convolution import conv
from refkern_kernels.pooling import max_pool, sum_pool
from refkern_kernels.window import Window


@dataclass(frozen=True)
class WindowedCall:
    """A call to a kernel, which works in the channels-last layout. The methods return the op's own layout."""

    call: Call
    is_channels_first: bool

    @property
    def input(self) -> Array:
        return np.asarray(self.call.operands[0])

    @property
    def weights(self) -> Array:
        return np.asarray(unpack_weights(self.call.operands[1]))

    @property
    def window(self) -> Window:
        window: Window = self.call.options["window"]
        return window

    def compute_padding_mask(self) -> Array:
        """For each output element, whether its window overlaps the padding."""
        is_padding = np.zeros((1, *self.input.shape[1:-1], 1), bool)
        tap_axes = tuple(range(-1 - len(self.window.size), -1))
        mask = self.window.view(is_padding, fill=True).any(axis=tap_axes)
        return self.to_op_layout(np.broadcast_to(mask, self.call.result.shape))

    def run_with_padding(self, fill: float) -> Array:
        """The kernel's result if the padding holds `fill`."""
        options = self.call.options | {"window": replace(self.window, padding=((0, 0),) * len(self.window.size))}
        padded = self.window.pad(self.input, fill)
        return self.to_op_layout(self.call.function(padded, *self.call.operands[1:], **options))

    def to_op_layout(self, y: Array) -> Array:
        return np.moveaxis(y, -1, 1) if self.is_channels_first else y


def record_windowed_call(executor: NodeExecutor, operands: Sequence[Value]) -> WindowedCall | None:
    """Run the op. None unless it slides a window over its input."""
    calls: list[Call] = []
    with preserve_state(executor), recorded_calls.set(calls):
        executor(operands)
    is_channels_first = any(call.function is to_channels_first for call in calls)
    windowed = (call for call in calls if call.function in (conv, max_pool, sum_pool))
    return next((WindowedCall(call, is_channels_first) for call in windowed), None)
