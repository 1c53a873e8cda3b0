"""ONNX Runtime's mixture-of-experts layers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.expert_routing import route_tokens
from refkern.formats.onnx.operands import get_choice, reject_features
from refkern.formats.onnx.ops import register_contrib
from refkern.formats.onnx.ops.contrib_quantized import dense_at_accuracy_level
from refkern_kernels import activation, products
from refkern_kernels._arrays import Array, widen
from refkern_kernels.experts import mixture_of_experts, swiglu
from refkern_kernels.packed import unpack_bits

Projection = Callable[[int, Array], Array]  # Applies one layer of the expert with that index to rows of tokens.

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(activation.gelu, approximate=True),
    "identity": lambda x: x,
    "relu": activation.relu,
    "silu": lambda x: x * activation.sigmoid(x),
}


def _run_experts(
    op: OpContext,
    x: Array,
    logits: Array,
    router_weights: Array | None,
    fc1: Projection,
    fc2: Projection,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = np.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Array:
    reject_features(use_sparse_mixer=use_sparse_mixer, swiglu_limit_after_activation=swiglu_limit_after_activation)
    if swiglu_fusion != (activation_type == "swiglu"):
        raise NotImplementedError(f"activation_type {activation_type} with swiglu_fusion {swiglu_fusion}")

    def apply_swiglu(h: Array) -> Array:
        return swiglu(h[:, ::2], h[:, 1::2], alpha=activation_alpha, beta=activation_beta, limit=swiglu_limit)

    activate = get_choice("activation_type", activation_type, _ACTIVATIONS | {"swiglu": apply_swiglu})

    def run_expert(index: int, rows: Array) -> Array:
        return fc2(index, activate(fc1(index, rows)))

    return route_tokens(op, x, logits, router_weights, run_expert, k=k, normalize=bool(normalize_routing_weights))


def _validate_expert_count(logits: Array, *parameters: Array | None) -> None:
    for parameter in parameters:
        if parameter is not None and parameter.shape[:1] != logits.shape[-1:]:
            raise ValueError(
                f"an expert parameter has shape {parameter.shape}, expected {logits.shape[-1]} experts "
                "(as router_probs) along its first axis"
            )


@register_contrib("MoE", kind="native", kernel=(mixture_of_experts, swiglu, products.dense))
def moe(
    op: OpContext,
    x: Array,
    logits: Array,
    w1: Array,
    bias1: Array | None,
    w2: Array,
    bias2: Array | None = None,
    w3: Array | None = None,
    bias3: Array | None = None,
    **attributes: Any,
) -> Array:
    """The weighted sum, for each token, of the two-layer networks of the k experts with the largest router logits."""
    reject_features(fc3_experts_weights=w3, fc3_experts_bias=bias3)
    _validate_expert_count(logits, w1, bias1, w2, bias2)

    def project(w: Array, bias: Array | None, index: int, rows: Array) -> Array:
        # Older exports declare [inputs, outputs] for the same bytes.
        return products.dense(rows, w[index].reshape(-1, rows.shape[1]), None if bias is None else bias[index])

    fc1, fc2 = functools.partial(project, w1, bias1), functools.partial(project, w2, bias2)
    return _run_experts(op, x, logits, None, fc1, fc2, **attributes)


def _dequantize_expert(
    packed: Array, scales: Array, zero_points: Array | None, *, bits: int, input_size: int, block_size: int
) -> Array:
    """One expert's weights [outputs, inputs], from a scale per output or per output and block of inputs."""
    limits.require_size((packed.size, 8 // bits))
    q = unpack_bits(packed.ravel(), bits).reshape(-1, input_size)
    block_size = block_size if scales.ndim == 2 and block_size > 0 else input_size
    shape = (len(q), -(-input_size // block_size))
    if scales.shape not in (shape, shape[:1]):
        raise ValueError(f"an expert's scales have shape {scales.shape}, expected {shape} for block_size {block_size}")
    block = np.arange(input_size) // block_size
    if zero_points is None:
        q = q - 2 ** (bits - 1)
    else:
        q = q - unpack_bits(zero_points, bits)[..., : scales.shape[-1]].reshape(shape)[:, block]
    return q * widen(scales).reshape(shape)[:, block]


@register_contrib("QMoE", kind="native", kernel=(mixture_of_experts, swiglu, products.dense, unpack_bits))
def quantized_moe(
    op: OpContext,
    x: Array,
    logits: Array,
    w1: Array,
    scales1: Array | None,
    bias1: Array | None,
    w2: Array,
    scales2: Array | None = None,
    bias2: Array | None = None,
    w3: Array | None = None,
    scales3: Array | None = None,
    bias3: Array | None = None,
    zero_points1: Array | None = None,
    zero_points2: Array | None = None,
    zero_points3: Array | None = None,
    router_weights: Array | None = None,
    *float_format_scales: Array | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Array:
    """MoE whose weights are packed integers, with a scale and a zero point per output or per block of inputs."""
    if quant_type != "int" or any(scale is not None for scale in float_format_scales):
        raise NotImplementedError(f"quant_type {quant_type}, or a global or activation scale,")
    reject_features(fc3_experts_weights=w3, fc3_scales=scales3, fc3_experts_bias=bias3, fc3_zero_points=zero_points3)
    reject_features(weights_prepacked=max(weights_prepacked, 0))
    if scales1 is None or scales2 is None:
        raise ValueError("quant_type int requires fc1_scales and fc2_scales")
    _validate_expert_count(logits, w1, scales1, bias1, zero_points1, w2, scales2, bias2, zero_points2)

    def build_projection(w: Array, scales: Array, zero: Array | None, bias: Array | None, bits: int) -> Projection:
        if bits not in (2, 4, 8):
            raise NotImplementedError(f"{bits}-bit expert weights")
        # At every accuracy_level, blockwise 8-bit weights get int8 activations, and 2-bit ones an int8 lookup table.
        level = 4 if scales.ndim == 3 and (accuracy_level == 4 or bits != 4) else 0

        def project(index: int, rows: Array) -> Array:
            parameters = w[index], scales[index], None if zero is None else zero[index]
            weights = _dequantize_expert(*parameters, bits=bits, input_size=rows.shape[1], block_size=block_size)
            return dense_at_accuracy_level(
                rows, weights, None if bias is None else bias[index], level, block_size or rows.shape[1]
            )

        return project

    fc1 = build_projection(w1, scales1, zero_points1, bias1, fc1_expert_weight_bits or expert_weight_bits)
    fc2 = build_projection(w2, scales2, zero_points2, bias2, fc2_expert_weight_bits or expert_weight_bits)
    return _run_experts(op, x, logits, router_weights, fc1, fc2, **attributes)
