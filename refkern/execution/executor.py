"""Execute one node: widen its operands, call its adapter, and round its results."""

import copy
import functools
from collections.abc import Sequence

import numpy as np

from refkern import limits
from refkern.errors import ComputationError, NodeError, RefkernError, UnsupportedError, UnsupportedNodeError
from refkern.execution.broadcast_limit import require_broadcast_size
from refkern.execution.op_context import OpContext
from refkern.ir.graph import Value, is_float_or_complex
from refkern_kernels._arrays import MIN_CHECKED_ELEMENTS, size_guard, widen
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded


class NodeExecutor(OpContext):
    """Runs one node. The adapter receives this object as `op`, typed as its base class."""

    is_folded = False  # Whether the plan computed it in advance, from constants alone.

    def __call__(self, operands: Sequence[Value]) -> list[Value]:
        """The node's outputs. Call it with NumPy's floating-point warnings off."""
        try:
            if not self._run_count:
                self.context.format.validate_operands(self.node, operands)
            self._run_count += 1
            if len(operands) > 1 and self.is_pure:
                require_broadcast_size(operands, self._call_adapter)
            arguments = list(map(self._widen, operands)) if self.adapter.kind == "rounded" else operands
            return [self._round(y, index, operands) for index, y in enumerate(self._call_adapter(arguments))]
        except Exception as error:
            raise self._to_node_error(error) from error

    def compute_bounds(
        self, operands: Sequence[Value], arithmetic: Arithmetic, captured_outputs: Sequence[Value] = ()
    ) -> list[Value]:
        """The outputs before rounding. Those that depend on float arithmetic are `Bounded`."""
        executor = copy.copy(self)
        executor.arithmetic, executor.captured_outputs = arithmetic, captured_outputs
        arguments = [Bounded(x, 0.0, arithmetic) if is_float_or_complex(x) else x for x in operands]
        try:
            return executor._call_adapter(arguments)
        except Exception as error:
            raise self._to_node_error(error) from error

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether a second run on the same operands gives the same outputs and has no side effect."""
        return self.adapter.kind not in ("random", "control") and not any(x.is_variable for x in self.inputs)

    def _call_adapter(self, operands: Sequence[Value | Bounded]) -> list[Value]:
        """One result per output of the node."""
        with size_guard.set(limits.require_size):
            returned = self.adapter.function(self, *operands, **self.node.attributes)
        results = list(returned) if type(returned) is tuple else [returned]
        if len(results) != len(self.outputs) and any(self.node.outputs[len(results) :]):
            raise UnsupportedError(f"only {len(results)} of its outputs are implemented.")
        return results[: len(self.outputs)]

    def _widen(self, x: Value) -> Value:
        if type(x) is not np.ndarray or x.dtype.kind in "iu":
            return x
        return self.memoize("widened", widen, x)

    def _round(self, y: Value, index: int, operands: Sequence[Value]) -> Value:
        """Round output `index` to its dtype, and count it against the memory limits."""
        if type(y) is not np.ndarray:
            if not isinstance(y, np.generic):
                return self.context.to_storage(y)
            y = np.asarray(y)
        if y.size > MIN_CHECKED_ELEMENTS:  # Stops tensors that grow from node to node.
            limits.require_size(y.shape)
        if self.adapter.kind in ("rounded", "native") and y.dtype.char in "dD":  # float64 or complex128
            dtype = self.get_result_dtype(index, operands)
            y = y.astype(dtype if y.dtype.kind == "f" else np.result_type(dtype, np.complex64), copy=False)
        if y.size > limits.MIN_TRACKED_ELEMENTS:
            limits.track_allocation(y)
        return self.context.to_storage(y)

    def _to_node_error(self, error: Exception) -> NodeError:
        if isinstance(error, NotImplementedError):
            return UnsupportedNodeError(self.node, f"{error} is not implemented.")
        if isinstance(error, UnsupportedError):
            return UnsupportedNodeError(self.node, str(error))
        if isinstance(error, MemoryError):  # It says nothing about whether the node is valid.
            return NodeError(self.node, f"it needs more memory than is available. {error}".strip())
        if isinstance(error, RefkernError) and not isinstance(error, ComputationError):
            return NodeError(self.node, str(error))
        # A failure in a subgraph, or whatever NumPy raises for a malformed node.
        return ComputationError(self.node, str(error) or type(error).__name__)
