"""FULLY_CONNECTED's `quant_spec` option: a FlexBuffer map that names a quantization scheme."""

import math
from dataclasses import dataclass, replace

import numpy as np
from flatbuffers import flexbuffers

from refkern.formats.tflite.metadata import get_tensor_metadata
from refkern.ir.graph import Tensor
from refkern.ir.quantization import Quantization

ACTIVATION_BLOCK_SIZE = 32
# Both schemes have int2 weights and int4 activations. A zero point of -0.5 centers the four weight levels on zero.
_WEIGHT_ZERO_POINTS = {"int2_fp32_int4_e8m0_drq": 0.0, "cint2_fp32_int4_e8m0_drq": -0.5}


@dataclass(frozen=True)
class QuantSpec:
    weight_zero_point: float
    act_dilation: float  # Added to the largest int4 value, 7, when the activation scale is chosen.

    def get_weight_quantization(self, weights: Tensor) -> Quantization:
        quantization = weights.quantization
        if (
            quantization is None
            or get_tensor_metadata(weights).packed_type != "int2"
            or quantization.block_size
            or quantization.zero_point.any()
        ):
            raise NotImplementedError("quant_spec with weights other than symmetric per-channel int2")
        return replace(quantization, zero_point=np.full(1, self.weight_zero_point, np.float32), axis=0)


def parse_quant_spec(payload: bytes) -> QuantSpec:
    try:
        entries = flexbuffers.GetRoot(payload).AsMap
        name = entries["spec"].AsString
        act_dilation = entries["act_dilation"].AsFloat if name in _WEIGHT_ZERO_POINTS else None
    except Exception as error:  # The parser raises many types on malformed bytes.
        raise ValueError("quant_spec is not a FlexBuffer map with the keys 'spec' and 'act_dilation'") from error
    if act_dilation is None:
        raise NotImplementedError(f"quant_spec {name[:60]!r}")
    if not 0 <= act_dilation < math.inf:
        raise ValueError(f"act_dilation in quant_spec is {act_dilation}, expected a finite number >= 0")
    return QuantSpec(_WEIGHT_ZERO_POINTS[name], act_dilation)
