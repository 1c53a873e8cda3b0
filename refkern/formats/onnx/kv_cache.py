"""The KV caches of ONNX Runtime's attention ops, [batch, heads, capacity, features]: growing, windowed or quantized."""

from dataclasses import dataclass

import numpy as np

from refkern import limits
from refkern.formats.onnx.operands import get_choice
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import slack
from refkern_kernels.layout import pad
from refkern_kernels.packed import unpack_bits


def append_to_cache(past: Array | None, new: Array, starts: Array, capacity: int) -> Array:
    """For each batch item, its first `starts` past positions, then its new ones, then zeros."""
    past_length, max_past_length = 0 if past is None else past.shape[2], capacity - new.shape[2]
    if starts.min(initial=0) < 0 or starts.max(initial=0) > min(past_length, max_past_length):
        raise ValueError(
            f"past lengths {starts.tolist()} are out of range for a cache of {past_length} that grows to {capacity}"
        )
    limits.require_size((*new.shape[:2], capacity, new.shape[3]))
    items = (new[b] if past is None else np.concatenate([past[b, :, :n], new[b]], 1) for b, n in enumerate(starts))
    return _stack_padded(list(items), capacity)


def count_resident_positions(lengths: Array, capacity: int, window_size: int) -> Array:
    """How many of its `lengths` positions a windowed cache holds. A full one evicts all that are outside the window."""
    if not 0 < window_size <= capacity:
        raise ValueError(
            f"local_window_size is {window_size}, expected 1 to {capacity} (the length of past_key) "
            "with sliding_window_cache"
        )
    eviction_size = capacity - window_size + 1
    return lengths + eviction_size * (np.minimum(capacity - lengths, 0) // eviction_size)


def evict_positions(cache: Array, ends: Array, resident_counts: Array, capacity: int) -> Array:
    """For each batch item, the `resident_counts` positions before its end, then zeros."""
    return _stack_padded([item[:, end - n : end] for item, end, n in zip(cache, ends, resident_counts)], capacity)


def _stack_padded(items: list[Array], capacity: int) -> Array:
    return np.stack([pad(item, [(0, 0), (0, capacity - item.shape[1]), (0, 0)]) for item in items])


@dataclass(frozen=True)
class CacheEncoding:
    """Floats, or with a `scale` int8 values or pairs of 4-bit values with a zero point of 8."""

    scale: Array | None = None
    bits: int = 0

    @classmethod
    def parse(cls, quant_type: str, scale: Array | None, bits: int, past: Array | None, heads: int) -> CacheEncoding:
        if quant_type == "NONE":
            if bits:
                raise ValueError(f"kv_cache_bit_width is {bits}, expected 0 for a cache that is not quantized")
            return cls()
        scale_heads = get_choice("quantization type", quant_type, {"PER_TENSOR": 1, "PER_CHANNEL": heads})
        if scale is None or past is None:
            raise ValueError("a quantized cache requires k_scale, v_scale, past_key and past_value")
        if (bits, past.dtype) not in ((8, np.int8), (4, np.uint8)):
            raise NotImplementedError(f"a {past.dtype} cache with kv_cache_bit_width {bits}")
        return cls(scale.reshape(scale_heads, 1, -1), bits)

    @property
    def zero_point(self) -> int:
        return 8 if self.bits == 4 else 0

    def quantize(self, x: Array) -> Array:
        if self.scale is None:
            return x
        scaled = x / np.where(self.scale == 0, 1.0, self.scale)
        scaled = slack(scaled, lambda: scaled)  # A runtime may multiply by the rounded reciprocal.
        return np.rint(scaled).clip(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1) + self.zero_point

    def dequantize(self, cache: Array) -> Array:
        return cache if self.scale is None else (cache - self.zero_point) * self.scale

    def unpack(self, past: Array | None) -> Array | None:
        return unpack_bits(past, 4) if self.bits == 4 and past is not None else past

    def pack(self, cache: Array) -> Array:
        if self.scale is None:
            return cache
        packed = cache[..., ::2] + 16 * cache[..., 1::2] if self.bits == 4 else cache
        if isinstance(packed, np.ndarray):  # A `Bounded` keeps its error of 1 wherever a tie could round either way.
            return packed.astype(np.uint8 if self.bits == 4 else np.int8)
        return packed
