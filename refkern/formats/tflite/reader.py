"""Read a .tflite file into graphs."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from refkern.errors import RefkernError
from refkern.formats.tflite.buffers import Buffers
from refkern.formats.tflite.flatbuffer import Record, decode, get_integers
from refkern.formats.tflite.metadata import FileMetadata, NodeMetadata
from refkern.formats.tflite.normalization import read_normalizations
from refkern.formats.tflite.options import read_options
from refkern.formats.tflite.schema import OPERATORS
from refkern.formats.tflite.tensors import read_tensors
from refkern.ir.graph import Graph, ModelFile, Node


def read(source: Path | bytes) -> ModelFile:
    content = memoryview(source) if isinstance(source, bytes) else np.memmap(source, mode="r").data
    model = decode(content)
    if not model.get("subgraphs"):
        raise RefkernError("The model has no graph. Export it again.")
    buffers = Buffers(model, content, source)
    opcodes = [_read_operator_code(code) for code in model.get("operator_codes", ())]
    graphs = [Graph(record.get("name", ""), [], {}, (), ()) for record in model["subgraphs"]]
    for graph, record in zip(graphs, model["subgraphs"]):
        _read_subgraph(graph, record, opcodes, graphs, buffers)
    metadata = {
        entry.get("name", ""): buffers.read_bytes(entry.get("buffer", 0)) for entry in model.get("metadata", ())
    }
    if (description := metadata.get("TFLITE_METADATA")) is not None:
        read_normalizations(bytes(description), graphs[0])
    return ModelFile(
        source, _read_signatures(model, graphs), metadata=FileMetadata(metadata), external_files=buffers.files.paths
    )


def _read_operator_code(code: Record) -> tuple[str, str, int]:
    builtin_code = max(code.get("builtin_code", 0), code.get("deprecated_builtin_code", 0))
    op, version = OPERATORS.get(builtin_code, f"BUILTIN_{builtin_code}"), code.get("version", 1)
    return (code.get("custom_code", ""), "custom", version) if op == "CUSTOM" else (op, "", version)


def _read_subgraph(
    graph: Graph, record: Record, opcodes: list[tuple[str, str, int]], graphs: list[Graph], buffers: Buffers
) -> None:
    stored = record.get("tensors", [])
    names = _make_unique_names([tensor.get("name", "") for tensor in stored])
    graph.tensors = dict(zip(names, read_tensors(stored, names, buffers)))

    def read_names(record: Record, field: str) -> tuple[str, ...]:
        indices = get_integers(record, field)
        if indices and not -1 <= min(indices) <= max(indices) < len(names):
            raise ValueError(f"it uses the tensors {list(indices[:8])}, but has only {len(names)}")
        return tuple(["" if index == -1 else names[index] for index in indices])

    graph.inputs, graph.outputs = read_names(record, "inputs"), read_names(record, "outputs")
    for index, operator in enumerate(record.get("operators", ())):
        op, domain, version = opcodes[operator.get("opcode_index", 0)]
        inputs, outputs = read_names(operator, "inputs"), read_names(operator, "outputs")
        attributes = _read_custom_options(operator, buffers) if domain else read_options(op, operator, graphs)
        metadata = NodeMetadata(read_names(operator, "intermediates"))
        name = outputs[0] if outputs else ""
        graph.nodes.append(Node(index, op, name, inputs, outputs, attributes, version, domain, metadata=metadata))
    _apply_defaults(graph)


def _make_unique_names(names: list[str]) -> list[str]:
    """Replace each empty or duplicate name with `#index`."""
    counts = Counter(names)
    counts.update(f"#{i}" for i, name in enumerate(names) if name != f"#{i}" and (not name or counts[name] > 1))
    return [name if name and counts[name] == 1 else f"#{i}" for i, name in enumerate(names)]


def _read_custom_options(operator: Record, buffers: Buffers) -> Record:
    raw = operator.get("custom_options", ())
    if (offset := operator.get("large_custom_options_offset", 0)) > 1:
        raw = buffers.read_range(offset, operator.get("large_custom_options_size", 0))
    return {"custom_options": raw.tobytes()} if len(raw) else {}


def _apply_defaults(graph: Graph) -> None:
    """Implicit defaults: an input without a shape is a scalar, and an empty constant has no buffer."""
    for tensor in map(graph.get_tensor, graph.inputs):
        tensor.shape = tensor.shape or ()
    stored = {name for node in graph.nodes for name in node.inputs} - {*graph.inputs, *graph.producers}
    for tensor in map(graph.get_tensor, stored):
        if tensor.data is None and 0 in (tensor.shape or ()) and tensor.dtype is not None and not tensor.is_variable:
            tensor.data = np.zeros(tensor.stored_shape or (), tensor.dtype)


def _read_signatures(model: Record, graphs: list[Graph]) -> dict[str, Graph]:
    """Subgraph 0 comes first, because an interpreter runs it when no signature is named."""
    signatures = {}
    for signature in sorted(model.get("signature_defs", ()), key=lambda s: s.get("subgraph_index", 0)):
        graph = graphs[signature.get("subgraph_index", 0)]
        tensor_maps, names = [*signature.get("outputs", ()), *signature.get("inputs", ())], list(graph.tensors)
        aliases = {tensor_map.get("name", ""): names[tensor_map.get("tensor_index", 0)] for tensor_map in tensor_maps}
        signatures[signature.get("signature_key", "")] = replace(graph, aliases=aliases)
    if any(graph.nodes is graphs[0].nodes for graph in signatures.values()):
        return signatures
    return {"main": graphs[0], **signatures}
