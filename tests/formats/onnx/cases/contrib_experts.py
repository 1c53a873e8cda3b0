import functools

import numpy as np

from refkern.formats.onnx.builder import Constant
from tests.support import DataGenerator, make_case

data = DataGenerator()
floats = data.floats
make_contrib_case = functools.partial(make_case, domain="com.microsoft", k=2)
TOKENS, EXPERTS, HIDDEN, INTERMEDIATE = 6, 5, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}


def get_layer_shapes(attributes):
    return [
        (EXPERTS, (2 if "swiglu_fusion" in attributes else 1) * INTERMEDIATE, HIDDEN),
        (EXPERTS, HIDDEN, INTERMEDIATE),
    ]


def make_moe_case(logits=None, *, has_bias=True, **attributes):
    operands = [floats(2, TOKENS // 2, HIDDEN), floats(TOKENS, EXPERTS) if logits is None else logits]
    for shape in get_layer_shapes(attributes):
        operands += [Constant(floats(*shape, scale=0.15)), Constant(floats(*shape[:2])) if has_bias else None]
    return make_contrib_case("MoE", operands, **attributes)


def make_quantized_case(
    bits, block_size=0, *, has_zero_points=False, router_weights=None, dtype=np.float32, **attributes
):
    operands, zero_points = [floats(TOKENS, HIDDEN, dtype=dtype), floats(TOKENS, EXPERTS, dtype=dtype)], []
    for *rows, columns in get_layer_shapes(attributes):
        scale_shape = (*rows, columns // block_size) if block_size else rows
        weights = data.quantized(*rows, columns * bits // 8, dtype=np.uint8)
        scales = data.between(0.2, 0.6, *scale_shape, dtype=dtype) / 2**bits
        operands += map(Constant, [weights, scales, floats(*rows, scale=0.3, dtype=dtype)])
        packed = data.quantized(*scale_shape[:-1], -(-scale_shape[-1] * bits // 8), dtype=np.uint8)
        zero_points.append(Constant(packed) if has_zero_points else None)
    attributes = {"normalize_routing_weights": 1} | attributes | ({"block_size": block_size} if block_size else {})
    operands += [None, None, None, *zero_points, None, router_weights]
    return make_contrib_case("QMoE", operands, expert_weight_bits=bits, **attributes)


CASES = [
    make_moe_case(**GPT_OSS, normalize_routing_weights=1, use_sparse_mixer=0),
    make_moe_case(**SWIGLU, has_bias=False, k=EXPERTS),
    *(make_moe_case(activation_type=name, k=1) for name in ("relu", "gelu", "silu", "identity")),
    make_moe_case(np.rint(floats(TOKENS, EXPERTS, scale=0.6)), **SWIGLU, normalize_routing_weights=1),
    make_moe_case(np.float32([[-1e30, 2, -1e30, -1, -1e30]] * TOKENS), **SWIGLU, normalize_routing_weights=1),
    make_moe_case(k=EXPERTS + 1, rejected="router_probs has shape"),
    make_moe_case(use_sparse_mixer=1, rejected="use_sparse_mixer"),
    make_moe_case(activation_type="geglu", swiglu_fusion=1, rejected="geglu"),
    *(
        make_quantized_case(bits, block_size, has_zero_points=has_zero_points, **GPT_OSS)
        for bits in (4, 8, 2)
        for block_size in (0, 16, 32)
        for has_zero_points in (False, True)
    ),
    make_quantized_case(4, 32, accuracy_level=4, **SWIGLU),
    make_quantized_case(4, 32, dtype=np.float16, **SWIGLU),
    make_quantized_case(4, activation_type="silu"),
    *(
        make_quantized_case(4, router_weights=data.between(0.1, 1, TOKENS, EXPERTS), normalize_routing_weights=flag)
        for flag in (0, 1)
    ),
    make_quantized_case(4, quant_type="fp4", rejected="quant_type fp4"),
    make_quantized_case(4, weights_prepacked=1, rejected="weights_prepacked"),
]
