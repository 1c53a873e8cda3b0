"""The tolerance for a runtime: its arithmetic, its approximations, and the rounding rules that it should follow."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refkern.analysis.numerics.comparison import VerificationResult, combine_results, compare_arrays, compare_values
from refkern.analysis.numerics.discrimination import estimate_typical_magnitude
from refkern.analysis.numerics.precision import FLOAT16, REDUCED_PRECISIONS, ArithmeticName, ReducedPrecision
from refkern.analysis.numerics.rms_bound import has_suspicious_error, verify_rms_error
from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.execution.format import Format
from refkern.ir.graph import Value, is_float_or_complex
from refkern.runtimes.allowances import get_allowances
from refkern_kernels._arrays import Array
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded

_MAX_FULL_PRECISION_UNIT = 1e-4  # A larger unit roundoff is that of a 16-bit float.


@dataclass
class TolerancePolicy:
    format: Format
    runtime: str | None = None
    float16: bool = False  # Whether the runtime computes float32 tensors in float16.
    arithmetic: ArithmeticName | None = None  # Declared, or else None until a reduced precision is detected.
    is_arithmetic_detected: bool = False
    has_float32_storage: bool = False  # Whether a 16-bit `arithmetic` applies only to the factors of products.
    winograd_unit: float = 0.0  # See `Arithmetic`.
    exact_like: str | None = None  # The profile whose integer results the runtime must equal, bit for bit.
    architecture: str = field(default="", kw_only=True)  # The runtime's, such as "arm64".
    _arithmetics: dict[str, Arithmetic] = field(default_factory=dict, init=False)

    @property
    def precision(self) -> ReducedPrecision | None:
        return REDUCED_PRECISIONS.get(self.arithmetic)

    @property
    def storage_type(self) -> str | None:
        """The 16-bit type in which the runtime may hold and compute float32 tensors."""
        precision = FLOAT16 if self.float16 else self.precision
        return precision.storage_type if precision and not self.has_float32_storage else None

    @property
    def like(self) -> str:
        """The name of the profile that the runtime is expected to follow."""
        candidates = [f"{self.runtime}-{self.architecture}", self.runtime] if self.runtime else []
        return next((name for name in candidates if name in self.format.profiles), self.default_like)

    @property
    def default_like(self) -> str:
        """The name of the profile that `refkern run` follows."""
        return next(iter(self.format.profiles))

    def create_context(self) -> ExecutionContext:
        return ExecutionContext(self.format, self.format.get_profile(self.like), cache_budget_bytes=0)

    def get_arithmetic(self, values: Sequence[Value]) -> Arithmetic:
        """The arithmetic of the narrowest float dtype among `values`."""
        dtypes = [x.real.dtype for x in values if is_float_or_complex(x) and x.itemsize > 1]
        type_name = min(dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float32)).name
        is_narrowed = type_name == "float32" or (self.float16 and type_name == "float64")
        if is_narrowed and self.storage_type:
            type_name = self.storage_type
        if type_name not in self._arithmetics:
            arithmetic = Arithmetic.of(type_name, get_allowances(self.runtime))
            self._arithmetics[type_name] = replace(arithmetic, winograd_unit=self.winograd_unit)
        if self.precision and type_name == "float32":
            return replace(self._arithmetics[type_name], factor_unit=self.precision.unit)
        return self._arithmetics[type_name]

    def compute_bounds(
        self,
        executor: NodeExecutor,
        operands: Sequence[Value],
        results: Sequence[Value],
        *,
        fused: bool = False,
        rms: bool = False,
    ) -> list[Value | Bounded]:
        """The node's outputs, as `Bounded` wherever a correct runtime may differ.

        A kernel that is `fused` with the ops before it recomputes its operands, so they differ from the captured ones.
        With `rms`, the bounds of sums hold for the RMS error of many elements.
        """
        arithmetic = self.get_arithmetic([*operands, *results])
        if rms:
            arithmetic = replace(arithmetic, is_rms=True)
        arguments: list[Any] = list(operands)  # `Bounded` stands in for an array.
        for index, (name, x) in enumerate(zip(executor.node.inputs, operands)):
            if not is_float_or_complex(x):
                continue
            # Half-precision runtimes round an operand when they load it, or keep more bits than they return.
            if arithmetic.unit > _MAX_FULL_PRECISION_UNIT:
                arguments[index] = Bounded(x, _compute_storage_error(x, arithmetic), arithmetic)
            elif fused and name in executor.graph.producers:
                arguments[index] = Bounded(x, _compute_recomputation_error(x, arithmetic), arithmetic)
        with preserve_state(executor):
            outputs = executor.compute_bounds(arguments, arithmetic, results)
        # A float computed from integers, as by dequantizing, has the error of one product and one conversion.
        return [
            Bounded(y, 3 * _compute_storage_error(y, arithmetic), arithmetic) if is_float_or_complex(y) else y
            for y in outputs
        ]

    def compute_copy_error(self, expected: Array) -> Array | float:
        """The error of an op that does no arithmetic: flushed subnormals, and any 16-bit storage error."""
        if not is_float_or_complex(expected):
            return 0
        arithmetic = self.get_arithmetic([expected])
        if not self.storage_type:
            return arithmetic.smallest
        error = _compute_storage_error(expected, arithmetic)
        if not self.precision:
            return error
        # A mask or an empty maximum of -3.4e38 overflows in both 16-bit types.
        return np.where(np.isfinite(expected) & (np.abs(expected) > arithmetic.largest), np.inf, error)


@contextlib.contextmanager
def preserve_state(executor: NodeExecutor) -> Iterator[None]:
    """Restore the context's state afterwards, so that a stateful op can be run again."""
    state = executor.context.state
    snapshot = dict(state)
    try:
        yield
    finally:
        state.clear()
        state.update(snapshot)


def is_within_rounding(policy: TolerancePolicy, expected: Value, actual: Value, op_count: int) -> bool:
    """Whether two runs of `op_count` ops differ by a few roundings per op, so that no perturbed runs are needed."""

    def compute_tolerance(y: Array) -> Array | float:
        if not is_float_or_complex(y):
            return 0
        unit = policy.get_arithmetic([y]).unit
        return min(16 * op_count * unit, max(1e-3, 4 * unit)) * _compute_error_scale(y)

    result = compare_values(expected, actual, compute_tolerance)
    return result.is_verified and result.non_finite is None


def verify_within_bounds(
    policy: TolerancePolicy,
    executor: NodeExecutor,
    operands: list[Value],
    actual: list[Value],
    *,
    results: Sequence[Value] | None = None,
    fused: bool = False,
) -> tuple[VerificationResult, list[Value | Bounded]]:
    """The verdict from the op's error bounds, and those bounds. `results` replace `actual` in deriving them."""
    results = actual if results is None else results
    bounds = policy.compute_bounds(executor, operands, results, fused=fused)
    by_output = [_verify_output(policy, operands, bound, y) for bound, y in zip(bounds, actual)]
    result = combine_results(by_output)
    if result.verdict in ("rounding", "unchecked") and any(
        not output.is_negligible and has_suspicious_error(bound, y)
        for output, bound, y in zip(by_output, bounds, actual)
    ):
        rms_bounds = policy.compute_bounds(executor, operands, results, fused=fused, rms=True)
        rms_result = combine_results(list(map(verify_rms_error, rms_bounds, actual)))
        if rms_result.is_wrong:
            return replace(rms_result, non_finite=result.non_finite), bounds
    return result, bounds


def _verify_output(
    policy: TolerancePolicy, operands: list[Value], expected: Value | Bounded, actual: Value
) -> VerificationResult:
    if actual is None:
        return VerificationResult("exact")
    if not isinstance(expected, Bounded):
        expected = np.asarray(expected) if isinstance(expected, np.generic) else expected
        return compare_values(expected, actual, lambda y: _compute_default_bound(policy, y))
    if not isinstance(actual, np.ndarray):
        return compare_values(expected.value, actual)
    result = compare_arrays(expected.value.astype(actual.dtype), expected.value, expected.error, actual, operands)
    if result.verdict == "rounding" and not result.reason:
        is_tie = not is_float_or_complex(actual) or (result.error_ratio > 0.99 and _has_jump(expected, actual))
        result.reason = "a tie, rounded the other way" if is_tie else "float rounding"
    return result


def _has_jump(expected: Bounded, actual: Array) -> bool:
    """Whether an error is far above float rounding, as at a discontinuity of floor or round."""
    errors = np.abs(actual.reshape(expected.shape) - expected.value)
    return bool((errors > 1e3 * expected.arithmetic.unit * np.abs(expected.value).max()).any())


def _compute_storage_error(x: Array, arithmetic: Arithmetic) -> Array:
    return np.nan_to_num(np.abs(x).astype(float), posinf=0) * arithmetic.unit + arithmetic.smallest


def _compute_recomputation_error(x: Array, arithmetic: Arithmetic) -> Array:
    """A few roundings of the element itself, and of the typical terms that it may be the difference of."""
    return 8 * (_compute_storage_error(x, arithmetic) + 4 * arithmetic.unit * estimate_typical_magnitude(x))


def _compute_default_bound(policy: TolerancePolicy, expected: Array) -> Array | float:
    """Floats inside sequences carry no bound, so they get that of a long sum."""
    if not is_float_or_complex(expected):
        return 0
    arithmetic = policy.get_arithmetic([expected])
    return (64 * arithmetic.unit + 4 * arithmetic.factor_unit) * _compute_error_scale(expected)


def _compute_error_scale(y: Array) -> Array:
    """The magnitude of each element, plus that of the typical terms that it may be the difference of."""
    return np.nan_to_num(np.abs(y).astype(float), posinf=0) + 4 * estimate_typical_magnitude(y)
