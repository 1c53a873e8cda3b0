"""Random numbers. The standard names no generator, so runtimes agree on the distribution only."""

import zlib
from collections.abc import Sequence

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.tensors import get_dtype
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array
from refkern_kernels.counter_random import categorical

Shape = Sequence[int]


def _get_generator(op: OpContext, seed: float | None) -> np.random.Generator:
    """The node's generator. Its state persists between runs, and its seed is the same at every load."""
    if op.node not in op.context.state:
        key = repr(op.node.outputs if seed is None else seed)
        op.context.state[op.node] = np.random.default_rng(zlib.crc32(key.encode()))
    return op.context.state[op.node]


@register("RandomNormal", kind="random", category=OpCategory.RANDOM)
def random_normal(
    op: OpContext, *, shape: Shape, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    """Samples from a normal distribution."""
    limits.require_size(shape)
    return op.cast(mean + scale * _get_generator(op, seed).standard_normal(shape), get_dtype(dtype))


@register("RandomNormalLike", kind="random", category=OpCategory.RANDOM)
def random_normal_like(
    op: OpContext, x: Array, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    """Samples from a normal distribution, in the shape of x."""
    return op.cast(mean + scale * _get_generator(op, seed).standard_normal(x.shape), _get_output_dtype(dtype, x))


@register("RandomUniform", kind="random", category=OpCategory.RANDOM)
def random_uniform(
    op: OpContext, *, shape: Shape, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Array:
    """Samples from the uniform distribution between low and high."""
    limits.require_size(shape)
    return op.cast(_get_generator(op, seed).uniform(low, high, shape), get_dtype(dtype))


@register("RandomUniformLike", kind="random", category=OpCategory.RANDOM)
def random_uniform_like(
    op: OpContext, x: Array, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Array:
    """Samples from the uniform distribution between low and high, in the shape of x."""
    return op.cast(_get_generator(op, seed).uniform(low, high, x.shape), _get_output_dtype(dtype, x))


@register("Bernoulli", kind="random", since=15, category=OpCategory.RANDOM)
def bernoulli(op: OpContext, probability: Array, *, dtype: int = 0, seed: float | None = None) -> Array:
    """1 with each element's probability, and otherwise 0."""
    return op.cast(
        _get_generator(op, seed).random(probability.shape) < probability.astype(np.float64),
        _get_output_dtype(dtype, probability),
    )


@register("Multinomial", kind="random", since=7, category=OpCategory.RANDOM, kernel=categorical)
def multinomial(
    op: OpContext, logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Array:
    """For each row, class indices drawn with the probabilities softmax(logits)."""
    limits.require_size(shape := (len(logits), sample_size))
    return categorical(logits, _get_generator(op, seed).random(shape)).astype(get_dtype(dtype))


def _get_output_dtype(dtype: int, like: Array) -> np.dtype:
    return get_dtype(dtype) if dtype else like.dtype
