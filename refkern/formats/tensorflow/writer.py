"""Write a graph as a frozen GraphDef. Every tensor keeps its name."""

from refkern.formats.tensorflow.messages import GraphDef, Message
from refkern.formats.tensorflow.metadata import get_node_metadata, get_tensor_metadata
from refkern.formats.tensorflow.reader import OUTPUTS_ATTRIBUTE, TENSOR_NAME_ATTRIBUTE
from refkern.formats.tensorflow.references import get_node_name
from refkern.formats.tensorflow.side_effects import extract_safe_functions
from refkern.formats.tensorflow.tensors import encode_dtype, write_array, write_shape
from refkern.ir.graph import Graph, ModelFile, Tensor


def write(model_file: ModelFile, graph: Graph) -> bytes:
    """Constants that no node reads are left out. Any node of the graph can be fetched."""
    proto, produced = GraphDef(), graph.producers
    used = {*graph.outputs, *(name for node in graph.nodes for name in node.dependencies)}
    constants = [graph.tensors[name] for name in graph.constants if name in used and name not in produced]
    sources = {tensor.name: _add_source_node(tensor, proto) for tensor in (*graph.required_inputs, *constants)}

    def format_control_inputs(dependencies: tuple[str, ...]) -> list[str]:
        present = (name for name in dependencies if name in produced or name in sources)
        return [f"^{sources[name].name if name in sources else get_node_name(name)}" for name in present]

    for tensor in constants:
        sources[tensor.name].input.extend(format_control_inputs(get_tensor_metadata(tensor).control_dependencies))
    for node in graph.nodes:
        node_proto = proto.node.add()
        node_proto.ParseFromString(get_node_metadata(node).proto)
        node_proto.name, node_proto.device = node.name, ""
        node_proto.attr.pop("_class", None)  # It names other nodes, which may be gone.
        node_proto.input[:] = [sources[name].name if name in sources else name for name in node.inputs]
        # A Merge takes either branch, so it must not depend on the control inputs of both.
        node_proto.input.extend(format_control_inputs(node.implicit_inputs) if node.op != "Merge" else ())
    proto.node.add(name=OUTPUTS_ATTRIBUTE[1:], op="NoOp").attr[OUTPUTS_ATTRIBUTE].list.s.extend(
        map(str.encode, graph.outputs)
    )
    if graph.nodes:
        metadata = get_node_metadata(graph.nodes[0])
        proto.versions.producer = metadata.producer_version
        proto.library.function.extend(extract_safe_functions(graph, metadata.library))
    return proto.SerializeToString()


def _add_source_node(tensor: Tensor, proto: Message) -> Message:
    name = tensor.name.removesuffix(":0").replace(":", "/output_")
    node = proto.node.add(name=name, op="Placeholder" if tensor.data is None else "Const")
    if f"{name}:0" != tensor.name:
        node.attr[TENSOR_NAME_ATTRIBUTE].s = tensor.name.encode()
    if tensor.data is None:
        node.attr["dtype"].type = encode_dtype(tensor.dtype)
        write_shape(tensor.shape, node.attr["shape"].shape)
    else:
        node.attr["dtype"].type = encode_dtype(tensor.data.dtype)
        write_array(tensor.data, node.attr["value"].tensor)
    return node
