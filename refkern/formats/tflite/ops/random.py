"""Random numbers. With a seed they follow LiteRT's stream; without one, each node has its own stream."""

import math

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import read_integer, read_shape
from refkern.formats.tflite.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import counter_random
from refkern_kernels._arrays import Array

_PHILOX, _THREEFRY = 1, 2


def _generate_words(op: OpContext, count: int, seed: int, seed2: int, advance: int | None = None) -> Array:
    """At least `count` words from the node's stream, which then advances by `advance` counters."""
    first, counter_count = op.context.state.get(op.node, 0), -(-count // 4)
    op.context.state[op.node] = first + (counter_count if advance is None else advance)
    # The file has 64 bits, of which LiteRT keeps 32.
    seed, seed2 = np.array([seed, seed2], np.int64).astype(np.int32).tolist()
    stream = seed2 if seed or seed2 else op.node.index
    return counter_random.philox(seed % 2**64, first, counter_count, stream=stream % 2**64)


@register("RANDOM_UNIFORM", kind="random", category=OpCategory.RANDOM, kernel=counter_random.uniform)
def random_uniform(op: OpContext, shape: Array, *, seed: int = 0, seed2: int = 0) -> Array:
    """Numbers drawn uniformly from [0, 1)."""
    count = math.prod(sizes := read_shape(shape))
    return op.cast(counter_random.uniform(_generate_words(op, count, seed, seed2))[:count].reshape(sizes), np.float32)


@register(
    "RANDOM_STANDARD_NORMAL",
    kind="random",
    category=OpCategory.RANDOM,
    kernel=(counter_random.box_muller, counter_random.uniform),
)
def random_standard_normal(op: OpContext, shape: Array, *, seed: int = 0, seed2: int = 0) -> Array:
    """Numbers drawn from the normal distribution with mean 0 and variance 1."""
    count = math.prod(sizes := read_shape(shape))
    draws = counter_random.box_muller(counter_random.uniform(_generate_words(op, count, seed, seed2)))
    return op.cast(draws[:count].reshape(sizes), np.float32)


@register("MULTINOMIAL", kind="random", types="float32", category=OpCategory.RANDOM, kernel=counter_random.categorical)
def multinomial(op: OpContext, logits: Array, samples: Array, *, seed: int = 0, seed2: int = 0) -> Array:
    """For each row, classes drawn with the probabilities softmax(logits)."""
    batch, count = read_shape(np.array([len(logits), read_integer(samples)]))
    words = _generate_words(op, 2 * batch * count, seed, seed2, advance=batch * -(-count // 4) * 2048).astype(np.int64)
    u = ((words[::2] & 2**20 - 1) << 32 | words[1::2]) * 2.0**-52
    return counter_random.categorical(logits, u[: batch * count].reshape(batch, count)).astype(op.outputs[0].dtype)


@register(
    "STABLEHLO_RNG_BIT_GENERATOR", kind="exact", types="uint64", kernel=(counter_random.philox, counter_random.threefry)
)
def rng_bit_generator(op: OpContext, state: Array, *, algorithm: int = 0) -> tuple[Array, Array]:
    """The next state, and random bits. A state is a key, a counter, and for Philox optionally a stream id."""
    if algorithm not in (0, _PHILOX, _THREEFRY):
        raise NotImplementedError(f"algorithm {algorithm}")
    if state.shape != (2,) and (state.shape != (3,) or algorithm == _THREEFRY):
        raise ValueError(f"its state cannot have the shape {state.shape}")
    dtype, shape = np.dtype(op.outputs[1].dtype), op.outputs[1].stored_shape or ()
    limits.require_size(shape)
    key, first, stream = np.resize(state, 3).tolist()
    counter_count = -(-math.prod(shape) * dtype.itemsize // (8 if algorithm == _THREEFRY else 16))
    if algorithm == _THREEFRY:
        words = counter_random.threefry(key, first, counter_count)
    else:
        words = counter_random.philox(key, first, counter_count, stream=stream)
    next_state = np.array([key, (first + counter_count) % 2**64, stream][: len(state)], np.uint64)
    return next_state, words.view(dtype)[: math.prod(shape)].reshape(shape)
