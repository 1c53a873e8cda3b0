"""The random choices for one test case, and the generators that turn them into a model."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from refkern_kernels._arrays import Array, get_integer_range

Dimensions = tuple[int, ...]
Case = tuple[bytes, dict[str, Array]]  # A model, and the values of its inputs.
Domain = Literal["any", "positive", "nonzero", "at_least_one", "unit", "exponent"]
DISTRIBUTIONS = ("normal", "ties", "wide", "offset")


class CaseSampler:
    """Samples case `index` of an op and dtype. It depends only on these and the seed, so cases are independent."""

    def __init__(self, op: str, dtype: str, index: int, seed: int) -> None:
        self.op, self.dtype, self.index = op, dtype, index
        entropy = zlib.crc32(f"{op} {dtype} {seed}".encode())
        self.random = np.random.default_rng([entropy, index])
        # Each group of four cases has every distribution, shuffled so that none correlates with `cycle`.
        group, offset = divmod(index, len(DISTRIBUTIONS))
        permutation = np.random.default_rng([entropy, group, 1]).permutation(len(DISTRIBUTIONS))
        self.distribution = DISTRIBUTIONS[permutation[offset]]

    def choose(self, *options: Any) -> Any:
        return options[self.random.integers(len(options))]

    def cycle(self, *options: Any) -> Any:
        """Select by the case index, for the edge cases that every seed must cover."""
        return options[self.index % len(options)]

    def sample_bool(self) -> bool:
        return self.choose(False, True)

    def sample_int(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high, endpoint=True))

    def sample_ints(self, count: int, low: int, high: int) -> list[int]:
        return [self.sample_int(low, high) for _ in range(count)]

    def sample_channel_count(self) -> int:
        """Mostly just off a SIMD width, so that a kernel's main loop and its tail both run."""
        return self.choose(2, 3, 5, 7, 9, 16, 17, 31, 33, 67)

    def sample_shape(self, rank: int = 0) -> Dimensions:
        return *self.sample_ints((rank or self.sample_int(2, 4)) - 1, 1, 5), self.sample_channel_count()

    def sample_axis(self, rank: int) -> int:
        return self.sample_int(-rank, rank - 1)

    def sample_axes(self, rank: int) -> list[int]:
        """Distinct axes in random order, each counted from either end."""
        axes = self.random.permutation(rank)[: self.sample_int(1, rank)]
        return [int(axis) - rank * self.sample_bool() for axis in axes]

    def sample_slices(self, rank: int) -> list[list[int]]:
        """Starts, ends and steps for axes of 6 or 7 elements, including negative and out-of-range ones."""
        steps = [self.choose(1, 1, 2, -1, -3) for _ in range(rank)]
        ends = [[self.choose(0, 1, -5, -99), self.choose(4, -1, 99)][:: np.sign(step)] for step in steps]
        return [*np.transpose(ends).tolist(), steps]

    def sample_broadcast_shape(self, shape: Dimensions) -> Dimensions:
        """The shape of a second operand: one element, one per channel, the same, or with some axes of size 1."""
        partial_shape = tuple(self.choose(1, size) for size in shape)
        return self.cycle((1,) * self.sample_int(1, len(shape)), shape[-1:], partial_shape, shape, (), (*shape[:-1], 1))

    def sample_operand_shapes(self) -> list[Dimensions]:
        shape = self.sample_shape()
        return [shape, self.sample_broadcast_shape(shape)][:: self.choose(1, -1)]

    def sample_values(self, *shape: int, dtype: str = "", max_magnitude: float = 1e6) -> Array:
        """Floats are normal, multiples of 0.5, log-uniform up to `max_magnitude`, or clustered far from zero."""
        dtype = dtype or self.dtype
        if dtype == "bool":
            return np.asarray(self.random.random(shape) < 0.5)
        if np.dtype(dtype).kind in "iu":
            limit = 4 if self.distribution == "ties" else 2**15
            low, high = get_integer_range(np.dtype(dtype)) if np.dtype(dtype).itemsize < 4 else (-limit, limit)
            return self.sample_integers(low, high, *shape, dtype=dtype)
        x = self.random.standard_normal(shape) * 3
        if self.distribution == "offset":
            x = x / 3 + self.choose(-20, 20, 70)
        if self.distribution == "wide":
            x = np.sign(x) * min(max_magnitude, 100 if dtype == "float16" else np.inf) ** self.random.uniform(
                -1, 1, shape
            )
        return np.asarray(np.rint(2 * x) / 2 if self.distribution == "ties" else x).astype(dtype)

    def sample_from_domain(self, domain: Domain, *shape: int, max_magnitude: float = 1e6) -> Array:
        """Values in `domain`: "unit" is (-1, 1), and "exponent" is where exp does not overflow float32."""
        x = self.sample_values(*shape, max_magnitude=80 if domain == "exponent" else max_magnitude)
        if domain in ("positive", "nonzero", "at_least_one"):
            x = np.where(x == 0, 1, x if domain == "nonzero" else np.abs(x)) + (domain == "at_least_one")
        return np.asarray(x / (1.01 * np.abs(x) + 1) if domain == "unit" else x).astype(self.dtype)

    def sample_weights(self, *shape: int, scale: float = 1.0) -> Array:
        dtype = self.dtype if "float" in self.dtype else "float32"
        return np.asarray(self.random.standard_normal(shape) * scale).astype(dtype)

    def sample_integers(self, low: int, high: int, *shape: int, dtype: str = "int32") -> Array:
        return np.asarray(self.random.integers(low, high, shape, endpoint=True)).astype(dtype)

    def sample_scale(self, scale: float) -> np.float32:
        """A quantization scale within a factor of 2 of `scale`. Only powers of two make ties common."""
        scale *= 2 ** self.random.uniform(-1, 1)
        return np.float32(2 ** round(np.log2(scale)) if self.distribution == "ties" else scale)


CaseBuilder = Callable[[CaseSampler], Case]


@dataclass(frozen=True)
class CaseGenerator:
    op: str
    dtype: str
    count: int  # The base number of cases, which `conform` multiplies.
    build: CaseBuilder


class GeneratorRegistry:
    """The generators of one format. An instance is the decorator that registers one for each op and dtype."""

    def __init__(self) -> None:
        self._generators: list[CaseGenerator] = []

    def __call__(self, ops: str, types: str = "float32", count: int = 3) -> Callable[[CaseBuilder], CaseBuilder]:
        def register_builder(build: CaseBuilder) -> CaseBuilder:
            self._generators += [
                CaseGenerator(op, dtype, count, build) for op in ops.split() for dtype in types.split()
            ]
            return build

        return register_builder

    def __iter__(self) -> Iterator[CaseGenerator]:
        return iter(self._generators)


# The elementwise ops of all formats whose first operand has a restricted domain.
_DOMAINS: dict[str, Domain] = {
    **dict.fromkeys(["Log", "LOG", "Log1p", "Sqrt", "SQRT", "Rsqrt", "RSQRT"], "positive"),
    **dict.fromkeys(["Exp", "EXP", "Expm1", "Sinh", "Cosh"], "exponent"),
    **dict.fromkeys(["Asin", "Acos", "Atanh"], "unit"),
    "Reciprocal": "nonzero",
    "Acosh": "at_least_one",
}
_POWER_OPS = ("Pow", "POW")
_DIVISION_OPS = ("Div", "DIV", "RealDiv", "FloorDiv", "FLOOR_DIV", "Mod", "FloorMod", "FLOOR_MOD")


def sample_unary_operand(sampler: CaseSampler) -> Array:
    """Cases after the tenth, which only a run with --op reaches, cover the whole range of float32."""
    max_magnitude = 1e6 if sampler.index < 10 else 1e37
    return sampler.sample_from_domain(_DOMAINS.get(sampler.op, "any"), 9, 67, max_magnitude=max_magnitude)


def sample_binary_operands(sampler: CaseSampler) -> list[Array]:
    first_shape, second_shape = sampler.sample_operand_shapes()
    if sampler.op in _POWER_OPS:
        return [sampler.sample_from_domain("positive", *first_shape), sampler.sample_weights(*second_shape, scale=1.5)]
    second_domain: Domain = "nonzero" if sampler.op in _DIVISION_OPS else "any"
    return [sampler.sample_values(*first_shape), sampler.sample_from_domain(second_domain, *second_shape)]
