"""The `Format` object for ONNX."""

from refkern.formats.onnx.float_equivalents import get_float_equivalent
from refkern.formats.onnx.functions import FormatWithFunctions
from refkern.formats.onnx.integer_layers import build_saturation_model, get_integer_layer
from refkern.formats.onnx.mixed_precision import TOOLS
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.profiles import PROFILES
from refkern.formats.onnx.reader import read
from refkern.formats.onnx.schemas import get_unsupported_reason, validate_operands
from refkern.formats.onnx.unrounded import compute_unrounded
from refkern.formats.onnx.writer import write, write_to

FORMAT = FormatWithFunctions(
    "onnx",
    ".onnx",
    register,
    PROFILES,
    read,
    write,
    get_unsupported_reason,
    validate_operands,
    compute_unrounded,
    write_to=write_to,
    image_channel_axis=1,
    sequence_ops=frozenset(
        ["SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SplitToSequence"]
    ),
    get_integer_layer=get_integer_layer,
    build_saturation_model=build_saturation_model,
    get_float_equivalent=get_float_equivalent,
    mixed_precision=TOOLS,
)
