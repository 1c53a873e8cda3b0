"""Random numbers as a function of a key and a counter (Salmon et al., Parallel Random Numbers, 2011)."""

import numpy as np

from refkern_kernels._arrays import Array

_WORD_MASK = 2**32 - 1


def _build_counters(first: int, count: int) -> tuple[Array, Array]:
    counters = np.uint64(first) + np.arange(count, dtype=np.uint64)
    return counters & _WORD_MASK, counters >> 32


def philox(key: int, first: int, count: int, *, stream: int) -> Array:
    """Philox 4x32-10: four uint32 for each of `count` counters. Key, first counter and stream have 64 bits each.

    >>> hex(philox(0, 0, 1, stream=0)[0])
    '0x6627e8d5'
    """
    (a, b), (c, d) = _build_counters(first, count), _build_counters(stream, 1)
    for round_index in range(10):
        low_key, high_key = key + round_index * 0x9E3779B9, (key >> 32) + round_index * 0xBB67AE85
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (q >> 32) ^ b ^ (low_key & _WORD_MASK),
            q & _WORD_MASK,
            (p >> 32) ^ d ^ (high_key & _WORD_MASK),
            p & _WORD_MASK,
        )
    return np.stack([a, b, c, d], axis=1).astype(np.uint32).ravel()


def threefry(key: int, first: int, count: int) -> Array:
    """Threefry 2x32-20: two uint32 for each of `count` counters. Key and first counter have 64 bits each.

    >>> hex(threefry(0, 0, 1)[0])
    '0x6b200159'
    """
    keys = np.array([key & _WORD_MASK, key >> 32, (key ^ key >> 32 ^ 0x1BD11BDA) & _WORD_MASK], np.uint32)
    a, b = (half.astype(np.uint32) + k for half, k in zip(_build_counters(first, count), keys))
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = a + b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return np.stack([a, b], axis=1).ravel()


def uniform(words: Array) -> Array:
    """A number in [0, 1) from the low 23 bits of each uint32.

    >>> uniform(np.uint32([1 << 22]))
    array([0.5])
    """
    return (words & 2**23 - 1) * 2.0**-23


def box_muller(u: Array) -> Array:
    """Two standard normal numbers from each pair of uniform ones. The floor of 1e-7 is TensorFlow's.

    >>> box_muller(np.array([np.exp(-2), 0.0]))
    array([0., 2.])
    """
    radius, angle = np.sqrt(-2 * np.log(np.maximum(u[::2], 1e-7))), 2 * np.pi * u[1::2]
    return np.stack([radius * np.sin(angle), radius * np.cos(angle)], axis=1).ravel()


def categorical(logits: Array, u: Array) -> Array:
    """The class that each uniform number in u [batch, samples] selects. A non-finite logit has probability 0.

    >>> categorical(np.array([[0.0, -np.inf, 0.0]]), np.array([[0.4, 0.6]]))
    array([[0, 2]])
    """
    logits = np.where(np.isfinite(logits), logits.astype(np.float64), -np.inf)
    totals = np.exp(logits - logits.max(axis=1, keepdims=True, initial=-1e300)).cumsum(axis=1)
    classes = [np.searchsorted(row, draws * row[-1], side="right") for row, draws in zip(totals, u)]
    return np.array(classes, np.int64).reshape(u.shape)
