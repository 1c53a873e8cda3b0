"""The StableHLO ops that LiteRT runs, and the older REDUCE_WINDOW. Semantics follow the StableHLO specification."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import read_integers, require_same_dtype
from refkern.formats.tflite.ops import register
from refkern.ir.graph import Graph
from refkern.ir.traits import OpCategory, OpKind
from refkern_kernels import general_windows
from refkern_kernels._arrays import Array, is_float

Axes = Sequence[int]
_REDUCTIONS: dict[Any, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
_COMBINERS_BY_CODE = dict(enumerate(_REDUCTIONS, start=1))  # The schema lists them in this order.
_COMBINERS_BY_OP = {
    **dict.fromkeys(["STABLEHLO_ADD", "ADD"], np.add),
    **dict.fromkeys(["STABLEHLO_MULTIPLY", "MUL"], np.multiply),
    **dict.fromkeys(["STABLEHLO_MINIMUM", "MINIMUM"], np.minimum),
    **dict.fromkeys(["STABLEHLO_MAXIMUM", "MAXIMUM"], np.maximum),
    **dict.fromkeys(["STABLEHLO_AND", "LOGICAL_AND"], np.logical_and),
    "LOGICAL_OR": np.logical_or,
}


def _register_elementwise(
    name: str, kind: OpKind, category: OpCategory, function: Callable[..., Array], description: str
) -> None:
    def adapter(op: OpContext, a: Array, b: Array) -> Array:
        _require_unquantized(op)
        require_same_dtype(op.inputs)
        if a.shape != b.shape:
            raise ValueError(f"expected operands of one shape, got {list(a.shape)} and {list(b.shape)}")
        return function(a, b)

    adapter.__doc__ = f"{description}, for operands of one shape."
    register(f"STABLEHLO_{name}", kind=kind, category=category, kernel=function)(adapter)


_register_elementwise("ADD", "native", OpCategory.ADD, np.add, "a + b")
_register_elementwise("MULTIPLY", "native", OpCategory.MULTIPLY, np.multiply, "a * b")
_register_elementwise("MAXIMUM", "exact", OpCategory.MAXIMUM, np.maximum, "The larger of a and b")
_register_elementwise("MINIMUM", "exact", OpCategory.MINIMUM, np.minimum, "The smaller of a and b")
_register_elementwise("AND", "exact", OpCategory.OTHER, np.bitwise_and, "a & b")
_register_elementwise("SHIFT_LEFT", "exact", OpCategory.OTHER, np.left_shift, "a << b")


def _require_unquantized(op: OpContext) -> None:
    if op.outputs[0].quantization:
        raise NotImplementedError("arithmetic on quantized tensors")


def _get_combiner(body: Graph) -> np.ufunc:
    """The function that a subgraph of one op applies to its two inputs."""
    node = body.nodes[0] if len(body.nodes) == 1 else None
    is_plain = node and sorted(node.inputs) == sorted(body.inputs) and node.outputs == body.outputs
    if not (node and is_plain and node.op in _COMBINERS_BY_OP) or "fused_activation_function" in node.attributes:
        raise NotImplementedError("a body other than one sum, product, minimum, maximum or logical op")
    return _COMBINERS_BY_OP[node.op]


def _move_index_axis_last(indices: Array, axis: int) -> Array:
    return indices[..., None] if axis == indices.ndim else np.moveaxis(indices, axis, -1)


def _reduce_windows(
    op: OpContext, x: Array, initial: Array, combine: np.ufunc, sizes: Axes, strides: Axes, dilations: Axes
) -> Array:
    if combine in (np.add, np.multiply):
        _require_unquantized(op)
    y = general_windows.reduce_windows(
        x, reduce=_REDUCTIONS[combine], sizes=sizes, strides=strides, dilations=dilations
    )
    y = combine(y, initial.reshape(()))
    return y if is_float(x.dtype) else y.astype(x.dtype)


@register("STABLEHLO_PAD", kind="exact", category=OpCategory.PAD, kernel=general_windows.pad_between)
def pad(
    op: OpContext, x: Array, fill: Array, *, edge_padding_low: Axes, edge_padding_high: Axes, interior_padding: Axes
) -> Array:
    """x with `fill` between its elements and around them. Negative padding crops."""
    require_same_dtype(op.inputs)
    return general_windows.pad_between(x, fill, low=edge_padding_low, high=edge_padding_high, interior=interior_padding)


@register("STABLEHLO_GATHER", kind="exact", category=OpCategory.GATHER, kernel=general_windows.gather_windows)
def gather(
    op: OpContext,
    x: Array,
    indices: Array,
    *,
    slice_sizes: Axes,
    offset_dims: Axes = (),
    collapsed_slice_dims: Axes = (),
    start_index_map: Axes = (),
    index_vector_dim: int = 0,
    indices_are_sorted: bool = False,
) -> Array:
    """A slice of x at each start index, clamped to fit. The slices' axes go to `offset_dims` unless they collapse."""
    starts = _move_index_axis_last(indices, index_vector_dim)
    y = general_windows.gather_windows(x, starts, start_axes=start_index_map, sizes=slice_sizes)
    y = y.squeeze(tuple(starts.ndim - 1 + axis for axis in collapsed_slice_dims))
    return np.moveaxis(y, range(starts.ndim - 1, y.ndim), offset_dims)


@register("STABLEHLO_SCATTER", kernel=general_windows.scatter_windows)
def scatter(
    op: OpContext,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    update_computation_subgraph: Graph,
    update_window_dims: Axes = (),
    inserted_window_dims: Axes = (),
    scatter_dims_to_operand_dims: Axes = (),
    index_vector_dim: int = 0,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
) -> Array:
    """x with a window of updates combined into it at each start index. Out-of-bounds updates are dropped."""
    body, starts = update_computation_subgraph, _move_index_axis_last(indices, index_vector_dim)
    combine = None if not body.nodes and body.outputs == body.inputs[1:] else _get_combiner(body)
    if combine:
        _require_unquantized(op)
    windows = np.moveaxis(updates, update_window_dims, range(starts.ndim - 1, updates.ndim))
    windows = np.expand_dims(windows, tuple(starts.ndim - 1 + axis for axis in inserted_window_dims))
    return general_windows.scatter_windows(x, starts, windows, start_axes=scatter_dims_to_operand_dims, combine=combine)


@register("STABLEHLO_REDUCE_WINDOW", kernel=(general_windows.reduce_windows, general_windows.pad_between))
def stablehlo_reduce_window(
    op: OpContext,
    x: Array,
    initial: Array,
    *,
    body_subgraph: Graph,
    window_dimensions: Axes,
    window_strides: Axes = (),
    base_dilations: Axes = (),
    window_dilations: Axes = (),
    padding: Axes = (),
) -> Array:
    """Combine `initial` and each window of x, after x is dilated and padded with `initial`."""
    combine, ones, padding = _get_combiner(body_subgraph), (1,) * x.ndim, padding or (0, 0) * x.ndim
    interior = [dilation - 1 for dilation in base_dilations or ones]
    x = general_windows.pad_between(x, initial, low=padding[::2], high=padding[1::2], interior=interior)
    return _reduce_windows(op, x, initial, combine, window_dimensions, window_strides or ones, window_dilations or ones)


@register("REDUCE_WINDOW", kernel=general_windows.reduce_windows)
def reduce_window(
    op: OpContext, x: Array, initial: Array, sizes: Array, strides: Array, dilations: Array, *, reduce_function: int = 0
) -> Array:
    """The sum, product, minimum, maximum, all or any of `initial` and each window of x."""
    if reduce_function not in _COMBINERS_BY_CODE:
        raise NotImplementedError(f"reduce function {reduce_function}")
    return _reduce_windows(
        op,
        x,
        initial,
        _COMBINERS_BY_CODE[reduce_function],
        read_integers(sizes),
        read_integers(strides),
        read_integers(dilations),
    )
