"""Sub-byte packing of quantized values, and GGUF's block formats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array


def unpack_bits(packed: Array, bits: int, *, run: int = 1) -> Array:
    """The `bits`-wide fields of the bytes along the last axis, lowest first.

    Bytes are taken `run` at a time: first the lowest field of each, then the next field of each, and so on.

    >>> unpack_bits(np.uint8([0x21, 0x43]), 4).tolist(), unpack_bits(np.uint8([0x21, 0x43]), 4, run=2).tolist()
    ([1, 2, 3, 4], [1, 3, 2, 4])
    """
    if bits not in (1, 2, 4, 8):
        raise NotImplementedError(f"packing in {bits} bits")
    *rows, count = packed.shape
    fields_by_byte = (np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1).astype(np.int16)
    fields = fields_by_byte.take(packed.reshape(*rows, count // run, run), axis=0)
    return fields.swapaxes(-1, -2).reshape(*rows, count * 8 // bits)


@dataclass(frozen=True)
class BlockFormat:
    """A block's fields, and how they give (quantized values, scales) or (quantized values, scales, offsets)."""

    fields: list[tuple[str, str, int]]
    parts: Callable[..., tuple[Array, ...]]


def decode_blocks(payload: Array, layout: BlockFormat) -> Array:
    """The float32 values [blocks, elements] of consecutive blocks.

        y = scale * q + offset

    Several scales or offsets in a block each apply to an equal group of its values. Each operation rounds to float32.

    >>> block = np.concatenate([np.float16([0.5]).view(np.uint8), np.arange(32, dtype=np.uint8)])
    >>> decode_blocks(block, GGUF["q8_0"])[0, :3]
    array([0. , 0.5, 1. ], dtype=float32)
    """
    record = np.dtype([(name, kind, (count,)) for name, kind, count in layout.fields])
    if payload.ndim != 1 or len(payload) % record.itemsize:
        raise ValueError(f"payload has shape {payload.shape}, expected a vector of {record.itemsize}-byte blocks")
    blocks = np.ascontiguousarray(payload).view(record)
    fields = {name: blocks[name].astype(np.float32) if "f" in kind else blocks[name] for name, kind, _ in layout.fields}
    quantized, *factors = (part.astype(np.float32) for part in layout.parts(**fields))
    scales, *offsets = (factor.repeat(quantized.shape[1] // factor.shape[1], axis=1) for factor in factors)
    return scales * quantized + offsets[0] if offsets else scales * quantized


def _combine_bit_planes(low: Array, low_run: int, high: Array, high_bits: int, high_run: int) -> Array:
    """Quantized values whose lowest four bits are stored apart from the others."""
    return unpack_bits(low, 4, run=low_run) + 16 * unpack_bits(high, high_bits, run=high_run)


def _decode_six_bit_scales(d: Array, m: Array, s: Array) -> tuple[Array, Array]:
    """Eight scales and eight minima in 12 bytes. The last four of each use the spare bits of the first four."""
    first, last = s[:, :8] & 63, unpack_bits(s[:, 8:], 4, run=4) + 16 * (s[:, :8] >> 6)
    return d * np.hstack([first[:, :4], last[:, :4]]), -m * np.hstack([first[:, 4:], last[:, 4:]])


def _decode_trits(packed: Array, count: int) -> Array:
    """Each byte is a fraction of 256, whose first digits in base 3 are the quantized values."""
    return np.hstack([(packed * np.uint8(3**digit)).astype(np.int16) * 3 >> 8 for digit in range(count)])


def _decode_half_e4m3(s: Array) -> Array:
    exponent, fraction = (s >> 3 & 15).astype(np.int32), (s & 7) / 8
    return np.where(s == 127, 0, np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1) - 8))


def _declare_byte_fields(**counts: int) -> list[tuple[str, str, int]]:
    return [(name, "u1", count) for name, count in counts.items()]


_D, _M = ("d", "<f2", 1), ("m", "<f2", 1)
_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_TWICE_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_LAYOUTS: dict[str, tuple[Any, Any]] = {
    "q1_0": ([_D, *_declare_byte_fields(q=16)], lambda d, q: (2 * unpack_bits(q, 1) - 1, d)),
    "q2_0": ([_D, *_declare_byte_fields(q=16)], lambda d, q: (unpack_bits(q, 2) - 1, d)),
    "q4_0": ([_D, *_declare_byte_fields(q=16)], lambda d, q: (unpack_bits(q, 4, run=16) - 8, d)),
    "q4_1": ([_D, _M, *_declare_byte_fields(q=16)], lambda d, m, q: (unpack_bits(q, 4, run=16), d, m)),
    "q5_0": ([_D, *_declare_byte_fields(h=4, q=16)], lambda d, h, q: (_combine_bit_planes(q, 16, h, 1, 1) - 16, d)),
    "q5_1": (
        [_D, _M, *_declare_byte_fields(h=4, q=16)],
        lambda d, m, h, q: (_combine_bit_planes(q, 16, h, 1, 1), d, m),
    ),
    "q8_0": ([_D, ("q", "i1", 32)], lambda d, q: (q, d)),
    "q8_1": ([_D, ("total", "<f2", 1), ("q", "i1", 32)], lambda d, total, q: (q, d)),
    "q2_k": (
        [*_declare_byte_fields(s=16, q=64), _D, _M],
        lambda s, q, d, m: (unpack_bits(q, 2, run=32), d * (s & 15), -m * (s >> 4)),
    ),
    "q3_k": (
        [*_declare_byte_fields(h=32, q=64, s=8, t=4), _D],
        lambda h, q, s, t, d: (
            unpack_bits(q, 2, run=32) + 4 * unpack_bits(h, 1, run=32) - 4,
            d * (_combine_bit_planes(s, 8, t, 2, 4) - 32),
        ),
    ),
    "q4_k": (
        [_D, _M, *_declare_byte_fields(s=12, q=128)],
        lambda d, m, s, q: (unpack_bits(q, 4, run=32), *_decode_six_bit_scales(d, m, s)),
    ),
    "q5_k": (
        [_D, _M, *_declare_byte_fields(s=12, h=32, q=128)],
        lambda d, m, s, h, q: (_combine_bit_planes(q, 32, h, 1, 32), *_decode_six_bit_scales(d, m, s)),
    ),
    "q6_k": (
        [*_declare_byte_fields(q=128, h=64), ("s", "i1", 16), _D],
        lambda q, h, s, d: (_combine_bit_planes(q, 64, h, 2, 32) - 32, d * s),
    ),
    "q8_k": ([("d", "<f4", 1), ("q", "i1", 256), ("totals", "<i2", 16)], lambda d, q, totals: (q, d)),
    "iq4_nl": ([_D, *_declare_byte_fields(q=16)], lambda d, q: (_IQ4[unpack_bits(q, 4, run=16)], d)),
    "iq4_xs": (
        [_D, *_declare_byte_fields(t=2, s=4, q=128)],
        lambda d, t, s, q: (_IQ4[unpack_bits(q, 4, run=16)], d * (_combine_bit_planes(s, 1, t, 2, 1) - 32)),
    ),
    "tq1_0": (
        [*_declare_byte_fields(a=32, b=16, c=4), _D],
        lambda a, b, c, d: (np.hstack([_decode_trits(a, 5), _decode_trits(b, 5), _decode_trits(c, 4)]) - 1, d),
    ),
    "tq2_0": ([*_declare_byte_fields(q=64), _D], lambda q, d: (unpack_bits(q, 2, run=32) - 1, d)),
    "mxfp4": (
        _declare_byte_fields(e=1, q=16),
        lambda e, q: (_TWICE_E2M1[unpack_bits(q, 4, run=16)], 2.0 ** (e - 128.0)),
    ),
    "nvfp4": (
        _declare_byte_fields(s=4, q=32),
        lambda s, q: (_TWICE_E2M1[unpack_bits(q, 4, run=8)], _decode_half_e4m3(s)),
    ),
}
# Fields are d (scale), m (minimum), s and t (the low and high bits of finer scales), q and h (those of the values).
GGUF = {name: BlockFormat(*layout) for name, layout in _LAYOUTS.items()}
