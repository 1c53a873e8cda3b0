"""The inputs of a model's next invocation: state outputs are fed back, and a decoder gets its next token."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral

import numpy as np

from refkern.errors import RefkernError
from refkern.inputs.binding import Feed
from refkern.inputs.roles import find_index_limits, find_state_outputs, is_padding_mask, is_position_index
from refkern.ir.graph import Graph, Tensor, Value
from refkern_kernels._arrays import Array


def validate_steps(steps: int | None) -> None:
    if steps is not None and not (isinstance(steps, Integral) and steps >= 1):
        raise RefkernError(f"steps is {steps!r}, expected a positive integer.")


def build_next_feed(graph: Graph, feed: Feed, outputs: Mapping[str, Value]) -> Feed:
    """The feed that follows `feed`, which gave `outputs`. Inputs that are no state or token stay the same."""
    values = dict(feed.values)
    states = {name: outputs[output] for name, output in find_state_outputs(graph).items() if output in outputs}
    if states:
        index_limits = find_index_limits(graph)
        others = {graph.get_tensor(name): x for name, x in values.items() if name not in states}
        arrays = {tensor: x for tensor, x in others.items() if isinstance(x, np.ndarray) and x.ndim and x.size}
        tokens = [x for x in arrays if x.name in index_limits and not is_position_index(x)]
        for tensor in tokens:
            values[tensor.name] = _get_next_tokens(tensor, arrays[tensor], index_limits[tensor.name])
        for tensor, x in arrays.items():
            new_count = 1 if _has_dynamic_length(tensor) else x.shape[-1]
            if is_position_index(tensor) and tokens:
                values[tensor.name] = x[..., -1:] + np.arange(1, new_count + 1, dtype=x.dtype)
            elif is_padding_mask(tensor) and tokens and _has_dynamic_length(tensor):
                token_count = 1 if _has_dynamic_length(tokens[0]) else arrays[tokens[0]].shape[-1]
                values[tensor.name] = np.pad(x, [(0, 0), (0, token_count)], constant_values=1)
    return replace(feed, values=values | states, notes=[], step=feed.step + 1)


def _has_dynamic_length(tensor: Tensor) -> bool:
    return not tensor.shape or not isinstance(tensor.shape[-1], int)


def _get_next_tokens(tensor: Tensor, tokens: Array, vocabulary_size: int) -> Array:
    """Other valid ids. They do not depend on the logits, so every runtime and model gets the same sequence."""
    previous = tokens[..., -1:] if _has_dynamic_length(tensor) else tokens
    return ((previous.astype(np.int64) * 31 + 7) % vocabulary_size).astype(tokens.dtype)
