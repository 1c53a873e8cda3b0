"""What an adapter can ask about its node. It receives this as its first argument, `op`."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refkern.execution.context import ExecutionContext
from refkern.ir.graph import Graph, Node, Value, is_float_or_complex
from refkern_kernels._arrays import Array, is_float
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded

current_frame: ContextVar[Any] = ContextVar("current_frame")  # The innermost `Frame` of the interpreter.


class OpContext:
    # Set only while error bounds are computed: the runtime's arithmetic, and its outputs for this node. A recurrent
    # op restarts each time step from those, so that its bound does not grow with the sequence length.
    arithmetic: Arithmetic | None = None
    captured_outputs: Sequence[Value] = ()

    def __init__(self, node: Node, graph: Graph, context: ExecutionContext, constants: Sequence[Value] = ()) -> None:
        """`constants` are those operands that are the same in every run."""
        self.node, self.graph, self.context = node, graph, context
        self.adapter = context.format.get_adapter(node, graph)
        self.profile = context.profile
        self.inputs = [graph.get_tensor(name) for name in node.inputs]
        self.outputs = [graph.get_tensor(name) for name in node.outputs]
        # By id(), so that `memoize` recognizes them without hashing. The references keep each id from being reused.
        self._constants: dict[int, object] = {id(value): value for value in (None, *constants)}
        self._cache: dict[Any, Any] = {}
        self._run_count = 0

    def get_result_dtype(self, index: int, operands: Sequence[Value]) -> np.dtype:
        """The dtype of float output `index`: as declared, or else that of the first float operand."""
        declared = self.outputs[index].dtype
        if declared is None or not is_float(declared):
            declared = next((x.real.dtype for x in operands if is_float_or_complex(x)), np.dtype(np.float64))
        return self.context.get_storage_dtype(declared)

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        """Cast to the `dtype` that the op's definition names, unless the run's precision replaces it."""
        return x.astype(self.context.get_storage_dtype(dtype), copy=False)

    def memoize[T](self, name: str, compute: Callable[..., T], *operands: Any) -> T:
        """`compute(*operands)`, cached under `name` for later runs of this node if every operand is a constant."""
        key = (name, *map(id, operands))
        if key in self._cache:
            return self._cache[key]
        result = compute(*operands)
        if all(id(x) in self._constants for x in operands):
            byte_count = 8 * sum(getattr(x, "size", 0) for x in operands)
            # Most models run once, so a copy of the weights is kept only from the second run on.
            if byte_count < 1024 or (self._run_count > 1 and byte_count <= self.context.cache_budget_bytes):
                self.context.cache_budget_bytes -= byte_count
                self._cache[key] = self._constants[id(result)] = result  # A function of constants is a constant.
        return result

    def pack_weights(self, w: Array, arrange: Callable[[Array], Array] = itemgetter(...)) -> Any:
        """`arrange(w)` as the weights of `conv` or `dense`, converted for BLAS only once."""
        if isinstance(w, Bounded):
            return PackedWeights(arrange(w.stored)) if w.exact and w.dtype.kind == "f" else arrange(w)
        return self.memoize("packed_weights", lambda w: PackedWeights(arrange(w)), w)

    def call_subgraph(self, graph: Graph, arguments: Sequence[Value], iteration: int | None = None) -> list[Value]:
        """Run a branch, function or loop body. It can read the tensors of the enclosing graphs."""
        return current_frame.get().call(self.node, graph, arguments, iteration)
