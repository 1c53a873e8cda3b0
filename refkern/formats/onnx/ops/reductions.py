"""Reductions over axes, and cumulative reductions along one."""

from collections.abc import Callable

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import match_integer_dtype, to_ints
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.spatial import Ints
from refkern.ir.traits import OpCategory, OpKind
from refkern_kernels import reduction
from refkern_kernels._arrays import Array
from refkern_kernels.reduction import total


def _register_reduction(
    name: str,
    description: str,
    kernel: Callable[..., Array],
    reduce: Callable[..., Array] | None = None,
    *,
    kind: OpKind = "rounded",
    category: OpCategory = OpCategory.OTHER,
) -> None:
    """`reduce(x, axes=, keepdims=)` computes the op. By default it is `kernel`."""
    reduce = reduce or kernel

    def adapter(
        op: OpContext,
        x: Array,
        axes_input: Array | None = None,
        *,
        axes: Ints = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Array:
        reduced_axes = to_ints(axes or axes_input) or range(0 if noop_with_empty_axes else x.ndim)
        return match_integer_dtype(
            reduce(x, axes=reduction.distinct_axes(reduced_axes, x.ndim), keepdims=bool(keepdims)), x
        )

    adapter.__doc__ = f"{description} over the listed axes, or by default all axes unless `noop_with_empty_axes`."
    register(name, kind=kind, category=category, kernel=kernel)(adapter)


def _to_float64(x: Array) -> Array:
    return x.astype(np.float64, copy=False)


_register_reduction("ReduceSum", "The sum", total, kind="native", category=OpCategory.SUM)
_register_reduction("ReduceMean", "The mean", reduction.mean, kind="native", category=OpCategory.MEAN)
_register_reduction("ReduceProd", "The product", np.prod, lambda x, axes, keepdims: x.prod(axes, keepdims=keepdims))
_register_reduction("ReduceSumSquare", "The sum of squares", total, lambda x, **options: total(np.square(x), **options))
_register_reduction("ReduceL1", "The sum of absolute values", total, lambda x, **options: total(np.abs(x), **options))
_register_reduction(
    "ReduceL2",
    "The root of the sum of squares",
    total,
    lambda x, **options: np.sqrt(total(np.square(_to_float64(x)), **options)),
)
_register_reduction(
    "ReduceLogSum", "The logarithm of the sum", total, lambda x, **options: np.log(total(_to_float64(x), **options))
)
_register_reduction(
    "ReduceLogSumExp",
    "log(sum of exp(x))",
    reduction.log_sum_exp,
    lambda x, **options: reduction.log_sum_exp(_to_float64(x), **options),
)
_register_reduction(
    "ReduceMax",
    "The largest value",
    reduction.extreme,
    lambda x, **options: reduction.extreme(x, largest=True, **options),
    kind="exact",
    category=OpCategory.EXTREMUM,
)
_register_reduction(
    "ReduceMin",
    "The smallest value",
    reduction.extreme,
    lambda x, **options: reduction.extreme(x, largest=False, **options),
    kind="exact",
    category=OpCategory.EXTREMUM,
)


@register("CumSum", kernel=reduction.cumsum)
def cumsum(op: OpContext, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    """Cumulative sums along an axis. `exclusive` leaves each element out of its own sum."""
    return reduction.cumsum(x, axis=axis.item(), exclusive=bool(exclusive), reverse=bool(reverse))


@register("CumProd", kernel=reduction.cumprod)
def cumprod(op: OpContext, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    """Cumulative products along an axis. `exclusive` leaves each element out of its own product."""
    return reduction.cumprod(x, axis=axis.item(), exclusive=bool(exclusive), reverse=bool(reverse))


@register("LogCumSumExp", kernel=reduction.log_cumsum_exp)
def log_cumsum_exp(op: OpContext, x: Array, *, axis: int = 0) -> Array:
    """The logarithm of the cumulative sums of exp(x) along an axis."""
    return reduction.log_cumsum_exp(x, axis=axis)
