"""Read from a quantized model how each node of its source is rounded."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from refkern.analysis.equivalence.comparison import compare_models
from refkern.analysis.equivalence.feeds import SamplePairing
from refkern.analysis.equivalence.sources import ModelSource, prepare_model
from refkern.analysis.equivalence.values import decode, is_numeric_array
from refkern.analysis.tuning.simulation import Sample, compute_output_error
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame
from refkern.execution.mixed_precision import NodeRoundings, Rounding
from refkern.inputs.binding import Feed
from refkern.ir.graph import Node, Value
from refkern.ir.traits import OpCategory
from refkern.ir.traversal import find_consumers
from refkern.model import Model

_CONVERSIONS = {OpCategory.QUANTIZE, OpCategory.DEQUANTIZE}


def read_node_roundings(source: Model, quantized: Model, feed: Feed) -> dict[Node, NodeRoundings]:
    graph, roundings = quantized.graph, _observe_roundings(source, quantized, feed)
    producers, consumers = graph.producers, find_consumers(graph)

    def find_operand_rounding(name: str) -> Rounding | None:
        is_dequantized = name in producers and producers[name].category is OpCategory.DEQUANTIZE
        return roundings.get(producers[name].inputs[0] if is_dequantized else name)

    def find_result_rounding(name: str) -> Rounding | None:
        quantizers = (node.outputs[0] for node in consumers[name] if node.category is OpCategory.QUANTIZE)
        return roundings.get(name) or roundings.get(next(quantizers, ""))

    def map_names(names: Sequence[str], found: Sequence[Rounding | None]) -> dict[str, Rounding]:
        return {name: rounding for name, rounding in zip(names, found) if name and rounding}

    return {
        source_node: NodeRoundings(
            map_names(source_node.inputs, list(map(find_operand_rounding, node.inputs))),
            map_names(source_node.outputs, list(map(find_result_rounding, node.outputs))),
            any(name in roundings for name in node.inputs),
        )
        for source_node, node in _pair_nodes(source, quantized, feed).items()
    }


def compute_model_error(source: Model, converted: Model, sample: Sample) -> float:
    """The error of the worst output or part of `source`, from a run of the file `converted` itself."""
    converted.reset()
    stored = converted.run(_convert_inputs(source, converted, sample.feed))
    outputs = {name: decode(y, converted.graph.get_tensor(name).quantization) for name, y in stored.items()}
    # A converter may rename and reorder the outputs.
    renamed = [y for name, y in outputs.items() if name not in sample.expected and is_numeric_array(y)]
    for name, expected in sample.expected.items():
        if name not in outputs and renamed:
            outputs[name] = renamed[int(np.argmin([compute_output_error(y, expected) for y in renamed]))]
    return sample.compute_error(outputs)


def _convert_inputs(source: Model, converted: Model, feed: Feed) -> Mapping[str, Value]:
    return SamplePairing(source.graph, converted.graph).bind(feed.values).converted.values


def _observe_roundings(source: Model, quantized: Model, feed: Feed) -> dict[str, Rounding]:
    """The type of each quantized tensor of the main graph."""
    roundings: dict[str, Rounding] = {}
    distinct: dict[object, Rounding] = {}

    def observe(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
        if frame.parent or not (equivalent := quantized.format.get_float_equivalent(executor, operands, results)):
            return
        node = executor.node
        for names, values, found in (
            (node.inputs, operands, equivalent.inputs),
            (node.outputs, results, equivalent.outputs),
        ):
            for position, (name, x) in enumerate(zip(names, values)):
                if (quantization := found.get(position)) and isinstance(x, np.ndarray):
                    scale, zero_point = quantization.scale, quantization.zero_point
                    key = (x.dtype, scale.item(), zero_point.item()) if scale.size == 1 else name
                    roundings.setdefault(name, distinct.setdefault(key, Rounding(x.dtype, quantization)))

    quantized.reset()
    quantized.run(_convert_inputs(source, quantized, feed), observer=observe)
    return roundings


def _pair_nodes(source: Model, quantized: Model, feed: Feed) -> dict[Node, Node]:
    """The quantized model's node for each of the source's: by name or, failing that, by the matching of `diff`."""
    nodes = [node for node in quantized.graph.nodes if node.category not in _CONVERSIONS]
    name_counts = Counter(node.name for node in source.graph.nodes)
    by_name = {(node.name, node.op): node for node in source.graph.nodes if name_counts[node.name] == 1}
    by_output = {(node.outputs, node.op): node for node in source.graph.nodes}
    pairs = {
        namesake: node
        for node in nodes
        if (namesake := by_name.get((node.name, node.op)) or by_output.get((node.outputs, node.op)))
    }
    if not (unpaired := set(nodes) - set(pairs.values())):
        return pairs
    sample = SamplePairing(source.graph, quantized.graph).bind(feed.values)
    producers = source.graph.producers
    for match in compare_models(ModelSource(source), prepare_model(quantized), sample).matching.matches:
        if match.node and match.node in unpaired and (origin := producers.get(match.source[0])):
            # The match is the result of a clamp if the quantized type's range replaces that.
            if origin.category is OpCategory.CLAMP and match.node.category is not OpCategory.CLAMP:
                origin = producers.get(origin.inputs[0], origin)
            pairs.setdefault(origin, match.node)
    return pairs
