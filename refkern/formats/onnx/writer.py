"""Write a graph as an .onnx file.

Unused constants are omitted. An output without a declared type is left for runtimes to infer.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from refkern.errors import RefkernError
from refkern.formats.onnx import wire
from refkern.formats.onnx.metadata import get_model_metadata, get_node_metadata, get_tensor_metadata
from refkern.formats.onnx.reader import BODY
from refkern.formats.onnx.tensors import get_bit_width
from refkern.io.atomic import open_atomic
from refkern.io.weight_files import WeightFiles, WeightLocation
from refkern.ir.graph import Graph, ModelFile, Node, Tensor
from refkern_kernels._arrays import Array

MAX_FILE_BYTES = 2**31 - 1  # Protobuf's limit.
MIN_EXTERNAL_BYTES = 1024


def write(model_file: ModelFile, graph: Graph) -> bytes:
    """The serialized model. The weights are copied only once."""
    chunks = _encode_model(model_file, graph, None)
    if sum(map(len, chunks)) > MAX_FILE_BYTES:
        raise RefkernError("These ops hold over 2 GB of weights, too much for one ONNX file. Select fewer with --op.")
    return b"".join(chunks)


def write_to(
    model_file: ModelFile,
    graph: Graph,
    path: Path,
    weight_files: WeightFiles | None = None,
    *,
    max_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write a file. Its weights go to `weight_files`, or to NAME.data if the file would exceed `max_bytes`."""
    chunks = _encode_model(model_file, graph, weight_files)
    if sum(map(len, chunks)) > max_bytes:
        data_file = WeightFiles(lambda: path.with_name(f"{path.name}.data"), MIN_EXTERNAL_BYTES)
        chunks = _encode_model(model_file, graph, data_file)
    with open_atomic(path) as file:
        file.writelines(chunks)


def build_node_proto(node: Node) -> onnx.NodeProto:
    metadata = get_node_metadata(node)
    overload, types = metadata.overload or None, metadata.attribute_types
    proto = helper.make_node(node.op, node.inputs, node.outputs, node.name, domain=node.domain, overload=overload)
    for name, value in node.attributes.items():
        if name != BODY:
            proto.attribute.append(
                helper.make_attribute(name, _convert_attribute(value, types.get(name)), None, types.get(name))
            )
    return proto


def _encode_model(model_file: ModelFile, graph: Graph, weight_files: WeightFiles | None) -> wire.Chunks:
    metadata = get_model_metadata(model_file)
    # Before IR version 4, every initializer had to be listed as an input too.
    header, model = onnx.ModelProto(ir_version=max(metadata.ir_version, 4)), onnx.ModelProto()
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in metadata.opsets.items())
    if any(BODY in node.attributes for subgraph in graph.walk() for node in subgraph.nodes):
        model.functions.extend(map(onnx.FunctionProto.FromString, metadata.functions))
    constants, structure = _find_used_constants(graph), _build_graph_proto(graph)
    if metadata.ir_version >= 4:  # From then on, an initializer that is also an input can be overridden.
        inputs = (
            tensor for tensor in map(graph.get_tensor, graph.inputs) if tensor.data is None or tensor.name in constants
        )
        structure.ClearField("input")
        structure.input.extend(map(_build_value_info, inputs))
    body: wire.Chunks = [structure.SerializeToString()]
    if weight_files:
        weight_files.add((data for data in constants.values() if data.dtype.kind not in "OSU"), _get_raw_data)
    for name, data in constants.items():
        location = weight_files.get_location(data) if weight_files else None
        body += wire.encode_field(wire.INITIALIZER, _encode_tensor(name, data, location))
    return [header.SerializeToString(), *wire.encode_field(wire.GRAPH, body), model.SerializeToString()]


def _encode_tensor(name: str, data: Array, location: WeightLocation | None) -> wire.Chunks:
    if data.dtype.kind in "OSU":
        return [numpy_helper.from_array(data, name).SerializeToString()]
    tensor = onnx.TensorProto(name=name, dims=data.shape, data_type=helper.np_dtype_to_tensor_dtype(data.dtype))
    if not location:
        return [tensor.SerializeToString(), *wire.encode_field(wire.RAW_DATA, [_get_raw_data(data)])]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", location.path.name), ("offset", location.offset), ("length", location.length):
        tensor.external_data.add(key=key, value=str(value))
    return [tensor.SerializeToString()]


def _get_raw_data(data: Array) -> memoryview:
    if get_bit_width(data.dtype) < 8:
        return memoryview(numpy_helper.from_array(data).raw_data)
    return data.ravel().view(np.uint8).data


def _find_used_constants(graph: Graph) -> dict[str, Array]:
    used = {*graph.outputs, *(name for node in graph.nodes for name in node.dependencies)}
    return {name: data for name, data in graph.constants.items() if name in used}


def _build_graph_proto(graph: Graph) -> onnx.GraphProto:
    return helper.make_graph(
        [build_node_proto(node) for node in graph.nodes],
        graph.name or "graph",
        [_build_value_info(tensor) for tensor in graph.required_inputs],
        [_build_value_info(graph.get_tensor(name)) for name in graph.outputs],
    )


def _build_value_info(tensor: Tensor) -> onnx.ValueInfoProto:
    if type_proto := get_tensor_metadata(tensor).type_proto:
        return helper.make_value_info(tensor.name, onnx.TypeProto.FromString(type_proto))
    if tensor.dtype is None:
        return helper.make_empty_tensor_value_info(tensor.name)
    declared = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)
    if tensor.container:
        wrap = {"sequence": helper.make_sequence_type_proto, "optional": helper.make_optional_type_proto}
        declared = wrap[tensor.container](declared)
    return helper.make_value_info(tensor.name, declared)


def _convert_attribute(value: Any, attribute_type: int | None) -> Any:
    if attribute_type in (onnx.AttributeProto.INTS, onnx.AttributeProto.FLOATS):
        return value
    if isinstance(value, list):
        return [_convert_attribute(item, attribute_type) for item in value]
    if isinstance(value, Graph):
        proto = _build_graph_proto(value)
        proto.initializer.extend(
            numpy_helper.from_array(data, name) for name, data in _find_used_constants(value).items()
        )
        return proto
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if attribute_type in (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS):
        indices = np.flatnonzero(value)
        values = numpy_helper.from_array(value.flat[indices])
        return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), value.shape)
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
