"""Embeddings, sparse constants and hashed text."""

import math
from dataclasses import replace

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tflite.buffers import encode_strings
from refkern.formats.tflite.operands import read_shape
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.quantized import dequantize_blocks
from refkern.ir.traits import OpCategory
from refkern_kernels import hashing
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.indexing import gather
from refkern_kernels.segments import segment_sum

_SUM, _MEAN, _SQRTN = range(3)
_SPARSE, _DENSE = 1, 2


@register("DENSIFY", kind="exact", category=OpCategory.DEQUANTIZE)
def densify(op: OpContext, x: Array) -> Array:
    """A sparse constant with its zeros filled in."""
    return x  # The reader has done that, for every op that takes a sparse operand.


@register("EMBEDDING_LOOKUP", kind="exact", types="int32", category=OpCategory.GATHER, kernel=np.take)
def embedding_lookup(op: OpContext, ids: Array, table: Array) -> Array:
    """The rows of a table at the given ids, dequantized if the output is float."""
    rows, dtype = gather(table, ids, axis=0), np.dtype(op.outputs[0].dtype)
    if is_float(table.dtype) or not is_float(dtype):
        return rows
    if (quantization := op.inputs[1].quantization) is None:
        raise ValueError("the table has an integer type but no scale")
    if quantization.block_shape:
        scale, zero_point = (
            part.take(ids // quantization.block_shape[0], 0, mode="clip")
            for part in (quantization.scale, quantization.zero_point)
        )
        quantization = replace(
            quantization, scale=scale, zero_point=zero_point, block_shape=(1, *quantization.block_shape[1:])
        )
        return dequantize_blocks(op, quantization, rows)
    if rows.dtype == np.uint8 and not quantization.zero_point.any():  # How the first hybrid models stored int8.
        rows = rows.view(np.int8)
    if quantization.block_size or quantization.axis == 0:
        scale, zero_point = (
            part[ids] if part.size > 1 else part for part in (quantization.scale, quantization.zero_point)
        )
        quantization = replace(quantization, scale=scale, zero_point=zero_point)
    return op.cast(quantization.dequantize(rows), dtype) if rows.size else op.cast(rows, dtype)


@register("EMBEDDING_LOOKUP_SPARSE", types="int32", kernel=segment_sum)
def embedding_lookup_sparse(
    op: OpContext, ids: Array, indices: Array, dense_shape: Array, weights: Array, table: Array, *, combiner: int = _SUM
) -> Array:
    """Weighted sums of a table's rows, one per bag of ids, optionally divided by the weights' sum or their norm."""
    if combiner not in (_SUM, _MEAN, _SQRTN):
        raise NotImplementedError(f"combiner {combiner}")
    if ids.ndim != 1 or weights.shape != ids.shape:
        raise ValueError(f"expected one weight per id, got weights {list(weights.shape)} and ids {list(ids.shape)}")
    shape = read_shape(dense_shape[:-1])
    limits.require_size([len(ids), *table.shape[1:]])
    limits.require_size([*shape, *table.shape[1:]])
    bags = np.ravel_multi_index(tuple(indices.T[:-1]), shape) if shape else np.zeros_like(ids)
    count, weights = math.prod(shape), weights[:, None]
    sums = segment_sum(weights * gather(table.reshape(len(table), -1), ids, axis=0), bags, count=count)
    if combiner != _SUM:
        totals = segment_sum(weights if combiner == _MEAN else weights * weights, bags, count=count)
        is_filled = np.bincount(bags, minlength=count)[:, None] > 0
        sums = sums / np.where(is_filled, totals if combiner == _MEAN else np.sqrt(totals), 1)
    return sums.reshape(*shape, *table.shape[1:])


@register("HASHTABLE_LOOKUP", kind="exact", types="int32", kernel=np.searchsorted)
def hashtable_lookup(op: OpContext, queries: Array, keys: Array, values: Array) -> tuple[Array, Array]:
    """The row of `values` for each queried key, or zeros, and whether the key was found."""
    if len(keys) != len(values) or (keys[1:] < keys[:-1]).any():
        raise ValueError("expected one row of values per key, and the keys in ascending order")
    indices = np.searchsorted(keys, queries).clip(max=len(keys) - 1)
    found, rows = keys[indices] == queries, gather(values, indices, axis=0)
    rows[~found] = b"" if values.dtype == object else 0
    return rows, found.astype(np.uint8)


@register("LSH_PROJECTION", kind="exact", types="float32", kernel=hashing.sign_projection)
def lsh_projection(op: OpContext, seeds: Array, items: Array, weights: Array | None = None, *, type: int = 0) -> Array:
    """One bit per seed from the hashes of the items. The sparse type turns each row of bits into a bucket number."""
    if type not in (_SPARSE, _DENSE) or items.dtype == object:
        raise NotImplementedError(f"projection type {type} of {op.inputs[1].type_name}")
    rows, width = seeds.shape
    limits.require_size([seeds.size, items.nbytes])
    stored = items.astype(op.inputs[1].dtype)  # The hash sees bytes, whatever the run's precision.
    weights = np.ones(len(items)) if weights is None else weights
    bits = hashing.sign_projection(seeds.astype(np.float32), stored, weights)
    if type == _DENSE:
        return bits.ravel().astype(np.int32)
    return (bits @ (1 << np.arange(width)[::-1]) + (np.arange(rows) << width)).astype(np.int32)


@register("SKIP_GRAM", kind="exact", types="string", kernel=hashing.skip_grams)
def skip_gram(
    op: OpContext, text: Array, *, ngram_size: int, max_skip_size: int = 0, include_all_ngrams: bool = False
) -> Array:
    """The n-grams of a sentence's words, with some words skipped. A sentence of fewer than n words has none."""
    words = encode_strings(text).flat[0].split()
    if not 0 < ngram_size <= len(words):
        return np.array([], object)
    combination_count = min(max_skip_size + 1, len(words)) ** min(ngram_size - 1, 64)
    limits.require_size([len(words), combination_count, 64])  # A string needs far more memory than a number.
    grams = hashing.skip_grams(words, size=ngram_size, max_skip=max_skip_size, shorter_too=include_all_ngrams)
    return np.array(grams, object)
