"""One step of an optimizer. Operands: learning rate, step count, all tensors, all gradients, then the states."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.ops import register
from refkern_kernels._arrays import Array

Arrays = tuple[Array, ...]
register_optimizer = functools.partial(register, domain="ai.onnx.preview.training")


def _update_each(update: Callable[..., Arrays], operands: Sequence[Array], group_count: int) -> Arrays:
    count, remainder = divmod(len(operands), group_count)
    if remainder:
        raise ValueError(f"got {len(operands)} tensors, expected a multiple of {group_count}")
    updated = [update(*operands[i::count]) for i in range(count)]
    return tuple(y for group in zip(*updated) for y in group)


@register_optimizer("Momentum")
def momentum(
    op: OpContext,
    learning_rate: Array,
    step: Array,
    *operands: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> Arrays:
    """Gradient descent along a running sum of gradients, standard or with Nesterov's look ahead."""
    if mode not in ("standard", "nesterov"):
        raise NotImplementedError(f"mode {mode}")

    def update(x: Array, gradient: Array, velocity: Array) -> Arrays:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (beta if step > 0 else 1) * gradient
        return x - learning_rate * (velocity if mode == "standard" else gradient + alpha * velocity), velocity

    return _update_each(update, operands, 3)


@register_optimizer("Adagrad")
def adagrad(
    op: OpContext,
    learning_rate: Array,
    step: Array,
    *operands: Array,
    decay_factor: float = 0.0,
    epsilon: float = float(np.float32(1e-6)),
    norm_coefficient: float = 0.0,
) -> Arrays:
    """Gradient descent with each element's rate divided by the root of its summed squared gradients."""

    def update(x: Array, gradient: Array, squares: Array) -> Arrays:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return x - learning_rate / (1 + step * decay_factor) * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_each(update, operands, 3)


@register_optimizer("Adam")
def adam(
    op: OpContext,
    learning_rate: Array,
    step: Array,
    *operands: Array,
    alpha: float = float(np.float32(0.9)),
    beta: float = float(np.float32(0.999)),
    epsilon: float = float(np.float32(1e-6)),
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Arrays:
    """Gradient descent along the running mean of the gradients, over the root of the running mean of their squares."""
    if step > 0:  # Both means start at zero, which this corrects for.
        learning_rate = learning_rate * np.sqrt(1 - beta**step) / (1 - alpha**step)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> Arrays:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        return (1 - norm_coefficient_post) * (x - learning_rate * mean / (np.sqrt(squares) + epsilon)), mean, squares

    return _update_each(update, operands, 4)
