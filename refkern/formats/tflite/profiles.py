"""How each TFLite runtime rounds. Adapters call `get_rule` and never test a runtime's name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, make_dataclass
from functools import partial
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite import spatial, xnnpack
from refkern_kernels import hybrid, integer_recurrent
from refkern_kernels import quantized_activation as activation
from refkern_kernels import quantized_arithmetic as arithmetic
from refkern_kernels import quantized_normalization as normalization
from refkern_kernels import quantized_reduction as reduction
from refkern_kernels import quantized_resize as resize
from refkern_kernels import quantized_tables as tables
from refkern_kernels.quantization import Encoding
from refkern_kernels.rounding import (
    DOUBLE,
    DOUBLE_SIGN_LAST,
    DOUBLE_UP,
    FLOAT32_EVEN,
    FLOAT64_AWAY,
    IN_15_BITS,
    IN_256THS,
    SHIFT_FIRST,
    SHORT,
    SINGLE,
    SINGLE_FROM_FLOAT32,
    Lanes,
    fused_multiply_add,
)


@dataclass(frozen=True)
class Rule:
    """A kernel with the description that reports show for it."""

    description: str
    kernel: Callable[..., Any]
    tabulates: bool = False  # The kernel tabulates a float function, which is its first argument.

    def __call__(self, *operands: Any, **options: Any) -> Any:
        return self.kernel(*operands, **options)

    def __str__(self) -> str:
        return self.description


def _make_rule(description: str, kernel: Callable[..., Any], **options: Any) -> Rule:
    return Rule(description, partial(kernel, **options))


def _fuse(rule: Rule) -> Rule:
    """`rule` as compilers for AArch64 build it."""
    kernel = partial(rule.kernel, multiply_add=fused_multiply_add)
    return Rule(f"{rule}, with fused multiply-add", kernel, rule.tabulates)


_ADD = _make_rule("fixed-point addition on a common scale", arithmetic.add)
_ADD_SIMD = _make_rule(
    "fixed-point addition, inputs rounded once", arithmetic.add, widen=arithmetic.rescale_in_one_shift
)
_ADD_TRUNCATED = _make_rule(
    "fixed-point addition, inputs truncated", arithmetic.add, widen=arithmetic.rescale_then_truncate
)
_ADD_SHARED = _make_rule("addition with 21-bit weights, ties up", arithmetic.add_with_shared_shift)
_DIVIDED = Rule("float32 division, ties away from zero", arithmetic.quantize_by_division)
_DIVIDED_64 = Rule("float64 division, ties away from zero", arithmetic.quantize_by_float64_division)
_RECIPROCAL = Rule("a float32 reciprocal, ties to even", arithmetic.quantize_by_reciprocal)
_TABLE = Rule("a float32 table, ties away from zero", tables.through_float32, tabulates=True)
_TABLE_EVEN = Rule("a float32 table, ties to even", tables.through_float32_to_even, tabulates=True)
_MEAN = _make_rule("a fixed-point mean with a truncated multiplier", reduction.mean_in_fixed_point)
_MEAN_FLOAT = _make_rule("a float32 mean, ties to even", reduction.mean_in_float32)
_MEAN_ROUNDED_OFFSET = _make_rule(
    "a fixed-point mean with the zero point rounded separately",
    reduction.mean_with_rounded_offset,
    rounding=Lanes(16, DOUBLE_UP, DOUBLE),
)
_RESIZE_10 = _make_rule("positions in 1024ths, ties away from zero", resize.bilinear_with_10_bit_steps)
_RESIZE_11 = _make_rule("weights in 2048ths, ties up", resize.bilinear_with_11_bit_weights)
_SYMMETRIC = _make_rule("symmetric quantization of the input", hybrid.symmetric)
_ASYMMETRIC = _make_rule("asymmetric quantization of the input, ties away from zero", hybrid.asymmetric)
_ASYMMETRIC_EVEN = _make_rule("asymmetric quantization of the input, ties to even", hybrid.asymmetric_to_even)
_ADD_SHIFTED = _make_rule("addition after a rounding shift", arithmetic.add_powers_of_two)
_DEQUANTIZE = _make_rule("one float32 product", Encoding.reals)
_DEQUANTIZE_SEPARATELY = _make_rule("value and zero point scaled separately in float32", arithmetic.dequantize_apart)
_SEGMENTS = Rule("a table of 512 segments", tables.through_512_segments, tabulates=True)
_RSQRT = _make_rule("a fixed-point inverse square root", activation.inverse_sqrt)
_LOGISTIC_16 = _make_rule("an interpolated table", activation.logistic_of_int16)
_HARD_SWISH = _make_rule("a 16-bit fixed-point hard swish", activation.hard_swish)
_SOFTMAX_FLOAT = _make_rule("a float32 softmax", normalization.softmax_in_float32)
_TANH_16 = _make_rule("an interpolated table", activation.tanh_of_int16)

# LiteRT's reference kernels. A rule whose name ends in a dtype replaces the plain rule for outputs of that dtype.
_REFERENCE: dict[str, Any] = {
    # Quantized linear ops. `_wide` is for int16 inputs with int64 accumulators; `_unstated` if the node has no
    # bias and no bias type.
    "conv": DOUBLE,
    "depthwise": DOUBLE,
    "depthwise_uint8": DOUBLE,
    "fully_connected": FLOAT64_AWAY,
    "fully_connected_wide": FLOAT64_AWAY,
    "fully_connected_unstated": FLOAT64_AWAY,
    "grouped_conv": DOUBLE,
    "transpose_conv": DOUBLE,
    "transpose_conv_uint8": DOUBLE,
    "conv_wide": SHORT,
    "grouped_conv_wide": SHORT,
    "depthwise_wide": SHORT,
    "transpose_conv_wide": SHORT,
    "batch_matmul_int16": SHORT,
    "batch_matmul": DOUBLE,
    # Linear ops on floats with quantized weights.
    "hybrid_pointwise_rows": Rule("one input scale per image", len),
    "block_scales": Rule("block scales as stored", np.asarray),
    "hybrid_symmetric": _SYMMETRIC,
    "hybrid_asymmetric": _ASYMMETRIC,
    "hybrid_asymmetric_by_int4": _ASYMMETRIC,
    # Arithmetic and conversions.
    "activation_limits": _make_rule("activation limits with ties away from zero", arithmetic.quantize_by_division),
    "add_powers_of_two": _ADD_SHIFTED,
    "subtract": _ADD,
    "add": _ADD,
    "add_int16": _ADD,
    "add_vectors": _ADD,
    "multiply": DOUBLE,
    "prelu": DOUBLE,
    "quantize": _DIVIDED,
    "quantize_float16_to_int8": _DIVIDED,
    "requantize": DOUBLE,
    "rescale": DOUBLE,
    "dequantize": _DEQUANTIZE,
    # Activations. Fixed point here means int16 values whose scale is a suitable power of two.
    "leaky_relu": DOUBLE,
    "negative_leak": DOUBLE_SIGN_LAST,
    "negative_leak_int16": DOUBLE_SIGN_LAST,
    "hard_swish": _HARD_SWISH,
    "table": _TABLE,
    "table_int16": _SEGMENTS,
    "rsqrt": _RSQRT,
    "rsqrt_int16": _SEGMENTS,
    "logistic": _TABLE,
    "logistic_int16": _LOGISTIC_16,
    "logistic_of_fixed_point": _LOGISTIC_16,
    "tanh": _TABLE,
    "tanh_int16": _TANH_16,
    "tanh_of_fixed_point": _TANH_16,
    # Reductions. An image mean is over axes 1 and 2 of four, and keeps them.
    "softmax": _make_rule("a fixed-point softmax", normalization.softmax_in_fixed_point),
    "softmax_of_int16": _make_rule("a softmax by float64 tables", normalization.softmax_of_int16, tables=np.float64),
    "log_softmax": _make_rule("a fixed-point log-softmax", normalization.log_softmax_in_fixed_point),
    "mean": _MEAN,
    "image_mean": _MEAN,
    "image_mean_int16": _MEAN,
    "sum": _make_rule("a fixed-point sum", reduction.sum_in_fixed_point),
    # Resizing.
    "nearest": _make_rule("float32 positions", spatial.compute_float32_coordinates),
    "resize": _RESIZE_10,
    "resize_uint8": _make_rule("float32 interpolation, ties up", resize.bilinear_in_float32, weights_first=False),
    # Recurrent ops.
    "lstm": integer_recurrent.POLYNOMIAL,
}

# The other runtimes list only the rules in which they differ.
_TFLM: dict[str, Any] = {
    "fully_connected": DOUBLE,
    "fully_connected_wide": SHORT,
    "fully_connected_unstated": SHORT,
    "add_powers_of_two": _ADD,
    "rsqrt_int16": _RSQRT,
    "logistic": _make_rule("a fixed-point logistic", activation.logistic_in_fixed_point),
    "tanh": _make_rule("a fixed-point tanh", activation.tanh_in_fixed_point),
    "softmax_of_int16": _make_rule("a softmax by float32 tables", normalization.softmax_of_int16, tables=np.float32),
    "lstm": integer_recurrent.TABULATED,
}

_BUILTIN: dict[str, Any] = {
    "conv": DOUBLE_UP,
    "depthwise": Lanes(8, DOUBLE_UP, DOUBLE),
    "fully_connected": DOUBLE_UP,
    "fully_connected_unstated": DOUBLE_UP,
    "transpose_conv": Lanes(8, DOUBLE_UP, DOUBLE),
    "transpose_conv_uint8": DOUBLE_UP,
    "hybrid_asymmetric_by_int4": _SYMMETRIC,
    "add": Lanes(8, _ADD_TRUNCATED, _ADD),
    "add_vectors": Lanes(16, _ADD_SIMD, _ADD),
    "quantize": Lanes(8, _RECIPROCAL, _DIVIDED_64),
    "quantize_float16_to_int8": Lanes(8, _RECIPROCAL, _DIVIDED_64),
    "requantize": Lanes(16, DOUBLE_UP, DOUBLE),
    "dequantize": Lanes(8, _DEQUANTIZE_SEPARATELY, _DEQUANTIZE),
    "negative_leak_int16": DOUBLE,
    "logistic_of_fixed_point": _make_rule("a 16-bit fixed-point logistic", activation.logistic_in_16_bits),
    "tanh_of_fixed_point": _make_rule("a 16-bit fixed-point tanh", activation.tanh_in_16_bits),
    "softmax": _SOFTMAX_FLOAT,
    "log_softmax": _make_rule("a float32 log-softmax", normalization.log_softmax_in_float32),
    "image_mean": _MEAN_ROUNDED_OFFSET,
    "sum": _make_rule("a float32 sum, ties away from zero", reduction.sum_with_float32_offset),
    "nearest": _make_rule("positions in 65536ths", spatial.compute_fixed_point_coordinates),
    "resize_uint8": _make_rule(
        "float32 interpolation by corner weights, ties up", resize.bilinear_in_float32, weights_first=True
    ),
}

_XNNPACK: dict[str, Any] = {
    "conv": FLOAT32_EVEN,
    "depthwise": FLOAT32_EVEN,
    "depthwise_uint8": FLOAT32_EVEN,
    "fully_connected": FLOAT32_EVEN,
    "grouped_conv": FLOAT32_EVEN,
    "transpose_conv": FLOAT32_EVEN,
    "transpose_conv_uint8": FLOAT32_EVEN,
    "batch_matmul": FLOAT32_EVEN,
    "hybrid_pointwise_rows": Rule("one input scale per pixel", lambda x: x.size // x.shape[-1]),
    "block_scales": Rule("block scales in bfloat16", hybrid.to_bfloat16),
    "hybrid_symmetric": _ASYMMETRIC_EVEN,
    "hybrid_asymmetric": _ASYMMETRIC_EVEN,
    "hybrid_asymmetric_by_int4": _ASYMMETRIC_EVEN,
    "activation_limits": _make_rule("activation limits with ties to even", arithmetic.quantize_to_even_code),
    "subtract": _ADD_SHARED,
    "add": _ADD_SHARED,
    "add_vectors": _ADD_SHARED,
    "multiply": FLOAT32_EVEN,
    "quantize": _RECIPROCAL,
    "quantize_float16_to_int8": Rule("a float16 reciprocal, ties to even", arithmetic.quantize_by_float16_reciprocal),
    "requantize": IN_15_BITS,
    "dequantize": _DEQUANTIZE,
    "leaky_relu": IN_256THS,
    "negative_leak": IN_256THS,
    "table": _TABLE_EVEN,
    "logistic": _TABLE_EVEN,
    "tanh": _TABLE_EVEN,
    "mean": _MEAN_FLOAT,
    "image_mean": _MEAN_FLOAT,
    "sum": _make_rule("a float32 sum, ties to even", reduction.sum_in_float32),
    "resize": _RESIZE_11,
    "resize_uint8": _RESIZE_11,
}

# On AArch64, each of the three LiteRT kernel sets differs from its x86-64 build in these rules.
_REFERENCE_ARM64: dict[str, Any] = {
    **{name: _fuse(_REFERENCE[name]) for name in ("table_int16", "rsqrt_int16", "resize_uint8")},
    "lstm": integer_recurrent.POLYNOMIAL_NEON,
}

_BUILTIN_ARM64: dict[str, Any] = {
    **{name: _fuse(_BUILTIN[name]) for name in ("sum", "log_softmax", "resize_uint8")},
    "conv": SINGLE,
    "conv_gemv": DOUBLE_UP,
    "fully_connected": SINGLE,
    "fully_connected_gemv": DOUBLE_UP,
    "fully_connected_unstated": SINGLE,
    "depthwise_3x3_uint8": DOUBLE_UP,
    "dequantize": Lanes(8, _fuse(_DEQUANTIZE_SEPARATELY), _DEQUANTIZE),
    "hard_swish": Lanes(
        8, _make_rule(f"{_HARD_SWISH}, ties up", activation.hard_swish, is_symmetric=False), _HARD_SWISH
    ),
    "softmax": _make_rule(
        "a softmax by a 16-bit table", normalization.softmax_by_16_bit_table, rounding=Lanes(16, DOUBLE_UP, DOUBLE)
    ),
    "softmax_int16": _SOFTMAX_FLOAT,
}

_UINT8_GEMM_RULE_NAMES = [
    *("conv_uint8", "conv_gemv_uint8", "grouped_conv_uint8", "depthwise_gemm_uint8", "transpose_conv_uint8"),
    *("fully_connected_uint8", "fully_connected_gemv_uint8"),
]
_XNNPACK_ARM64: dict[str, Any] = {
    **{name: _fuse(_XNNPACK[name]) for name in ("mean", "image_mean", "sum")},
    **dict.fromkeys([*_UINT8_GEMM_RULE_NAMES, "depthwise_uint8", "multiply"], SINGLE_FROM_FLOAT32),
}
_XNNPACK_CORTEX_A53 = _XNNPACK_ARM64 | dict.fromkeys(_UINT8_GEMM_RULE_NAMES, SHIFT_FIRST)

# Rules for special cases, each with the rule that it follows in a table that does not list it. See kernel_selection.py.
_GENERAL_RULES = {
    "conv_uint8": "conv",
    "conv_gemv": "conv",
    "conv_gemv_uint8": "conv_gemv",
    "grouped_conv_uint8": "grouped_conv",
    "depthwise_3x3_uint8": "depthwise_uint8",
    "depthwise_gemm_uint8": "depthwise_uint8",
    "fully_connected_uint8": "fully_connected",
    "fully_connected_gemv": "fully_connected",
    "fully_connected_gemv_uint8": "fully_connected_gemv",
    "softmax_int16": "softmax",
}
_RULE_NAMES = dict.fromkeys([*_REFERENCE, *_GENERAL_RULES])

# Each rule is two fields: `NAME_delegable` for the nodes that XNNPACK accepts, and `NAME` for all others.
Profile = make_dataclass(
    "Profile", [*_RULE_NAMES, *(f"{name}_delegable" for name in _RULE_NAMES)], frozen=True, repr=False, eq=False
)


def _merge_tables(*tables: dict[str, Any]) -> dict[str, Any]:
    """The reference rules, overridden by each table in turn."""
    rules: dict[str, Any] = {}
    for table in map(dict, (_REFERENCE, *tables)):
        for name, general_name in _GENERAL_RULES.items():
            if general_name in table:
                table.setdefault(name, table[general_name])
        rules |= table
    return rules


def _build_profile(*tables: dict[str, Any], delegate_tables: Sequence[dict[str, Any]] = ()) -> Any:
    delegated_rules = _merge_tables(*tables, *delegate_tables)
    return Profile(**_merge_tables(*tables), **{f"{name}_delegable": rule for name, rule in delegated_rules.items()})


_ARM64_TABLES = _REFERENCE_ARM64, _BUILTIN, _BUILTIN_ARM64

# To add a profile, add an entry with the rules in which it differs from the reference kernels.
PROFILES = {
    "litert-ref": _build_profile(),
    "litert-builtin": _build_profile(_BUILTIN),
    "litert": _build_profile(_BUILTIN, delegate_tables=[_XNNPACK]),
    "tflm": _build_profile(_TFLM),
    "litert-2.4": _build_profile(_BUILTIN, delegate_tables=[_XNNPACK, {"requantize": IN_256THS}]),
    "litert-ref-arm64": _build_profile(_REFERENCE_ARM64),
    "litert-builtin-arm64": _build_profile(*_ARM64_TABLES),
    "litert-arm64": _build_profile(*_ARM64_TABLES, delegate_tables=[_XNNPACK, _XNNPACK_ARM64]),
    "litert-cortex-a53": _build_profile(*_ARM64_TABLES, delegate_tables=[_XNNPACK, _XNNPACK_CORTEX_A53]),
}


def get_rule(op: OpContext, name: str) -> Any:
    """The rule `name` for this node in its profile. It reads exactly one field of the profile."""
    return getattr(op.profile, op.memoize(f"{name}_field", lambda: _select_field(op, name)))


def _select_field(op: OpContext, name: str) -> str:
    typed_name = f"{name}_{op.outputs[0].type_name.removeprefix('q')}"
    name = typed_name if typed_name in _RULE_NAMES else name
    return f"{name}_delegable" if xnnpack.is_delegable(op) else name
