"""Random numbers. They have TensorFlow's distribution, not its values, and repeat from one load to the next.

Stateless ops are deterministic functions of their seed, so they do not have the category RANDOM.
"""

import numpy as np
from numpy.typing import DTypeLike

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.operands import read_shape_operand
from refkern.formats.tensorflow.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array
from refkern_kernels.counter_random import categorical

register.declare("RandomGamma", "RandomPoisson", "RandomPoissonV2", category=OpCategory.RANDOM)


def _get_generator(op: OpContext, *keys: Array) -> np.random.Generator:
    """A stateless op's generator is seeded by `keys`. A stateful op's stream continues from run to run."""
    if any(key.size > 16 or key.dtype.kind not in "iu" for key in keys):
        raise ValueError("expected a seed, key or counter of at most 16 integers")
    if keys:
        return np.random.default_rng(list(b"".join(key.tobytes() for key in keys)))
    if op.node not in op.context.state:
        op.context.state[op.node] = np.random.default_rng(op.node.index)
    return op.context.state[op.node]


@register("RandomUniform", kind="random", category=OpCategory.RANDOM)
@register("StatelessRandomUniform", "StatelessRandomUniformV2", kind="random")
def uniform(
    op: OpContext, shape: Array, *keys: Array, dtype: DTypeLike = np.float32, seed: int = 0, seed2: int = 0
) -> Array:
    """Uniform samples from [0, 1)."""
    y = op.cast(_get_generator(op, *keys).random(read_shape_operand(shape)), dtype)
    return np.where(y < 1, y, np.zeros_like(y))  # Rounding may have reached 1.


@register("RandomStandardNormal", kind="random", category=OpCategory.RANDOM)
@register("StatelessRandomNormal", "StatelessRandomNormalV2", kind="random")
def normal(
    op: OpContext, shape: Array, *keys: Array, dtype: DTypeLike = np.float32, seed: int = 0, seed2: int = 0
) -> Array:
    """Normal samples with mean 0 and variance 1."""
    return op.cast(_get_generator(op, *keys).standard_normal(read_shape_operand(shape)), dtype)


@register("TruncatedNormal", kind="random", category=OpCategory.RANDOM)
@register("StatelessTruncatedNormal", "StatelessTruncatedNormalV2", kind="random")
def truncated_normal(
    op: OpContext, shape: Array, *keys: Array, dtype: DTypeLike = np.float32, seed: int = 0, seed2: int = 0
) -> Array:
    """Standard normal samples, redrawn until they lie within [-2, 2]."""
    generator, y = _get_generator(op, *keys), np.full(read_shape_operand(shape), np.inf)
    while (outside := np.abs(y) > 2).any():
        y[outside] = generator.standard_normal(np.count_nonzero(outside))
    return op.cast(y, dtype)


@register("RandomUniformInt", kind="random", category=OpCategory.RANDOM)
@register("StatelessRandomUniformInt", "StatelessRandomUniformIntV2", kind="random")
def integers(
    op: OpContext, shape: Array, *operands: Array, dtype: DTypeLike | None = None, seed: int = 0, seed2: int = 0
) -> Array:
    """Uniform integers from [low, high), which are the last two operands."""
    *keys, low, high = operands
    return _get_generator(op, *keys).integers(low.item(), high.item(), read_shape_operand(shape), low.dtype)


@register("Multinomial", kind="random", category=OpCategory.RANDOM, kernel=categorical)
@register("StatelessMultinomial", kind="random", kernel=categorical)
def multinomial(
    op: OpContext,
    logits: Array,
    count: Array,
    *keys: Array,
    output_dtype: DTypeLike = np.int64,
    seed: int = 0,
    seed2: int = 0,
) -> Array:
    """For each row, `count` class indices sampled with the probabilities softmax(logits)."""
    limits.require_size(shape := (len(logits), count.item()))
    return categorical(logits, _get_generator(op, *keys).random(shape)).astype(output_dtype)


@register("RandomShuffle", kind="random", category=OpCategory.RANDOM)
def shuffle(op: OpContext, x: Array, *, seed: int = 0, seed2: int = 0) -> Array:
    """The slices along the first axis, in random order."""
    return _get_generator(op).permutation(x)


@register("StatelessRandomGetKeyCounter", kind="random")
def key_and_counter(op: OpContext, seed: Array) -> tuple[Array, Array]:
    """The key and the counter with which a stateless op starts from this seed."""
    words = _get_generator(op, seed).integers(2**64, size=3, dtype=np.uint64)
    return words[:1], words[1:]
