"""TensorFlow's only profile."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    """TensorFlow graphs compute in floating point, so there is no integer rounding rule to select."""


PROFILES = {"tensorflow": Profile()}
