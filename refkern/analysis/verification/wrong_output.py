"""A wrong output, and the test that a hypothesis about its cause must pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch, VerificationResult
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.numerics.windows import WindowedCall, record_windowed_call
from refkern.analysis.verification.node_verifier import verify_node
from refkern.execution.executor import NodeExecutor
from refkern.execution.integer_layer import IntegerLayer
from refkern.ir.graph import Value
from refkern_kernels._arrays import Array


@dataclass(frozen=True)
class Cause:
    description: str
    attribution: Literal["quantizer"] | None = None  # Set if the cause shows that the runtime is not at fault.
    location: str = ""  # Set if the cause determines which elements are wrong.


@dataclass
class WrongOutput:
    """The evidence that a hypothesis has to explain."""

    policy: TolerancePolicy
    executor: NodeExecutor
    operands: list[Value]
    actual_outputs: list[Value]
    mismatch: Mismatch
    dtype: np.dtype  # Of the wrong output. `mismatch` has its values in float64.

    @functools.cached_property
    def integer_layer(self) -> IntegerLayer | None:
        return self.policy.format.get_integer_layer(self.executor, self.operands)

    @functools.cached_property
    def windowed_call(self) -> WindowedCall | None:
        return record_windowed_call(self.executor, self.operands)

    @functools.cached_property
    def is_gross(self) -> bool:
        """Other arithmetic cannot explain a gross error, and trying it takes a dozen runs of the op."""
        expected, actual = self.mismatch.expected[self.mismatch.mask], self.mismatch.actual[self.mismatch.mask]
        return not np.median(np.abs(actual - expected)) < 0.1 * np.median(np.abs(expected))

    def verify_with(self, policy: TolerancePolicy, operands: list[Value]) -> VerificationResult:
        return verify_node(policy, self.executor.graph, self.executor.node, operands, self.actual_outputs)

    def build_executor(self, **attributes: Any) -> NodeExecutor:
        """The executor of the op with these attributes replaced."""
        node = replace(self.executor.node, attributes=self.executor.node.attributes | attributes)
        return NodeExecutor(node, self.executor.graph, self.policy.create_context())


type Hypothesis = Callable[[WrongOutput], Cause | None]


def is_reproduced(mismatch: Mismatch, residual: Array, tolerance: Array | float) -> bool:
    """Whether a prediction that is `residual` away from the actual values reproduces every one of them.

    The tolerance alone would cover errors just outside the bound, so the wrong elements' errors must shrink too.
    """
    residual, errors = np.abs(residual), np.abs(mismatch.actual - mismatch.expected)
    return bool(np.all(residual <= tolerance) and residual[mismatch.mask].sum() < errors[mismatch.mask].sum() / 2)
