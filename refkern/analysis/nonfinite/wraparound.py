"""Findings about integer overflow: results that wrapped around in a fixed-width register."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.analysis.nonfinite.findings import MAX_FINDINGS_PER_KIND, LaterOverflows, OverflowFinding
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame
from refkern.ir.graph import Node, Value
from refkern.reporting.findings import Finding, NodeRef
from refkern.reporting.formatting import pluralize
from refkern_kernels._arrays import get_integer_range
from refkern_kernels._overflow import Overflow, find_out_of_range, report_overflow

# Arithmetic on wider unsigned types is modular by definition; hashes and random generators rely on that.
_CHECKED_DTYPES = frozenset(map(np.dtype, (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.int64)))
_FLOAT64_TOLERANCE = 1e-9  # Relative. float64 cannot distinguish the int64 values near the limits.


@dataclass(kw_only=True, eq=False)
class Wraparound(OverflowFinding):
    """The first execution of a node in which an overflow changed the result. `nodes` has it and its callers."""

    node: Node
    worst: Overflow
    element_count: int  # In the register of `worst`.
    has_saturated_bias: bool

    def format_lines(self) -> Iterable[str]:
        worst = self.worst
        yield (
            f"{self.node} overflows its {worst.dtype} {worst.register} in {pluralize(self.element_count, 'element')}: "
            f"{worst.value:,} wraps around, which gives {worst.wrapped:,} instead of {worst.expected:,}."
        )
        if not worst.is_emulated:
            yield f"refkern's output is the exact result; a runtime that computes it in {worst.dtype} wraps."
        if self.has_saturated_bias:
            yield "The quantizer saturated its bias at the int32 limit."  # The linter's finding adds the remedy.
        else:
            yield "Use a wider type or a larger quantization scale, or keep this op in float."

    def get_json_fields(self) -> dict[str, Any]:
        return {"register": self.worst.register, "dtype": self.worst.dtype.name, "count": self.element_count}


class WraparoundObserver:
    """Assigns to nodes the overflows that kernels append to `log`, and checks plain integer arithmetic itself."""

    def __init__(self) -> None:
        self.log: list[Overflow] = []
        self.wraparounds: dict[Node, Wraparound] = {}
        self._integer_only: set[NodeExecutor] = set()

    def observe(self, executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
        kind = executor.adapter.kind
        is_integer = all(type(x) is np.ndarray and x.dtype in _CHECKED_DTYPES for x in (*operands[:1], *results))
        if executor.is_folded:  # All folded nodes ran before any was observed, so `log` mixes their overflows.
            self.log.clear()
            if is_integer and kind == "quantized":
                executor(operands)
        if is_integer and results and kind in ("rounded", "native") and executor not in self._integer_only:
            self._compare_with_float64(executor, operands, results)
        if self.log and executor.node not in self.wraparounds:
            self.wraparounds[executor.node] = _build_wraparound(self.log, executor, operands, frame)
        self.log.clear()

    def _compare_with_float64(self, executor: NodeExecutor, operands: list[Value], results: list[Value]) -> None:
        """Execute the op again with its first operand in float64, to which NumPy promotes the arithmetic."""
        expected, actual = np.asarray(None), np.asarray(results[0])
        if operands and len(results) == 1 and executor.is_pure and (x := np.asarray(operands[0])).dtype == actual.dtype:
            with contextlib.suppress(Exception):  # The op is defined on integers only, as a bitwise one is.
                result = executor.adapter(executor, x.astype(np.float64), *operands[1:], **executor.node.attributes)
                expected = np.asarray(result)
        if expected.dtype != np.float64 or expected.shape != actual.shape:
            self._integer_only.add(executor)
        elif find_out_of_range(expected, actual.dtype).any():
            saturated = expected.clip(*get_integer_range(actual.dtype))
            is_wrapped = np.abs(saturated - actual) > np.maximum(1, _FLOAT64_TOLERANCE * np.abs(saturated))
            expected = np.where(is_wrapped, np.nan_to_num(expected), 0)
            report_overflow("result", expected, actual.dtype, expected, actual, is_emulated=True)


def _build_wraparound(
    overflows: list[Overflow], executor: NodeExecutor, operands: list[Value], frame: Frame
) -> Wraparound:
    worst = max(overflows, key=lambda overflow: abs(overflow.expected - overflow.wrapped))
    has_saturated_bias = _has_saturated_bias(executor, operands)
    callers = [NodeRef.from_node(outer.caller) for outer in reversed(frame.path) if outer.caller]
    return Wraparound(
        attribution="quantizer" if has_saturated_bias else "model" if worst.is_emulated else "unknown",
        nodes=[NodeRef.from_node(executor.node, frame.iteration), *callers],
        node=executor.node,
        worst=worst,
        element_count=sum(overflow.element_count for overflow in overflows if overflow.register == worst.register),
        has_saturated_bias=has_saturated_bias,
    )


def _has_saturated_bias(executor: NodeExecutor, operands: Sequence[Value]) -> bool:
    """Whether a quantized op has an int32 operand at the limit of its type, where quantizers clamp a bias."""
    biases = [x for x in operands[1:] if type(x) is np.ndarray and x.dtype == np.int32]
    is_saturated = any((np.abs(x.astype(np.int64)) >= 2**31 - 1).any() for x in biases)
    return executor.adapter.kind == "quantized" and is_saturated


def find_wraparounds(observer: WraparoundObserver) -> Iterator[Finding]:
    wraparounds = list(observer.wraparounds.values())
    yield from wraparounds[:MAX_FINDINGS_PER_KIND]
    if later_nodes := [wraparound.nodes[0] for wraparound in wraparounds[MAX_FINDINGS_PER_KIND:]]:
        yield LaterOverflows(nodes=later_nodes, is_integer=True)
