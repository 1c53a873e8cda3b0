"""Distinguish a NaN that is a kernel's fault from one that a valid algorithm can give.

An op that combines elements may compute inf - inf or 0 * inf in one algorithm and not in another. An op that copies
values, or maps each element on its own, has only one valid result.
"""

import contextlib
from dataclasses import replace

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch, VerificationResult
from refkern.analysis.numerics.tolerance import preserve_state
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Value, is_float_array
from refkern_kernels._arrays import Array


def verify_non_finite(executor: NodeExecutor, operands: list[Value], mismatch: Mismatch) -> VerificationResult | None:
    """The verdict `wrong` if `mismatch` has a NaN or infinity that the operands cannot account for."""
    expected, actual = mismatch.expected, mismatch.actual
    if expected.dtype.kind != "f":
        return None
    has_nan, has_infinity = (_find_affected(operands, test, expected.shape) for test in (np.isnan, np.isinf))
    is_nan_from_infinity = np.isnan(actual) & ~np.isnan(expected) & (has_infinity | np.isinf(expected))
    # A finite result with an infinite bound may overflow inside the op.
    must_be_finite = np.isfinite(expected) & np.isfinite(mismatch.error_bound) & ~has_infinity
    is_spurious = np.asarray(
        mismatch.mask & ~has_nan & (is_nan_from_infinity | (must_be_finite & ~np.isfinite(actual)))
    )
    if not is_spurious.any():
        return None
    is_copy = executor.adapter.kind == "exact" and not any(is_float_array(x) and np.isnan(x).any() for x in operands)
    if not is_copy and not _is_elementwise(executor, operands, mismatch.output_index, is_spurious):
        return None
    error_bound = np.where(np.isfinite(mismatch.error_bound), mismatch.error_bound, 0)
    return VerificationResult("wrong", "", np.inf, replace(mismatch, mask=is_spurious, error_bound=error_bound))


def _find_affected(operands: list[Value], test: np.ufunc, shape: tuple[int, ...]) -> Array:
    """The output elements at which an operand passes `test`; all of them if that operand does not broadcast."""
    is_affected = np.zeros(shape, bool)
    for x in filter(is_float_array, operands):
        try:
            is_affected |= np.broadcast_to(test(x), shape)
        except ValueError:
            is_affected |= test(x).any()
    return is_affected


def _is_elementwise(executor: NodeExecutor, operands: list[Value], output_index: int, mask: Array) -> bool:
    """Whether a NaN in the operands, at element 0 and at the first one in `mask`, changes no other output element."""
    is_probed = np.zeros(mask.shape, bool)
    is_probed.flat[[0, int(mask.argmax())]] = True
    if not any(is_float_array(x) and x.shape == mask.shape for x in operands):
        return False
    finite = [np.where(np.isfinite(x), x, 1).astype(x.dtype) if is_float_array(x) else x for x in operands]
    probed = [
        np.where(is_probed, np.nan, x).astype(x.dtype) if is_float_array(x) and x.shape == mask.shape else x
        for x in finite
    ]

    def compute_other_elements(values: list[Value]) -> Array:
        with preserve_state(executor):
            return np.asarray(executor(values)[output_index])[~is_probed].astype(float)

    with contextlib.suppress(RefkernError, IndexError):
        return np.array_equal(compute_other_elements(finite), compute_other_elements(probed), equal_nan=True)
    return False
