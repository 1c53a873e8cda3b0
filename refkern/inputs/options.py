"""The keywords that say how a command's inputs are generated and decoded."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from refkern.errors import RefkernError


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    dim: Mapping[str, int] | None = None  # Sizes of dynamic dimensions, by name.
    image_range: Sequence[float] | None = None  # What the pixel values 0 and 255 map to.
    mean: float | Sequence[float] | None = None  # Subtracted after `image_range`; one value, or one per channel.
    std: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        sizes = {} if self.dim is None else self.dim
        if not isinstance(sizes, Mapping) or not all(isinstance(n, Integral) and int(n) >= 0 for n in sizes.values()):
            raise RefkernError(f"dim is {self.dim!r}, expected a dict from dimension names to non-negative integers.")
        for name, values, counts in (
            ("image_range", self.image_range, (2,)),
            ("mean", self.mean, (1, 3, 4)),
            ("std", self.std, (1, 3, 4)),
        ):
            numbers = list(values) if isinstance(values, Iterable) else [values]
            is_valid = len(numbers) in counts and all(isinstance(x, Real) and math.isfinite(x) for x in numbers)
            if values is not None and not (is_valid and (name != "std" or all(numbers))):
                expected = "2 numbers" if name == "image_range" else "one number, or one per channel"
                raise RefkernError(f"{name} is {values!r:.60}, expected {expected}{', not 0' * (name == 'std')}.")


DEFAULT_OPTIONS = InputOptions()
