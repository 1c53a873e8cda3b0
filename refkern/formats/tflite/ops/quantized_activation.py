"""Elementwise functions of one quantized operand."""

import math
from functools import partial

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.ops import QUANTIZED, register
from refkern.formats.tflite.profiles import get_rule
from refkern.formats.tflite.quantized import apply_elementwise, find_power_of_two, get_encodings
from refkern.ir.traits import OpCategory
from refkern_kernels import quantized_activation as activation
from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels.quantization import Encoding
from refkern_kernels.quantized_arithmetic import rescale
from refkern_kernels.quantized_tables import RealFunction, in_float32, through_512_segments, through_float32
from refkern_kernels.rounding import round_half_away

_SIGNED = "qint8 qint16"
_exp, _expm1, _log, _tanh = map(in_float32, (np.exp, np.expm1, np.log, np.tanh))
_erfc = in_float32(np.vectorize(math.erfc, otypes=[float]))


def _apply_table(op: OpContext, x: Array, function: RealFunction, rule_name: str = "table") -> Array:
    """Apply the float32 `function` by the profile's rule `rule_name`. A fixed-point rule does not use `function`."""
    rule = get_rule(op, rule_name)
    return apply_elementwise(op, partial(rule, function) if rule.tabulates else rule, x)


def _require_nonnegative(op: OpContext, x: Array) -> None:
    if (x < get_encodings(op)[0].zero_point).any():
        raise ValueError("an input is negative, and a quantized output cannot represent NaN")


def _clamp(op: OpContext, x: Array, low: float, high: float) -> Array:
    def compute(x: Array, source: Encoding, target: Encoding) -> Array:
        limits = round_half_away((np.array([low, high], np.float32) / target.scale).clip(-(2**24), 2**24))
        return np.clip(rescale(x, source, target, rounding=get_rule(op, "rescale")), *limits + target.zero_point)

    return apply_elementwise(op, compute, x)


@register("RELU", kind="quantized", types=QUANTIZED, category=OpCategory.CLAMP, kernel=rescale, rules="rescale")
def relu(op: OpContext, x: Array) -> Array:
    """max(x, 0), rescaled to the output."""
    return _clamp(op, x, 0, math.inf)


@register("RELU6", kind="quantized", types=QUANTIZED, category=OpCategory.CLAMP, kernel=rescale, rules="rescale")
def relu6(op: OpContext, x: Array) -> Array:
    """x within [0, 6], rescaled to the output."""
    return _clamp(op, x, 0, 6)


@register(
    "RELU_N1_TO_1", kind="quantized", types="qint8 quint8", category=OpCategory.CLAMP, kernel=rescale, rules="rescale"
)
def relu_n1_to_1(op: OpContext, x: Array) -> Array:
    """x within [-1, 1], rescaled to the output."""
    return _clamp(op, x, -1, 1)


@register(
    "RELU_0_TO_1", kind="quantized", types="qint8 quint8", category=OpCategory.CLAMP, kernel=rescale, rules="rescale"
)
def relu_0_to_1(op: OpContext, x: Array) -> Array:
    """x within [0, 1], rescaled to the output."""
    return _clamp(op, x, 0, 1)


@register(
    "LEAKY_RELU",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.ACTIVATION,
    kernel=activation.leaky_relu,
    rules="leaky_relu negative_leak negative_leak_int16",
)
def leaky_relu(op: OpContext, x: Array, *, alpha: float = 0.0) -> Array:
    """x where it is not negative, and alpha * x elsewhere."""
    rule_name = "leaky_relu" if alpha >= 0 else "negative_leak"
    return apply_elementwise(op, partial(activation.leaky_relu, alpha=alpha, rounding=get_rule(op, rule_name)), x)


@register("ABS", kind="quantized", types=_SIGNED, kernel=np.abs, rules="rescale")
def absolute(op: OpContext, x: Array) -> Array:
    """|x|, rescaled to the output."""

    def compute(x: Array, source: Encoding, target: Encoding) -> Array:
        return get_rule(op, "rescale")(np.abs(source.steps(x)), source.scale, 1.0, target.scale) + target.zero_point

    return apply_elementwise(op, compute, x)


@register(
    "HARD_SWISH",
    kind="quantized",
    types="qint8 quint8",
    category=OpCategory.ACTIVATION,
    kernel=activation.hard_swish,
    rules="hard_swish",
)
def hard_swish(op: OpContext, x: Array) -> Array:
    """x * clip(x + 3, 0, 6) / 6, in 16-bit fixed point."""
    return apply_elementwise(op, get_rule(op, "hard_swish"), x)


@register(
    "LOGISTIC",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.SIGMOID,
    kernel=(through_float32, activation.logistic_in_fixed_point, activation.logistic_of_int16),
    rules="logistic logistic_int16 logistic_of_fixed_point",
)
def logistic(op: OpContext, x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    is_fixed_point = x.itemsize == 2 and find_power_of_two(get_encodings(op)[0].scale) == -12
    return _apply_table(
        op, x, lambda x: 1 / (1 + _exp(-x)), "logistic_of_fixed_point" if is_fixed_point else "logistic"
    )


@register(
    "TANH",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.TANH,
    kernel=(through_float32, activation.tanh_in_fixed_point, activation.tanh_of_int16),
    rules="tanh tanh_int16 tanh_of_fixed_point",
)
def tanh(op: OpContext, x: Array) -> Array:
    """The hyperbolic tangent."""
    is_fixed_point = x.itemsize == 2 and find_power_of_two(get_encodings(op)[0].scale) in (-12, -11)
    return _apply_table(op, x, _tanh, "tanh_of_fixed_point" if is_fixed_point else "tanh")


@register(
    "ELU",
    kind="quantized",
    types="qint8",
    category=OpCategory.ACTIVATION,
    kernel=through_float32,
    rules="table table_int16",
)
def elu(op: OpContext, x: Array) -> Array:
    """x where it is not negative, and exp(x) - 1 elsewhere."""
    return _apply_table(op, x, lambda x: np.where(x < 0, _expm1(x), x))


@register(
    "GELU",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.ACTIVATION,
    kernel=(through_float32, through_512_segments),
    rules="table table_int16",
)
def gelu(op: OpContext, x: Array, *, approximate: bool = False) -> Array:
    """x times the normal distribution function of x, or the tanh approximation of that."""
    if approximate:
        return _apply_table(op, x, lambda x: x / 2 * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
    return _apply_table(op, x, lambda x: x / 2 * _erfc(x * -math.sqrt(0.5)))


@register(
    "EXP",
    kind="quantized",
    types=_SIGNED,
    category=OpCategory.EXPONENTIAL,
    kernel=(through_float32, through_512_segments),
    rules="table table_int16",
)
def exp(op: OpContext, x: Array) -> Array:
    """e to the power x."""
    return _apply_table(op, x, _exp)


@register(
    "LOG",
    kind="quantized",
    types=_SIGNED,
    category=OpCategory.LOGARITHM,
    kernel=(through_float32, through_512_segments),
    rules="table table_int16",
)
def log(op: OpContext, x: Array) -> Array:
    """The natural logarithm. An input that is not positive gives the minimum quantized value."""
    target = get_encodings(op)[1]
    minimum = target.scale * (get_integer_range(target.dtype)[0] - target.zero_point)
    return _apply_table(op, x, lambda x: np.where(x > 0, _log(x), minimum))


@register("SQRT", kind="quantized", types=_SIGNED, category=OpCategory.ROOT, kernel=np.sqrt)
def sqrt(op: OpContext, x: Array) -> Array:
    """The square root, rounded down to a quantized value."""

    def compute(x: Array, source: Encoding, target: Encoding) -> Array:
        return np.trunc(np.sqrt(np.maximum(source.reals(x), 0)) / target.scale) + target.zero_point

    _require_nonnegative(op, x)
    return apply_elementwise(op, compute, x)


@register(
    "RSQRT",
    kind="quantized",
    types=_SIGNED,
    category=OpCategory.ROOT,
    kernel=(activation.inverse_sqrt, through_512_segments),
    rules="rsqrt rsqrt_int16",
)
def rsqrt(op: OpContext, x: Array) -> Array:
    """1 / sqrt(x). Zero gives the maximum quantized value."""
    maximum = 32767 * get_encodings(op)[1].scale
    _require_nonnegative(op, x)
    return _apply_table(op, x, lambda x: np.where(x > 0, 1 / np.sqrt(x), maximum), "rsqrt")
