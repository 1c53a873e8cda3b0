"""LiteRT's CompiledModel API, through which its accelerators are reached."""

from __future__ import annotations

import pathlib
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert import compiled_model as litert
from ai_edge_litert import schema_py_generated as schema

facts: dict[str, Any] = {}


def version() -> str:
    return f"ai-edge-litert {ai_edge_litert.__version__} CompiledModel"


def run(model_path: str, inputs: dict[str, Any], outputs: list[str], options: dict[str, Any]) -> dict[str, Any]:
    facts["provider"] = options["provider"].upper()
    cache, shapes = options.get("cache", {}), [x.shape for x in inputs.values()]
    if any(x.dtype.kind in "OSU" for x in inputs.values()):
        raise ValueError("CompiledModel's Python API takes no string tensors")
    if cache.get("shapes") != shapes:
        cache.update(shapes=shapes, loaded=load(model_path, shapes, options))
    model, signature_index, input_indices, output_indices = cache["loaded"]
    input_buffers = model.create_input_buffers(signature_index)
    output_buffers = model.create_output_buffers(signature_index)
    for index, x in zip(input_indices, inputs.values()):
        input_buffers[index].write(np.frombuffer(x.tobytes(), np.uint8))  # Its typed access lacks int16.
    model.run_by_index(signature_index, input_buffers, output_buffers)
    return {name: read_buffer(output_buffers[index]) for name, index in zip(outputs, output_indices)}


def load(model_path: str, shapes: list[Any], options: dict[str, Any]) -> tuple[Any, int, list[int], list[int]]:
    provider = options["provider"].upper()
    accelerator = litert.HardwareAccelerator[provider]
    settings = litert.Options(accelerator)  # For GPU and NPU without the CPU flag, which would permit a fallback.
    if "kernel_mode" in options:
        settings.cpu_options.kernel_mode = litert.CpuKernelMode[options["kernel_mode"]]
    if provider == "GPU":
        settings.gpu_options.enforce_f32 = not options.get("float16")
    try:
        model: Any = litert.CompiledModel.from_file(model_path, options=settings)
    except RuntimeError as error:  # Its own message is often just a list of source lines.
        raise ValueError(f"the {provider} accelerator is unavailable or does not support every op: {error}") from None
    signature_index, input_indices, output_indices = find_signature(model, model_path)
    buffers = model.create_input_buffers(signature_index)
    for index, shape in zip(input_indices, shapes):
        if tuple(buffers[index].get_tensor_details()["shape"]) != shape:
            model.resize_input_tensor(index, shape, signature_index, strict=False)
    if provider != "CPU":
        require_full_delegation(model, accelerator)
    return model, signature_index, input_indices, output_indices


def require_full_delegation(model: Any, accelerator: Any) -> None:
    """LiteRT counts the delegated ops but does not name them, so a partial result could not be attributed."""
    metrics = model.get_delegation_metrics()
    entries = [entry for entry in metrics["accelerators"] if entry["hardware_type"] == accelerator]
    delegated_count = sum(entry["delegated_node_count"] for entry in entries)
    if not delegated_count or delegated_count < metrics["total_node_count"] or not model.is_non_cpu_fully_accelerated():
        raise ValueError(
            f"the {accelerator.name} accelerator took {delegated_count} of {metrics['total_node_count']} ops, "
            "and the others would run on the CPU; select the supported ops with --op"
        )


def find_signature(model: Any, model_path: str) -> tuple[int, list[int], list[int]]:
    """The signature of subgraph 0, and the index in it of each of that subgraph's inputs and outputs."""
    root = schema.Model.GetRootAs(pathlib.Path(model_path).read_bytes())
    subgraph = root.Subgraphs(0)
    definitions = [root.SignatureDefs(index) for index in range(root.SignatureDefsLength())]
    if not definitions:
        return 0, list(range(subgraph.InputsLength())), list(range(subgraph.OutputsLength()))
    definition = next((definition for definition in definitions if definition.SubgraphIndex() == 0), None)
    if definition is None:
        raise ValueError("CompiledModel runs only signatures, and subgraph 0 has none")
    signature_index = model.get_signature_index(definition.SignatureKey().decode())
    signature = model.get_signature_by_index(signature_index)

    def find_indices(field: str) -> list[int]:
        def read_vector(table: Any) -> list[Any]:
            return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]

        names = {entry.TensorIndex(): entry.Name().decode() for entry in read_vector(definition)}
        return [signature[field.lower()].index(names[tensor_index]) for tensor_index in read_vector(subgraph)]

    return signature_index, find_indices("Inputs"), find_indices("Outputs")


def read_buffer(buffer: Any) -> Any:
    details = buffer.get_tensor_details()
    dtype = np.dtype(details["dtype"])
    return buffer.read(int(np.prod(details["shape"])) * dtype.itemsize, np.uint8).view(dtype).reshape(details["shape"])
