"""Hashes of text and bytes, and the n-grams that are fed to them."""

from collections.abc import Iterator, Sequence

import numpy as np

from refkern_kernels._arrays import Array

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def fingerprint(keys: Array) -> Array:
    """FarmHash's Fingerprint64 of each row of bytes in `keys` [count, length], as uint64.

    >>> hex(fingerprint(np.zeros((1, 0), np.uint8))[0])
    '0x9ae16a3b2f90404f'
    """
    count, n = keys.shape

    def read_word(offset: int, size: int = 8) -> Array:
        return keys[:, offset % n : offset % n + size].copy().view(f"<u{size}")[:, 0].astype(np.uint64)

    factor = _K2 + 2 * n
    if n == 0:
        return np.full(count, _K2, np.uint64)
    if n < 4:
        return (
            _shift_mix((read_word(0, 1) + (read_word(n // 2, 1) << 8)) * _K2 ^ (n + (read_word(-1, 1) << 2)) * _K0)
            * _K2
        )
    if n < 8:
        return _mix_pair(n + (read_word(0, 4) << 3), read_word(-4, 4), factor)
    if n <= 16:
        head, tail = read_word(0) + _K2, read_word(-8)
        return _mix_pair(_rotate_right(tail, 37) * factor + head, (_rotate_right(head, 25) + tail) * factor, factor)
    if n > 64:
        starts = [*range(0, (n - 1) // 64 * 64, 64), n - 64]
        return _hash_long_input([[read_word(start + 8 * i) for i in range(8)] for start in starts], n)

    def absorb(a: Array, b: Array, c: Array, d: Array, salt: Array | int) -> tuple[Array, Array]:
        total = _rotate_right(a + b, 43) + _rotate_right(c, 30) + d
        return total, _mix_pair(total, a + _rotate_right(b + salt, 18) + c, factor)

    first = read_word(0) * (_K1 if n <= 32 else _K2)
    total, mixed = absorb(first, read_word(8), read_word(-8) * factor, read_word(-16) * _K2, _K2)
    if n <= 32:
        return mixed
    return absorb(
        read_word(16) * factor,
        read_word(24),
        (total + read_word(-32)) * factor,
        (mixed + read_word(-24)) * factor,
        first,
    )[1]


def _rotate_right(x: Array, bits: int) -> Array:
    return x >> bits | x << 64 - bits


def _shift_mix(x: Array) -> Array:
    return x ^ x >> 47


def _mix_pair(u: Array, v: Array, factor: Array | int) -> Array:
    return _shift_mix((v ^ _shift_mix((u ^ v) * factor)) * factor) * factor


def _hash_long_input(blocks: list[list[Array]], n: int) -> Array:
    """Mix blocks of eight words into seven words of state. The last block has constants of its own."""

    def hash_weak(words: list[Array], a: Array, b: Array) -> tuple[Array, Array]:
        middle = a + words[0] + words[1] + words[2]
        return middle + words[3], _rotate_right(b + a + words[0] + words[3], 21) + _rotate_right(
            middle, 44
        ) + a + words[0]

    zero, factor, weight = np.zeros_like(blocks[0][0]), np.array([_K1], np.uint64), 1
    x, y, v, w = (zero + 81) * _K2 + blocks[0][0], (zero + 81) * _K1 + 113, (zero, zero), (zero, zero)
    z = _shift_mix(y * _K2 + 113) * _K2
    for block in blocks:
        if block is blocks[-1]:
            factor, weight, rest = _K1 + ((z & 255) << 1), 9, w[0] + (n - 1) % 64
            v, w = (v[0] + rest, v[1]), (v[0] + 2 * rest, w[1])
        x = _rotate_right(x + y + v[0] + block[1], 37) * factor ^ w[1] * weight
        y = _rotate_right(y + v[1] + block[6], 42) * factor + v[0] * weight + block[5]
        z = _rotate_right(z + w[0], 33) * factor
        v, w = hash_weak(block[:4], v[1] * factor, x + w[0]), hash_weak(block[4:], z + w[1], y + block[2])
        x, z = z, x
    return _mix_pair(_mix_pair(v[0], w[0], factor) + _shift_mix(y) * _K0 + z, _mix_pair(v[1], w[1], factor) + x, factor)


def sign_projection(seeds: Array, items: Array, weights: Array) -> Array:
    """One locality-sensitive bit per seed.

        y[s] = sum over i of weights[i] * fingerprint(bytes of seeds[s], bytes of items[i]) > 0

    The fingerprints count as signed integers.

    >>> sign_projection(np.float32([0.5, 2.0]), np.int32([[7]]), np.zeros(1))
    array([False, False])
    """
    heads = np.repeat(seeds.ravel(), len(items)).view(np.uint8).reshape(-1, seeds.itemsize)
    tails = np.ascontiguousarray(items).reshape(len(items), -1).view(np.uint8)
    hashes = fingerprint(np.hstack([heads, np.tile(tails, (seeds.size, 1))])).view(np.int64)
    return hashes.reshape(*seeds.shape, len(items)) @ weights.astype(np.float64) > 0


def skip_grams(words: Sequence[bytes], *, size: int, max_skip: int, shorter_too: bool) -> list[bytes]:
    """Every sequence of `size` words with up to `max_skip` skipped between neighbours. Each comes after its extensions.

    >>> skip_grams(b"a b c".split(), size=2, max_skip=1, shorter_too=True)
    [b'a b', b'a c', b'a', b'b c', b'b', b'c']
    """

    def extend(gram: bytes, last: int, length: int) -> Iterator[bytes]:
        for next_index in range(last + 1, min(last + max_skip + 2, len(words))) if length < size else ():
            yield from extend(gram + b" " + words[next_index], next_index, length + 1)
        if shorter_too or length == size:
            yield gram

    return [gram for first, read_word in enumerate(words) for gram in extend(read_word, first, 1)]
