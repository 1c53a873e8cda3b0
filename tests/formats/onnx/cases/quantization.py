import ml_dtypes
import numpy as np
from onnx import TensorProto

from refkern.formats.onnx.builder import Constant
from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, MS = np.float32, {"domain": "com.microsoft"}
TIES = np.arange(-300, 300, dtype=f32) / 4
HALVES = data.floats(900, dtype=np.float16)

CASES = [
    make_case("QuantizeLinear", [data.floats(3, 50), f32(0.01)], opset=10),
    make_case("QuantizeLinear", [f32([np.nan, np.inf, -np.inf, -0.0] * 5), f32(0.5), np.int8(3)]),
    make_case("QuantizeLinear", [f32(1.25), f32(0.5), np.int8(3)]),
    make_case("QuantizeLinear", [TIES, f32(0.5)], output_dtype=TensorProto.INT8),
    make_case("QuantizeLinear", [HALVES, np.float16(0.013), np.uint8(128)]),
    make_case("QuantizeLinear", [TIES, f32(0.5), np.uint16(7)], **MS),
    make_case(
        "QuantizeLinear",
        [f32([-9, -2.5, 0.5, 1.5, 9]), f32(1), Constant(np.array(1, ml_dtypes.int4))],
        expected=[np.array([-8, -1, 1, 3, 7], ml_dtypes.int4)],
    ),
    # 2049 is not a float16, so the division in that type sees 2048.
    make_case(
        "QuantizeLinear", [f32([2049]), f32(1), np.int16(0)], precision=10, opset=23, expected=[np.int16([2048])]
    ),
    make_case("QuantizeLinear", [data.floats(2, 3), f32([1, 2])], rejected="do not match axis 1"),
    make_case("DequantizeLinear", [data.quantized(40, dtype=np.int32), f32(0.3)], opset=10),
    make_case("DequantizeLinear", [data.quantized(40), np.float16(0.3), np.int8(-5)]),
    make_case("DequantizeLinear", [data.quantized(40, dtype=np.int16), f32(0.3), np.int16(-5)], **MS),
    make_case("DequantizeLinear", [Constant(data.floats(40, dtype=ml_dtypes.float8_e4m3fn)), f32(0.3)]),
    make_case("DequantizeLinear", [Constant(np.arange(16).astype(ml_dtypes.uint4)), f32(0.3)]),
    make_case("DequantizeLinear", [data.quantized(2, 9), data.floats(2, 2)], block_size=4, rejected="in blocks of 4"),
    *(
        make_case("DynamicQuantizeLinear", [x], results=3)
        for x in (data.floats(7, 300), TIES, np.abs(TIES), -1 - np.abs(TIES), np.zeros(4, f32), f32([-1, 0.3, 1]))
    ),
]
# A scale of 2, then bytes whose nibbles are 9 and 7, which are stored plus 8.
BLOCK = np.concatenate([np.float16([2]).view(np.uint8), np.full(16, 0x79, np.uint8)])
CASES += [
    make_case(
        "DequantizePacked", [BLOCK], opset=29, format="gguf:q4_0", shape=[32], expected=[f32([2, -2]).repeat(16)]
    ),
    make_case("DequantizePacked", [BLOCK], opset=29, format="gguf:iq1_s", shape=[256], rejected="format gguf:iq1_s"),
]
for dtype in np.int8, np.uint8, np.int16, np.uint16:
    for shape, layout in ((), {}), ((10,), {"axis": -2}), ((4, 3, 5), {"block_size": 4}):
        parameters = [data.between(0.01, 0.1, *shape), data.quantized(*shape, dtype=dtype)]
        CASES += [
            make_case("QuantizeLinear", [data.floats(4, 10, 5, scale=4), *parameters], **layout),
            make_case("DequantizeLinear", [data.quantized(4, 10, 5, dtype=dtype), *parameters], **layout),
        ]
    CASES.append(make_case("QuantizeLinear", [TIES, f32(0.5), dtype(3)]))
