"""Refuse to pass TensorFlow the ops with which a graph could access files, the network or the process."""

import re

from refkern.errors import RefkernError
from refkern.formats.tensorflow.messages import GraphDef, Message
from refkern.ir.graph import Graph, Node

_EXTERNAL_OPS = re.compile(
    r"File(?!name|spec)|Save|Restore|Checkpoint|Reader|RecordInput|Dataset|Summary.*Writer|^Debug|PyFunc"
    r"|^(Abort|Copy|CopyHost|DecodeProtoV2|EncodeProto|FixedUnigramCandidateSampler|GenerateVocabRemapping"
    r"|ImmutableConst|LoadAndRemapMatrix|RemoteCall)$"
)


def extract_safe_functions(graph: Graph, library: bytes) -> list[Message]:
    """The functions of `library` that the graph calls. Raises if one of its nodes has external effects."""
    graphs = list(graph.walk())
    if node := next((node for subgraph in graphs for node in subgraph.nodes if _is_external_node(node)), None):
        raise RefkernError(
            f"{node} could access files or other programs, so refkern passes it to no runtime. "
            "Choose other ops with --op, or export the model without it."
        )
    called_names, library_proto = {subgraph.name for subgraph in graphs[1:]}, GraphDef().library.FromString(library)
    return [function for function in library_proto.function if function.signature.name in called_names]


def has_external_effects(op: str, output_stream: str) -> bool:
    """`output_stream` is the attribute of that name, which a print op has."""
    return output_stream.startswith("file:") or bool(_EXTERNAL_OPS.search(op))


def _is_external_node(node: Node) -> bool:
    return has_external_effects(node.op, str(node.attributes.get("output_stream")))
