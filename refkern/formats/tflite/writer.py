"""Write graphs as a .tflite file."""

from collections.abc import Mapping

import numpy as np

from refkern.errors import UnsupportedError
from refkern.formats.tflite.buffers import encode_buffer
from refkern.formats.tflite.flatbuffer import UNKNOWN_FIELD_PREFIX, Record, encode
from refkern.formats.tflite.metadata import get_node_metadata
from refkern.formats.tflite.options import write_options
from refkern.formats.tflite.schema import OPERATORS
from refkern.formats.tflite.tensors import write_tensor
from refkern.ir.graph import Graph, Node, Tensor
from refkern_kernels._arrays import Array

_BUILTIN_CODES = {op: builtin_code for builtin_code, op in OPERATORS.items()}
_ALIGNMENT = 64


def write(graph: Graph, signatures: Mapping[str, Graph] | None = None, *, inline_limit: int = 15 << 27) -> bytes:
    """A model of this graph, any `signatures`, and their subgraphs. Tensors that nothing uses are left out.

    A flatbuffer is limited to 2 GB, so weights go after it if they exceed `inline_limit` bytes.
    """
    entries = [graph, *(signatures or {}).values()]
    writer = _Writer(list(dict.fromkeys(subgraph for entry in entries for subgraph in entry.walk())))
    model, contents = writer.write_model(signatures or {}), writer.contents
    size_hint = (1 << 12) + sum(256 * len(subgraph["tensors"]) for subgraph in model["subgraphs"])
    if (size := sum(raw.size for raw in contents)) <= inline_limit:
        return bytes(encode(model | {"buffers": [{}, *({"data": raw} for raw in contents)]}, size_hint + size))
    # Offsets have a fixed width, so a first pass gives the size of the flatbuffer.
    buffers = [{"offset": 1, "size": raw.size} for raw in contents]
    model["buffers"] = [{}, *buffers]
    end = len(encode(model, size_hint))
    pieces: list[bytes | memoryview] = []
    for buffer, raw in zip(buffers, contents):
        padding = -end % _ALIGNMENT
        pieces += [bytes(padding), raw.data]
        buffer["offset"], end = end + padding, end + padding + raw.size
    return b"".join([encode(model, size_hint), *pieces])


class _Writer:
    def __init__(self, graphs: list[Graph]) -> None:
        self.graphs = graphs
        self.contents: list[Array] = []
        self.buffer_indices: dict[tuple[int, str], tuple[int, Array]] = {}
        self.opcodes: dict[tuple[str, str, int], int] = {}
        self.indices: dict[Graph, dict[str, int]] = {}

    def write_model(self, signatures: Mapping[str, Graph]) -> Record:
        return {
            "version": 3,
            "subgraphs": [self.write_subgraph(graph) for graph in self.graphs],
            "operator_codes": [_write_operator_code(*code) for code in self.opcodes],
            "signature_defs": [self.write_signature(*entry) for entry in signatures.items()] or None,
        }

    def add_buffer(self, values: Array, type_name: str) -> int:
        """The index of a buffer with these values. An array that several tensors share is stored once."""
        if (key := (id(values), type_name)) not in self.buffer_indices:
            self.contents.append(encode_buffer(values, type_name))
            self.buffer_indices[key] = len(self.contents), values  # Holding the array keeps its id from being reused.
        return self.buffer_indices[key][0]

    def write_subgraph(self, graph: Graph) -> Record:
        used = {*graph.inputs, *graph.outputs}
        for node in graph.nodes:
            used.update(node.inputs, node.outputs, get_node_metadata(node).intermediates)
        names = [name for name in graph.tensors if name in used]
        tensors = [graph.tensors[name] for name in names]
        index = self.indices[graph] = {"": -1} | {name: i for i, name in enumerate(names)}

        def add_tensor(tensor: Tensor) -> int:
            if tensor.name and tensor.name in index:
                return index[tensor.name]
            tensors.append(tensor)
            index.setdefault(tensor.name, len(tensors) - 1)
            return len(tensors) - 1

        return {
            "name": graph.name,
            "tensors": [write_tensor(tensor, self.add_buffer, add_tensor) for tensor in tensors],
            "operators": [self.write_operator(node, index) for node in graph.nodes],
            "inputs": [index[name] for name in graph.inputs],
            "outputs": [index[name] for name in graph.outputs],
        }

    def write_operator(self, node: Node, index: dict[str, int]) -> Record:
        record = {
            "opcode_index": self.opcodes.setdefault((node.op, node.domain, node.version), len(self.opcodes)),
            "inputs": [index[name] for name in node.inputs],
            "outputs": [index[name] for name in node.outputs],
            "intermediates": [index[name] for name in get_node_metadata(node).intermediates] or None,
        }
        if node.domain:
            return record | {"custom_options": np.frombuffer(node.attributes.get("custom_options", b""), np.uint8)}
        if unknown := [name for name in node.attributes if name.startswith(UNKNOWN_FIELD_PREFIX)]:
            raise UnsupportedError(f"Cannot write {node}: its option '{unknown[0]}' is newer than refkern's schema.")
        return record | write_options(node.op, node.attributes, self.graphs)

    def write_signature(self, key: str, graph: Graph) -> Record:
        aliases = {name: alias for alias, name in graph.aliases.items()}

        def write_tensor_maps(names: tuple[str, ...]) -> list[Record]:
            return [{"name": aliases.get(name, name), "tensor_index": self.indices[graph][name]} for name in names]

        record = {"signature_key": key, "subgraph_index": self.graphs.index(graph)}
        return record | {"inputs": write_tensor_maps(graph.inputs), "outputs": write_tensor_maps(graph.outputs)}


def _write_operator_code(op: str, domain: str, version: int) -> Record:
    builtin_code = (
        _BUILTIN_CODES["CUSTOM" if domain else op]
        if not op.startswith("BUILTIN_")
        else int(op.removeprefix("BUILTIN_"))
    )
    code = {"deprecated_builtin_code": min(builtin_code, 127), "builtin_code": builtin_code, "version": version}
    return code | {"custom_code": op if domain else None}
