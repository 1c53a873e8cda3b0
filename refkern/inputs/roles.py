"""What a graph uses each of its inputs for, as far as generating a useful value depends on it."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from refkern.ir.graph import Graph, Node, Tensor
from refkern.ir.traits import CLAMPING, DATA_MOVEMENT, LINEAR, OpCategory
from refkern.ir.traversal import find_consumers
from refkern_kernels._arrays import Array

_STORAGE = DATA_MOVEMENT | {OpCategory.CAST, OpCategory.QUANTIZE, OpCategory.DEQUANTIZE}
_MAX_STORAGE_OPS = 4  # Between a stored constant and its use, as in Transpose, Quantize, Dequantize and Cast.
_PRESERVES_INDICES = DATA_MOVEMENT | CLAMPING | {OpCategory.CAST, OpCategory.SELECT, OpCategory.SLICE}
_PRESERVES_RANK = {OpCategory.IDENTITY, OpCategory.CAST, OpCategory.PAD} | CLAMPING
_PRESERVES_RANK |= {OpCategory.ADD, OpCategory.SUBTRACT, OpCategory.MULTIPLY, OpCategory.DIVIDE}
_STATE_NAME = re.compile("past|cache|state")
# What distinguishes the name of a state input from that of the output that holds its next value.
_DIRECTION_WORDS = re.compile(
    r"^serving_default_|:\d+$|key_values|past|present|updated|new|next|(?:in|out)(?:put)?(?![a-z])"
)


def is_padding_mask(tensor: Tensor) -> bool:
    """No graph marks its attention mask, so its name has to."""
    return "mask" in tensor.name.lower() and not tensor.quantization and len(tensor.shape or ()) == 2


def is_position_index(tensor: Tensor) -> bool:
    is_integer = tensor.dtype is not None and tensor.dtype.kind == "i" and not tensor.quantization
    return is_integer and bool(re.search(r"position|pos(?![a-z])", tensor.name.lower()))


def find_state_outputs(graph: Graph) -> dict[str, str]:
    """For each KV-cache or state input, the output that holds its next value: `present.0.key` for `past.0.key`."""

    def normalize(name: str) -> str:
        name = _DIRECTION_WORDS.sub("", re.sub(r"N$", "", name).lower())
        return re.sub(r"[\W_]+", "_", name).strip("_")

    names = {name: name for name in (*graph.inputs, *graph.outputs)} | graph.aliases
    outputs = {normalize(alias): name for alias, name in names.items() if name in graph.outputs}
    return {
        name: outputs[normalize(alias)]
        for alias, name in names.items()
        if name in graph.inputs and _STATE_NAME.search(alias.lower()) and normalize(alias) in outputs
    }


def find_index_limits(graph: Graph) -> dict[str, int]:
    """For each input that indexes constant tables, such as token ids, the row count of the smallest of them."""
    consumers, producers, limits = find_consumers(graph), graph.producers, dict[str, int]()
    for tensor in graph.required_inputs:
        row_counts: list[int] = [
            _get_row_count(node, table.shape)
            for node, name in _iter_uses(consumers, tensor.name, _PRESERVES_INDICES)
            if node.category is OpCategory.GATHER
            for index, table in _iter_constant_operands(graph, producers, node, name)
            if index == 0 or table.dtype not in (np.int32, np.int64)  # Otherwise the input is the table.
        ]
        if row_counts and all(row_counts) and not tensor.quantization:
            limits[tensor.name] = min(row_counts)
    return limits


def find_window_caches(graph: Graph) -> dict[str, int]:
    """For each KV cache that holds only a sliding window, and so has a fixed length, the size of that window."""
    states = find_state_outputs(graph)
    return {
        name: node.attributes.get("local_window_size", 0)
        for node in graph.nodes
        if node.category is OpCategory.ATTENTION and node.attributes.get("sliding_window_cache")
        for name in node.inputs
        if name in states
    }


def find_weight_shape(graph: Graph, tensor: Tensor) -> tuple[int, ...] | None:
    """The shape of the weights of the first convolution or matrix product that consumes the input."""
    producers = graph.producers
    for node, name in _iter_uses(find_consumers(graph), tensor.name, _PRESERVES_RANK):
        if node.category in LINEAR:
            return next((w.shape for _, w in _iter_constant_operands(graph, producers, node, name)), None)
    return None


def _iter_uses(
    consumers: dict[str, list[Node]], name: str, through: Collection[OpCategory]
) -> Iterator[tuple[Node, str]]:
    """Each node that the tensor `name` reaches via ops of the categories `through`, with the operand that it became."""
    names = [name]
    for name in names:
        for node in consumers.get(name, ()):
            yield node, name
            if node.category in through:
                names += [output for output in node.outputs if output not in names]


def _iter_constant_operands(
    graph: Graph, producers: dict[str, Node], node: Node, excluded: str
) -> Iterator[tuple[int, Array]]:
    """The constants, possibly stored quantized, among the node's first two operands, each with its index."""
    for index, name in enumerate(node.inputs[:2]):
        if name == excluded:
            continue
        permutations = []
        for _ in range(_MAX_STORAGE_OPS):
            if (producer := producers.get(name)) and producer.category in _STORAGE and producer.inputs:
                name = producer.inputs[0]
                permutations.append(producer.attributes.get("perm"))
        data = graph.get_tensor(name).data
        if (producer := producers.get(name)) and producer.category is OpCategory.CONSTANT:
            data = producer.attributes.get("value")
        if isinstance(data, np.ndarray) and data.size > 1:
            for permutation in filter(None, reversed(permutations)):  # A tied embedding is stored transposed.
                data = data.transpose(permutation) if sorted(permutation) == [*range(data.ndim)] else data
            yield index, data


def _get_row_count(gather: Node, table_shape: tuple[int, ...]) -> int:
    axis = gather.attributes.get("axis", 0)
    return table_shape[axis] if isinstance(axis, int) and -len(table_shape) <= axis < len(table_shape) else 0
