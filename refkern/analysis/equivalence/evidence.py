"""The evidence that findings of `diff` hold: how a tensor differs, and why."""

from dataclasses import dataclass, field

import numpy as np

from refkern.reporting.findings import NodeRef
from refkern_kernels._arrays import Array

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class ValueMismatch:
    tensor: str
    relative_error: float
    error_ratio: float | None  # The difference over its bound.
    is_noisy: bool  # Whether that bound includes the rounding of low-precision weights.
    element: Shape
    actual: np.generic | str
    expected: np.generic | str
    nonfinite_count: int  # Elements that are NaN or infinite where the source's are finite.
    size: int
    wrong_elements: Array | None = field(repr=False, compare=False)


@dataclass(frozen=True)
class ShapeMismatch:
    tensor: str
    actual: str
    expected: str


# The causes of a divergence. Equal causes in several layers are reported as one finding.


@dataclass(frozen=True)
class WrongAttribute:
    name: str
    converted: str
    source: str


@dataclass(frozen=True)
class WrongConstant:
    name: str = field(compare=False)
    converted: str  # The whole constant if it is small, and otherwise its worst element.
    source: str
    element: Shape | None = None
    gain: float | None = None  # Set if one factor explains most of the difference.
    may_be_deliberate: bool = False  # Whether quantizers that compensate errors move constants this far.


@dataclass(frozen=True)
class SwappedOperands:
    pass


@dataclass(frozen=True)
class WrongOperand:
    converted: str = field(compare=False)
    source: str = field(compare=False)


@dataclass(frozen=True)
class WrongArrangement:
    """The right elements, in another order or shape."""

    shape: Shape
    expected_shape: Shape


@dataclass(frozen=True)
class OmittedOps:
    ops: tuple[NodeRef, ...] = field(compare=False)  # Of the source.
    before: NodeRef | None = field(default=None, compare=False)  # The converted model's ops around the gap.
    after: NodeRef | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ExtraOps:
    pass


@dataclass(frozen=True)
class WrongGain:
    gain: float = field(compare=False)
    weights: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Overflow:
    dtype: str


@dataclass(frozen=True)
class PropagatedNaN:
    """The source has the same NaN in an operand, but discards it."""


@dataclass(frozen=True)
class FullyMaskedRows:
    """Only attention rows in which every position is masked differ."""


@dataclass(frozen=True)
class PersistentState:
    """The converted model keeps state from one invocation to the next, and the source does not."""


type Cause = (
    WrongAttribute
    | WrongConstant
    | SwappedOperands
    | WrongOperand
    | WrongArrangement
    | OmittedOps
    | ExtraOps
    | WrongGain
    | Overflow
    | PropagatedNaN
    | FullyMaskedRows
    | PersistentState
)


# Why quantization destroys a tensor.


@dataclass(frozen=True)
class SharedScale:
    op: NodeRef
    scale: float
    magnitude: float  # The largest of the destroyed tensor.
    other_magnitude: float  # The largest of the operand that sets the scale.


@dataclass(frozen=True)
class MaskSetsScale:
    scale: float
    mask_value: float
    magnitude: float


@dataclass(frozen=True)
class Saturation:
    representable: tuple[float, float]
    actual: tuple[float, float]


type LossCause = SharedScale | MaskSetsScale | Saturation


@dataclass(frozen=True)
class LayerLoss:
    """The error that the declared precision adds at one op, relative to the source tensor's RMS."""

    op: NodeRef
    added_error: float
    source_tensor: str
    output_effect: float | None = None  # The worst output's relative error if only this op rounds, where measured.


@dataclass(frozen=True)
class OutputError:
    name: str
    relative_error: float
    is_constant: bool  # Whether every element has one value, unlike in the source.
    is_cache: bool
    # If the output holds class scores: how many rows have the source's best class, and their mean KL divergence.
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    # The worst of the operands that are concatenated into the output, if much larger ones set their common scale.
    worst_part: OutputError | None = None
    shared_scale: SharedScale | None = None  # Set if this is such a part.
