"""What analyses may know about an op without knowing its format. Adapters declare it in `@register`."""

import enum
from dataclasses import dataclass
from typing import Literal

# What an op does to numbers, which decides how it is executed and how a runtime's result is verified.
OpKind = Literal[
    "rounded",  # Receives its floats in float64; its float64 results are rounded once to the output dtype.
    "native",  # The same on floats as stored, for speed: one IEEE operation, or a kernel that widens them itself.
    "exact",  # Only moves, selects or compares values, so a runtime must match it exactly.
    "quantized",  # Approximates a real function in integers, by the rounding rules of the profile.
    "random",
    "control",  # Runs subgraphs, or keeps state between runs.
]


class OpCategory(enum.Enum):
    """The role of an op in a model, whatever its format calls it."""

    OTHER = enum.auto()
    CONSTANT = enum.auto()
    IDENTITY = enum.auto()
    REARRANGE = enum.auto()  # Permutes or reshapes its operand's elements.
    BROADCAST = enum.auto()
    CONCATENATE = enum.auto()
    SLICE = enum.auto()
    GATHER = enum.auto()
    PAD = enum.auto()
    SHAPE = enum.auto()  # Reads only the shape of its operand.
    CAST = enum.auto()
    QUANTIZE = enum.auto()
    DEQUANTIZE = enum.auto()
    FAKE_QUANTIZE = enum.auto()

    ADD = enum.auto()
    SUBTRACT = enum.auto()
    NEGATE = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()  # Also reciprocal and remainder.
    POWER = enum.auto()
    ROOT = enum.auto()
    EXPONENTIAL = enum.auto()
    LOGARITHM = enum.auto()
    FLOOR = enum.auto()
    MINIMUM = enum.auto()  # Elementwise, like MAXIMUM.
    MAXIMUM = enum.auto()
    CLAMP = enum.auto()  # Also the ReLU variants.
    SIGN = enum.auto()
    SIGMOID = enum.auto()
    TANH = enum.auto()
    SOFTPLUS = enum.auto()
    ACTIVATION = enum.auto()  # Any other elementwise activation, such as GELU.
    COMPARE = enum.auto()
    LOGIC = enum.auto()
    SELECT = enum.auto()

    SUM = enum.auto()  # A reduction, like MEAN.
    MEAN = enum.auto()
    EXTREMUM = enum.auto()  # The largest or smallest elements, or their indices: max reduction, arg max, top-k.
    POOL = enum.auto()
    SOFTMAX = enum.auto()
    BATCH_NORM = enum.auto()
    NORMALIZATION = enum.auto()  # Any other, such as layer normalization.
    CONVOLUTION = enum.auto()
    MATMUL = enum.auto()
    RECURRENT = enum.auto()
    ATTENTION = enum.auto()

    DROPOUT = enum.auto()
    RANDOM = enum.auto()
    VARIABLE = enum.auto()  # Reads or assigns a variable, which persists between runs.
    BRANCH = enum.auto()
    LOOP = enum.auto()
    SWITCH = enum.auto()  # TensorFlow 1's conditional edge.


# Every output element is an element of the first operand, and none is left out.
DATA_MOVEMENT = frozenset({OpCategory.IDENTITY, OpCategory.REARRANGE, OpCategory.BROADCAST})
CLAMPING = frozenset({OpCategory.MINIMUM, OpCategory.MAXIMUM, OpCategory.CLAMP})
LINEAR = frozenset({OpCategory.CONVOLUTION, OpCategory.MATMUL})
WEIGHTED = LINEAR | {OpCategory.RECURRENT, OpCategory.ATTENTION}


@dataclass(frozen=True)
class OpTraits:
    category: OpCategory = OpCategory.OTHER
    kinds: frozenset[OpKind] = frozenset()  # Of the op's adapters for all dtypes; empty if it is not implemented.

    @property
    def is_pure(self) -> bool:
        """Whether equal operands give equal results, with no subgraph and no state involved."""
        return not self.kinds & {"random", "control"}
