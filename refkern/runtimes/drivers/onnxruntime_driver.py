from __future__ import annotations

import ctypes
import json
import os
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()
facts: dict[str, Any] = {}
# The types that NumPy lacks, by their name in ml_dtypes: the TensorProto.DataType and the bit width.
EXTENDED_TYPES = {
    "bfloat16": (16, 16),
    "float8_e4m3fn": (17, 8),
    "float8_e4m3fnuz": (18, 8),
    "float8_e5m2": (19, 8),
    "float8_e5m2fnuz": (20, 8),
    "uint4": (21, 4),
    "int4": (22, 4),
    "float4_e2m1fn": (23, 4),
    "float8_e8m0fnu": (24, 8),
    "uint2": (25, 2),
    "int2": (26, 2),
}
EXTENDED_TYPE_NAMES = {f"tensor({name.replace('_', '')})": name for name in EXTENDED_TYPES}
EXTENDED_TYPE_NAMES["tensor(float8e8m0)"] = "float8_e8m0fnu"


def version() -> str:
    return f"onnxruntime {onnxruntime.__version__}"


def load(model_path: str, options: dict[str, Any]) -> tuple[Any, str]:
    provider, available = options.get("provider") or "CPU", onnxruntime.get_available_providers()
    providers = [
        name for name in available if name.lower() in (provider.lower(), f"{provider}ExecutionProvider".lower())
    ]
    if not providers:  # The runtime itself would silently fall back to the CPU.
        raise ValueError(f"no execution provider {provider}; this build has {', '.join(available)}")
    session_options = onnxruntime.SessionOptions()
    level = options.get("level", "ORT_ENABLE_ALL")
    session_options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    session_options.log_severity_level = 0 if options.get("log_passes") else 3
    session_options.optimized_model_filepath = options.get("optimized_path", "")
    if "profile" in options:
        session_options.enable_profiling, session_options.profile_file_prefix = True, options["profile"]
    # Its idle threads would otherwise take the cores on which refkern verifies the results.
    for key, value in {"session.intra_op.allow_spinning": "0", **options.get("config", {})}.items():
        session_options.add_session_config_entry(key, value)
    disabled = options.get("disabled", [])
    session = onnxruntime.InferenceSession(model_path, session_options, providers, disabled_optimizers=disabled)
    if providers[0] not in session.get_providers():
        raise ValueError(f"{providers[0]} could not be started")
    session.disable_fallback()  # Otherwise an error of the provider makes `run` retry on the CPU.
    return session, providers[0]


def run(model_path: str, inputs: dict[str, Any], outputs: list[str], options: dict[str, Any]) -> dict[str, Any]:
    cache = options.get("cache", {})
    if not cache:
        cache["session"], cache["provider"] = load(model_path, options)
    session = cache["session"]
    results = run_session(session, {name: encode_input(x) for name, x in inputs.items()}, outputs)
    facts["provider"] = cache["provider"]
    if "profile" in options:
        with open(session.end_profiling(), encoding="utf-8", errors="replace") as file:
            events = [event for event in json.load(file) if "provider" in event.get("args", {})]
        facts["kernels"] = sorted({(e["name"], e["args"]["op_name"], e["args"]["provider"]) for e in events})
    return results


def run_session(session: Any, inputs: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
    """Outputs of an extended type exist only as OrtValues, so they are omitted if another value cannot be one."""
    types = {argument.name: argument.type for argument in session.get_outputs() if argument.name in outputs}
    native = [name for name in outputs if types.get(name) not in EXTENDED_TYPE_NAMES]
    all_types = [*types.values(), *(argument.type for argument in session.get_inputs())]
    if native == outputs or any(not name.startswith("tensor") or "string" in name for name in all_types):
        return dict(zip(native, session.run(native, inputs))) if native else {}
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    values = {name: wrap(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
    return {name: decode_output(y) for name, y in zip(outputs, session.run_with_ort_values(outputs, values))}


def encode_input(x: Any) -> Any:
    type_name = (x.dtype.names or [x.dtype.name])[0] if isinstance(x, np.ndarray) else ""
    if type_name not in EXTENDED_TYPES:
        return x
    data_type, bit_width = EXTENDED_TYPES[type_name]
    bits = x.view(f"u{x.itemsize}")
    if bit_width < 8:  # The array keeps its shape, and the packed elements fill the start of its buffer.
        unpacked = np.unpackbits(bits.reshape(-1, 1), axis=1, count=bit_width, bitorder="little")
        bits = np.resize(np.packbits(unpacked, bitorder="little"), x.shape)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, data_type)


def decode_output(value: Any) -> Any:
    if value.data_type() not in EXTENDED_TYPE_NAMES:
        return value.numpy().copy()
    type_name, size = EXTENDED_TYPE_NAMES[value.data_type()], int(np.prod(value.shape()))
    bit_width = EXTENDED_TYPES[type_name][1]
    raw = np.frombuffer(ctypes.string_at(value.data_ptr(), (size * bit_width + 7) // 8) if size else b"", np.uint8)
    if bit_width < 8:
        unpacked = np.unpackbits(raw, count=size * bit_width, bitorder="little").reshape(size, bit_width)
        raw = np.packbits(unpacked, axis=1, bitorder="little")
    return raw.view([(type_name, f"u{(bit_width + 7) // 8}")]).reshape(value.shape())
