from __future__ import annotations

import sys
from typing import Any

import numpy as np

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses a stub that sends nothing.
import openvino  # noqa: E402

facts: dict[str, Any] = {}
# The types that NumPy lacks, with their names in ml_dtypes. OpenVINO holds their bits in an array of another type.
EXTENDED_TYPES = {
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn",
    "i4": "int4",
    "u4": "uint4",
}


def version() -> str:
    return f"openvino {openvino.__version__.split('-')[0]}, with bfloat16 off"


def load(model_path: str, options: dict[str, Any]) -> Any:
    core, device = openvino.Core(), (options.get("provider") or "CPU").upper()
    # OpenVINO computes in bfloat16 wherever it can: by default, and when asked for a float16 that the device lacks.
    uses_float16 = options.get("float16") and "FP16" in core.get_property(device, "OPTIMIZATION_CAPABILITIES")
    config = {"INFERENCE_PRECISION_HINT": "f16"} if uses_float16 else {"EXECUTION_MODE_HINT": "ACCURACY"}
    return core.compile_model(model_path, device, config)


def run(model_path: str, inputs: dict[str, Any], outputs: list[str], options: dict[str, Any]) -> dict[str, Any]:
    cache = options.get("cache", {})
    if not cache:
        cache["model"] = load(model_path, options)
        cache["request"] = cache["model"].create_infer_request()
    model, request, names = cache["model"], cache["request"], list(inputs)
    feed = {port: inputs[next(iter(port.names & set(names)), names[i])] for i, port in enumerate(model.inputs)}
    feed = {port: encode_input(x, port.element_type) for port, x in feed.items()}
    results = request.infer(feed)
    if len(model.outputs) != len(outputs):
        raise ValueError(f"the model has {len(model.outputs)} outputs, expected {len(outputs)}")
    facts["provider"] = ",".join(np.atleast_1d(model.get_property("EXECUTION_DEVICES")))
    return {name: decode_output(results[i], request.get_output_tensor(i)) for i, name in enumerate(outputs)}


def encode_input(x: Any, element_type: Any) -> Any:
    if isinstance(x, np.ndarray) and x.dtype == object:
        return np.array(x.tolist(), bytes if any(isinstance(text, bytes) for text in x.flat) else str)
    if element_type.get_type_name() not in EXTENDED_TYPES:
        return x
    tensor, raw = openvino.Tensor(element_type, list(x.shape)), x.reshape(-1).view(np.uint8)
    if element_type.bitwidth < 8:
        unpacked = np.unpackbits(raw[:, None], axis=1, count=element_type.bitwidth, bitorder="little")
        raw = np.packbits(unpacked, bitorder="little")
    tensor.data.reshape(-1).view(np.uint8)[:] = raw
    return tensor


def decode_output(y: Any, tensor: Any) -> Any:
    type_name, bit_width = EXTENDED_TYPES.get(tensor.element_type.get_type_name()), tensor.element_type.bitwidth
    if not type_name:
        return y
    raw = y.reshape(-1).view(np.uint8)
    if bit_width < 8:
        unpacked = np.unpackbits(raw, count=tensor.size * bit_width, bitorder="little").reshape(-1, bit_width)
        raw = np.packbits(unpacked, axis=1, bitorder="little")
    return raw.view([(type_name, f"u{(bit_width + 7) // 8}")]).reshape(tuple(tensor.shape))
