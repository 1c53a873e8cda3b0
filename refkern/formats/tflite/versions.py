"""The newest version of each builtin op, as LiteRT 2.5.1 accepts them. A newer one may have other semantics."""

from refkern.formats.tflite.metadata import get_tensor_metadata
from refkern.ir.graph import Graph, Node

_OPS_BY_MAX_VERSION = {
    2: "COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG LOG_SOFTMAX RANGE "
    "REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE SQUEEZE WHERE",
    3: "ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN FLOOR_DIV GELU GREATER "
    "GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU RELU6 RNN RSQRT "
    "SPARSE_TO_DENSE SPLIT_V SUM TANH TILE TOPK_V2 UNIDIRECTIONAL_SEQUENCE_RNN",
    4: "BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT "
    "SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM",
    5: "ABS BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD BATCH_MATMUL DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    18: "FULLY_CONNECTED",
}
MAX_VERSIONS = {op: version for version, ops in _OPS_BY_MAX_VERSION.items() for op in ops.split()}


def get_unsupported_reason(node: Node, graph: Graph) -> str | None:
    """Why a node is newer than what the adapters were written for."""
    if not node.domain and node.version > (max_version := MAX_VERSIONS.get(node.op, 1)):
        return f"version {node.version} is not implemented; the maximum supported version is {max_version}"
    return None


def find_unsupported_tensor(node: Node, graph: Graph) -> str | None:
    """The reason, if one of the node's tensors has a type or quantization that is not implemented."""
    for name in node.inputs + node.outputs:
        if name and (feature := get_tensor_metadata(graph.get_tensor(name)).unsupported_feature):
            return f"tensor '{name}' has {feature}, which is not implemented"
    return None
