"""Candidate shapes for inputs with dynamic dimensions, the most informative first."""

import itertools
import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto

from refkern.errors import RefkernError
from refkern.inputs.roles import find_state_outputs, find_weight_shape, find_window_caches
from refkern.ir.graph import Graph, Shape, Tensor
from refkern.text import join_names
from refkern_kernels._arrays import is_float

Shapes = dict[str, tuple[int, ...]]
# The size of an image side or a sequence. 64 survives five halvings. Larger ones are for long windows, and smaller
# ones for short position tables.
_LENGTHS = (64, 256, 1024, 8, 1)
_WAVEFORM_FACTOR = 16  # A waveform needs more than one frame of audio.
_MAX_PROMPT_LENGTH = 16  # A decoder with a KV cache is large, and its vocabulary-sized output is per token.
_MAX_ELEMENTS = 1 << 22  # Of one input, in a candidate other than the first.
_HEAD_SIZES = (64, 128, 32, 16, 8, 4, 256, 96, 80, 48, 40, 24, 12, 72, 88, 112, 160, 192, 512)


class _Role(Enum):
    BATCH = auto()
    LENGTH = auto()
    WAVEFORM = auto()
    PAST_LENGTH = auto()
    WINDOW = auto()  # The fixed length of a sliding window's cache.
    HEAD_SIZE = auto()


def iter_candidate_shapes(graph: Graph, overrides: Mapping[str, int], batch_size: int) -> Iterator[Shapes]:
    """`overrides` has sizes by dimension name, by `INPUT:AXIS`, or under `batch` for every batch dimension."""
    state_inputs, tried = find_state_outputs(graph).keys(), list[Shapes]()
    tensors, windows = graph.required_inputs, find_window_caches(graph)
    for declared in itertools.product(*(_list_declared_shapes(graph, tensor) for tensor in tensors)):
        dimensions = {
            (tensor.name, axis): (size, _find_role(tensor, shape, axis, tensor.name in state_inputs))
            for tensor, shape in zip(tensors, declared)
            for axis, size in enumerate(shape)
            if _is_dynamic(size)
        }
        window_sizes = {}
        for key, (size, role) in dimensions.items():
            if role is _Role.PAST_LENGTH and key[0] in windows:
                dimensions[key], window_sizes[key] = (size, _Role.WINDOW), windows[key[0]]
        fixed = window_sizes | _resolve_overrides(dimensions, overrides)
        for sizes in _iter_sizes(dimensions, _get_past_length(dimensions, fixed), batch_size):
            resolved = {key: fixed[key] if key in fixed else sizes[role] for key, (_, role) in dimensions.items()}
            _make_total_lengths_consistent(dimensions, resolved, fixed)
            shapes = {
                tensor.name: tuple(
                    resolved[tensor.name, axis] if _is_dynamic(n) else int(n or 0) for axis, n in enumerate(shape)
                )
                for tensor, shape in zip(tensors, declared)
            }
            if shapes not in tried and (not tried or all(math.prod(s) <= _MAX_ELEMENTS for s in shapes.values())):
                tried.append(shapes)
                yield shapes


# Each dynamic dimension, by input name and axis: its name in the file, if any, and its role.
_Dimensions = dict[tuple[str, int], tuple[int | str | None, _Role]]


def _is_dynamic(size: int | str | None) -> bool:
    return not isinstance(size, int) or size < 0


def _list_declared_shapes(graph: Graph, tensor: Tensor) -> list[Shape]:
    """The input's shape. If its rank is unknown, the shapes that could match the weights of its first consumer."""
    if tensor.dtype is None or tensor.container:
        raise RefkernError(f"No input can be generated for '{tensor.name}', which is {tensor}. Give one.")
    if tensor.shape is not None:
        return [tensor.shape]
    if not (weights := find_weight_shape(graph, tensor)):
        raise RefkernError(f"No input can be generated for '{tensor.name}': nothing determines its rank. Give one.")
    spatial, channel_counts = (None,) * (len(weights) - 2), dict.fromkeys([*weights[-2:], *weights])
    return [shape for n in channel_counts for shape in dict.fromkeys([(None, *spatial, n), (None, n, *spatial)])]


def _find_role(tensor: Tensor, shape: Shape, axis: int, is_state: bool) -> _Role:
    name = str(shape[axis]).lower()
    if "batch" in name or (axis == 0 and len(shape) > 1 and not (is_state and "past" in name)):
        return _Role.BATCH
    if is_state and len(shape) > 3:  # A KV cache is [batch, heads, past length, head size].
        return _Role.HEAD_SIZE if axis == len(shape) - 1 and "past" not in name else _Role.PAST_LENGTH
    if is_state:  # A recurrent state is [layers, batch, size].
        return _Role.PAST_LENGTH if "past" in name else _Role.BATCH
    return _Role.WAVEFORM if len(shape) < 3 and is_float(tensor.dtype) else _Role.LENGTH


def _resolve_overrides(dimensions: _Dimensions, overrides: Mapping[str, int]) -> dict[tuple[str, int], int]:
    names = {
        key: [f"{key[0]}:{key[1]}", *[str(size)] * isinstance(size, str), *["batch"] * (role is _Role.BATCH)]
        for key, (size, role) in dimensions.items()
    }
    if unknown := [name for name in overrides if not any(name in aliases for aliases in names.values())]:
        choices = join_names(dict.fromkeys(aliases[:2][-1] for aliases in names.values())) or "none"
        raise RefkernError(f"--dim names '{unknown[0]}', which is no dynamic dimension. The model has: {choices}.")
    return {key: overrides[name] for key, aliases in names.items() for name in aliases[::-1] if name in overrides}


def _get_past_length(dimensions: _Dimensions, sizes: Mapping[tuple[str, int], int]) -> int:
    return max((sizes.get(key, 0) for key, (_, role) in dimensions.items() if role is _Role.PAST_LENGTH), default=0)


def _iter_sizes(dimensions: _Dimensions, past_length: int, batch_size: int) -> Iterator[dict[_Role, int]]:
    # A decoder gets one prompt, as its kernels for decoding require.
    is_decoder = any(role in (_Role.PAST_LENGTH, _Role.WINDOW) for _, role in dimensions.values())
    lengths = (_MAX_PROMPT_LENGTH, 4, 1) if is_decoder else _LENGTHS
    for length, batch, head_size in itertools.product(lengths, (1,) if is_decoder else (batch_size, 1), _HEAD_SIZES):
        yield {
            _Role.BATCH: batch,
            _Role.LENGTH: length,
            _Role.WAVEFORM: length * _WAVEFORM_FACTOR,
            _Role.PAST_LENGTH: past_length,
            _Role.HEAD_SIZE: head_size,
        }


def _make_total_lengths_consistent(
    dimensions: _Dimensions, sizes: dict[tuple[str, int], int], fixed: Mapping[tuple[str, int], int]
) -> None:
    """A decoder's attention mask covers the cached tokens and the new ones."""
    lengths = [key for key, (_, role) in dimensions.items() if role is _Role.LENGTH]
    masks = [key for key in lengths if "mask" in key[0].lower()]
    token_counts = [sizes[key] for key in lengths if key not in masks]
    if token_counts and any(role is _Role.PAST_LENGTH for _, role in dimensions.values()):
        sizes.update({key: _get_past_length(dimensions, sizes) + token_counts[0] for key in masks if key not in fixed})
