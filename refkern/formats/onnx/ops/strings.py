"""Text. A string tensor is an array of Python strings."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.ops import register
from refkern_kernels._arrays import Array

# What RE2, whose syntax the standard names, reads differently from Python: classes by name, and quoting.
_RE2_ONLY = re.compile(r"\[:\^?[a-z]+:\]|(?<!\\)(?:\\\\)*\\[pPQCz]")


@register("StringConcat", kind="exact", since=20)
def string_concat(op: OpContext, a: Array, b: Array) -> Array:
    """Each string of a followed by that of b, with broadcasting."""
    length = sum(sum(map(len, x.flat)) // max(x.size, 1) for x in (a, b))  # Strings too can double in a loop.
    limits.require_size([*np.broadcast_shapes(a.shape, b.shape), length])
    return np.asarray(a + b, object)


def _is_valid_split(op: OpContext, outputs: Sequence[Array], x: Array, **attributes: Any) -> bool:
    """The standard does not specify whether an empty string splits into one empty substring or none."""
    substrings, counts = string_split(op, x, **attributes)
    return np.array_equal(outputs[0], substrings) and np.array_equal(outputs[1], counts * (x != ""))


@register("StringSplit", kind="exact", since=20, tie=_is_valid_split)
def string_split(op: OpContext, x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    """The substrings of each string along a new last axis, padded with empty strings, and their count."""
    rows = [text.split(delimiter, maxsplit) if delimiter else text.strip().split(None, maxsplit) for text in x.flat]
    width = max(map(len, rows), default=0)
    substrings = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return substrings.reshape(*x.shape, width), np.array([len(row) for row in rows], np.int64).reshape(x.shape)


@register("RegexFullMatch", kind="exact", since=20)
def regex_full_match(op: OpContext, x: Array, *, pattern: str) -> Array:
    """Whether each whole string matches the regular expression."""
    if match := _RE2_ONLY.search(pattern):
        raise NotImplementedError(f"{match[0]} in a pattern")
    # In RE2, \d, \w and \s are ASCII only.
    matches = re.compile(pattern, re.ASCII).fullmatch
    return np.array([matches(text) is not None for text in x.flat], bool).reshape(x.shape)


@register("StringNormalizer", kind="exact", since=10)
def string_normalizer(
    op: OpContext,
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """The strings without the stop words, then in lower or upper case. If none is left, one empty string."""
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ValueError(f"its input has shape {x.shape}, expected [C] or [1, C]")
    if locale.startswith(("tr", "az", "lt")):  # These have case rules of their own.
        raise NotImplementedError(f"locale {locale}")
    folding = "NONE" if is_case_sensitive else "LOWER"
    stopword_set = {_change_case(word, folding) for word in stopwords}
    kept = [
        _change_case(text, case_change_action) for text in x.flat if _change_case(text, folding) not in stopword_set
    ]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


def _change_case(text: str, action: str) -> str:
    """Character by character, as a C locale does it, so that ß does not become SS."""
    if action == "NONE":
        return text
    if action not in ("LOWER", "UPPER"):
        raise NotImplementedError(f"case_change_action {action}")
    change = str.lower if action == "LOWER" else str.upper
    return "".join(changed if len(changed := change(character)) == 1 else character for character in text)


@register("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    op: OpContext,
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    """How often each n-gram of a pool occurs in each row (TF), whether it does (IDF), or the count weighted (TFIDF)."""
    if mode not in ("TF", "IDF", "TFIDF"):
        raise NotImplementedError(f"mode {mode}")
    columns = op.memoize(
        "ngram_columns",
        lambda: dict(zip(_parse_ngram_pool(pool_int64s or pool_strings, ngram_counts), ngram_indexes, strict=True)),
    )
    rows, width = np.atleast_2d(x).tolist(), max(ngram_indexes) + 1
    limits.require_size((len(rows), width))
    max_length = min(max_gram_length, len(ngram_counts))  # The pool has no longer ones.
    limits.require_size((x.size, max_length, min(max_skip_count, x.shape[-1]) + 1, 16))  # The work below, in Python.
    counts = np.zeros((len(rows), width), np.float32)
    for tokens, row_counts in zip(rows, counts):
        for n in range(max(min_gram_length, 1), min(max_length, len(tokens)) + 1):
            for stride in range(1, min(max_skip_count, len(tokens)) + 2 if n > 1 else 2):
                ngrams = zip(*(tokens[i * stride :] for i in range(n)))
                np.add.at(row_counts, [columns[ngram] for ngram in ngrams if ngram in columns], 1)
    scale = np.ones(width)
    if weights and mode != "TF":
        scale[ngram_indexes] = weights
    y = (counts.clip(max=1) if mode == "IDF" else counts) * scale
    return op.cast(y.reshape(*x.shape[:-1], width), np.float32)


def _parse_ngram_pool(pool: Sequence[Any], starts: Sequence[int]) -> list[tuple[Any, ...]]:
    """The pool holds every 1-gram, then every 2-gram, and so on, from these starts."""
    if not all(0 <= start <= len(pool) for start in starts):
        raise ValueError(f"ngram_counts {list(starts)} are out of range for a pool of length {len(pool)}")
    sections = enumerate(zip(starts, [*starts[1:], len(pool)]), 1)
    return [tuple(pool[i : i + n]) for n, (start, end) in sections for i in range(start, end, n)]
