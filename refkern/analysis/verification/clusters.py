"""Describe where in a tensor the wrong elements lie."""

import contextlib

import numpy as np

from refkern.analysis.numerics.windows import record_windowed_call
from refkern.analysis.verification.graph_verifier import GraphVerifier
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Node
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array

ON_PADDING = "where the window overlaps the padding"
_MAX_CHANCE = 0.01  # A pattern is reported only if random positions would show it less often than this.


def describe_cluster(verifier: GraphVerifier, node: Node, mask: Array) -> str:
    """`mask` has the wrong elements of an output of `node`."""
    if mask.all():
        return "everywhere"
    if np.count_nonzero(mask) == 1:
        return "only at that element"
    channel_axis = (verifier.policy.format.image_channel_axis if mask.ndim > 3 else -1) % mask.ndim
    patterns = [text for axis in range(mask.ndim) if (text := _describe_axis(mask, axis, axis == channel_axis))]
    if _is_confined_to(mask, _compute_padding_mask(verifier, node)):
        patterns.insert(0, ON_PADDING)
    elif not patterns and mask.ndim > 2 and _is_on_border(mask, channel_axis):
        patterns.append("on the border")
    tensor = verifier.graph.get_tensor(node.inputs[0] if node.inputs else "")
    x, zero_point = (
        verifier.values.get(tensor.name),
        tensor.quantization.zero_point.flat[0] if tensor.quantization else 0,
    )
    if isinstance(x, np.ndarray) and x.dtype.kind in "fiu":
        for has_sign, sign in (x < zero_point, "negative"), (x > zero_point, "positive"):
            if _is_confined_to(mask, has_sign):
                patterns.insert(0, f"for {sign} inputs")
    return "only " + ", ".join(patterns) if patterns else "spread over the tensor"


def describe_channels(mask: Array, axis: int) -> str:
    """List the channels along `axis` that have a wrong element, or those that have none if they are fewer."""
    is_wrong = _reduce_to_axis(mask, axis)
    if is_wrong.all():
        return "in every channel"
    if is_wrong.mean() > 0.5:
        return f"in every channel except {_format_indices(np.flatnonzero(~is_wrong))}"
    return f"only in channel{'s' * int(is_wrong.sum() > 1)} {_format_indices(np.flatnonzero(is_wrong))}"


def _is_confined_to(mask: Array, region: Array | None) -> bool:
    if region is None or region.shape != mask.shape:
        return False
    return bool(region[mask].all() and region.mean() ** int(mask.sum()) < _MAX_CHANCE)


def _compute_padding_mask(verifier: GraphVerifier, node: Node) -> Array | None:
    if node.category in (OpCategory.CONVOLUTION, OpCategory.POOL) and node not in verifier.covered_nodes:
        with contextlib.suppress(RefkernError):
            executor = NodeExecutor(node, verifier.graph, verifier.policy.create_context())
            if call := record_windowed_call(executor, verifier.get_operands(node)):
                return call.compute_padding_mask()
    return None


def _reduce_to_axis(mask: Array, axis: int) -> Array:
    return np.asarray(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))


def _format_indices(indices: Array) -> str:
    if len(indices) > 2 and np.ptp(indices) == len(indices) - 1:
        return f"{indices[0]} to {indices[-1]}"
    return ", ".join(map(str, indices[:6])) + " ..." * (len(indices) > 6)


def _describe_axis(mask: Array, axis: int, is_channel_axis: bool) -> str:
    size = mask.shape[axis]
    indices = np.flatnonzero(_reduce_to_axis(mask, axis))
    count = len(indices)
    if count > size // 2 or (count / size) ** (int(mask.sum()) - count) > _MAX_CHANCE:
        return ""
    is_contiguous, listed = np.ptp(indices) == count - 1, _format_indices(indices)
    if not is_channel_axis:
        return f"at index {listed} of axis {axis}" + " (the border)" * (set(indices.tolist()) <= {0, size - 1})
    is_simd_tail = is_contiguous and indices[-1] == size - 1 and any(size % lanes == count for lanes in (4, 8, 16, 32))
    return f"in channel{'s' * (count > 1)} {listed} of {size}" + " (the last lanes)" * bool(is_simd_tail)


def _is_on_border(mask: Array, channel_axis: int) -> bool:
    for width in (1, 2, 3):
        interior = tuple(
            slice(width, -width) if axis not in (0, channel_axis) and size > 1 else slice(None)
            for axis, size in enumerate(mask.shape)
        )
        if not mask[interior].any():
            return bool((1 - mask[interior].size / mask.size) ** int(mask.sum()) < _MAX_CHANCE)
    return False
