"""Which tensors ONNX Runtime's static quantizer and float16 converter round, and how to exclude nodes from them."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx.defs

from refkern.errors import RefkernError
from refkern.execution.mixed_precision import (
    Float16Converter,
    LinearLayer,
    MixedPrecisionTools,
    NodeRoundings,
    QuantizedGraph,
    Rounding,
    RoundingPoint,
    Snippet,
    format_name_list,
)
from refkern.formats.onnx.mixed_precision_graphs import build_float16_graph, build_model_file, build_qdq_graph
from refkern.ir.graph import Graph, Node, Tensor
from refkern.ir.traits import OpCategory
from refkern.ir.traversal import find_consumers

# `quantize_static` quantizes every float operand and result of these ops.
_QUANTIZED_OPS = {
    "Add", "ArgMax", "BatchNormalization", "Concat", "Conv", "ConvTranspose", "CumSum", "EmbedLayerNormalization",
    "Gemm", "GlobalAveragePool", "InstanceNormalization", "LayerNormalization", "LeakyRelu", "MatMul", "Mul", "Pad",
    "Sigmoid", "Softmax", "Split"
}  # fmt: skip
# It quantizes the result of these only if their data operands are quantized already.
_PROPAGATING_OPS = {
    "AveragePool", "Clip", "Flatten", "Gather", "GatherElements", "MaxPool", "Relu", "Reshape", "Resize", "Slice",
    "Squeeze", "TopK", "Transpose", "Unsqueeze", "Where"
}  # fmt: skip
# The result's scale is the operand's, or fixed, only while the op is quantized. Otherwise it is calibrated.
_DERIVED_SCALE_CATEGORIES = {OpCategory.SLICE, OpCategory.GATHER, OpCategory.SOFTMAX}
# The converter's default `op_block_list`, without the ops of ai.onnx.ml.
_FLOAT32_OPS = {
    "CumSum", "Max", "Min", "NonMaxSuppression", "RandomUniformLike", "Range", "RoiAlign", "TopK", "Upsample"
}  # fmt: skip
_INTEGER_OPS = {"ConvInteger", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulNBits"}
_QUANT_TYPES = {"float8_e4m3fn": "QFLOAT8E4M3FN"} | {
    f"{sign.lower()}int{bits}": f"Q{sign}Int{bits}" for sign in ("", "U") for bits in (4, 8, 16)
}


def get_node_name(node: Node) -> str:
    """The snippets name a node that has no name after its first output."""
    return node.name or node.outputs[0]


def find_linear_layer(node: Node, tensors: Mapping[str, Tensor]) -> LinearLayer | None:
    if node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    x, w, y = (tensors[name].stored_shape or (1,) for name in (*node.inputs[:2], node.outputs[0]))
    if node.op == "ConvTranspose":
        return LinearLayer(node.inputs[1], 1, math.prod(x) * math.prod(w[1:]))
    if node.op == "Conv" or node.attributes.get("transB"):
        return LinearLayer(node.inputs[1], 0, math.prod(y) * math.prod(w[1:]))
    return LinearLayer(node.inputs[1], len(w) - 1, math.prod(y) * w[-2:][0])


def list_quantization_points(quantized: QuantizedGraph) -> list[RoundingPoint]:
    """One QDQ pair serves all consumers, so a tensor is rounded while any quantized node reads or writes it."""
    if integer_nodes := [node for node in quantized.converted.nodes if _is_integer_op(node)]:
        raise RefkernError(
            f"The quantized model's {integer_nodes[0]} computes on integers, expected QuantizeLinear and "
            "DequantizeLinear around float ops. Quantize with quantize_static and QuantFormat.QDQ."
        )
    graph, roundings = quantized.source, _collect_roundings(quantized)
    owners: dict[str, set[Node]] = defaultdict(set)
    producer_owners: dict[str, frozenset[Node]] = {}
    for node in graph.nodes:
        if _is_quantized(node, quantized, roundings):
            causes = {node}
            for name in roundings.keys() & node.inputs:
                owners[name].add(node)
        elif node.op in _PROPAGATING_OPS:
            operands = [owners[name] for name in (node.inputs[1:] if node.op == "Where" else node.inputs[:1])]
            causes = set().union(*operands) if all(operands) else set()
        else:
            continue
        for name in node.outputs:
            owners[name] |= causes
            if node.category in _DERIVED_SCALE_CATEGORIES and causes:
                producer_owners[name] = frozenset(causes)
    points, consumers, producers = [], find_consumers(graph), graph.producers
    for name, rounding in roundings.items():
        # With other op types than the default ones, any neighbor may be the reason.
        causes = owners[name] or {node for node in (producers.get(name), *consumers[name]) if node}
        if name in producer_owners and causes != producer_owners[name]:
            points.append(RoundingPoint(name, rounding, producer_owners[name]))
            rounding = quantized.calibrate(name, rounding)
        points.append(RoundingPoint(name, rounding, frozenset(causes)))
    return _tie_weights_to_activations(graph, points)


def _tie_weights_to_activations(graph: Graph, points: list[RoundingPoint]) -> list[RoundingPoint]:
    """On loading a model, ONNX Runtime quantizes the float weights of a Conv or Gemm between two QDQ pairs.

    So those weights stay in float only if the op's input or its result does too.
    """
    by_tensor, consumers = {point.tensor: point for point in points}, find_consumers(graph)
    tied: dict[RoundingPoint, RoundingPoint] = {}
    for node in (node for node in graph.nodes if node.op in ("Conv", "ConvTranspose", "Gemm")):
        results = [node.outputs[0]]
        while [x.category for x in consumers[results[-1]]] == [OpCategory.CLAMP]:
            results += consumers[results[-1]][0].outputs
        before, after = (
            frozenset(owner for name in names if name in by_tensor for owner in by_tensor[name].owners)
            for names in (node.inputs[:1], results)
        )
        for point in (by_tensor[name] for name in node.inputs[1:] if name in by_tensor and before and after):
            tied[point] = replace(point, owners=point.owners | before, other_owners=point.owners | after)
    return [tied.get(point, point) for point in points]


def _is_integer_op(node: Node) -> bool:
    is_conversion = node.category in (OpCategory.QUANTIZE, OpCategory.DEQUANTIZE)
    return node.op in _INTEGER_OPS or ("quantized" in node.traits.kinds and not is_conversion)


def _collect_roundings(quantized: QuantizedGraph) -> dict[str, Rounding]:
    consumers = find_consumers(quantized.source)
    roundings: dict[str, Rounding] = {}
    for stored in quantized.nodes.values():
        roundings |= stored.operands
        for name, rounding in stored.results.items():
            # The quantizer removes a Relu or Clip, and gives its range to the result before it.
            clamps = [x for x in consumers[name] if x.category is OpCategory.CLAMP and x not in quantized.nodes]
            roundings[clamps[0].outputs[0] if clamps else name] = rounding
    return roundings


def _is_quantized(node: Node, quantized: QuantizedGraph, roundings: Collection[str]) -> bool:
    """False for a node that was excluded already, although its neighbors may round its tensors."""
    stored, graph = quantized.nodes.get(node, NodeRoundings()), quantized.source
    if node.category is OpCategory.GATHER:
        return node.inputs[0] in stored.operands and graph.get_tensor(node.inputs[0]).data is not None
    if node.op not in _QUANTIZED_OPS:
        return False
    has_rounded_weights = any(graph.get_tensor(name).data is not None for name in stored.operands)
    floats = [name for name in node.inputs[:2] if name and "float" in quantized.tensors[name].type_name]
    return bool(floats) and all(name in roundings for name in floats) and (has_rounded_weights or bool(stored.results))


def find_float32_operands(node: Node, tensors: Mapping[str, Tensor]) -> Collection[str] | None:
    if node.op in _FLOAT32_OPS or node.subgraphs or not onnx.defs.has(node.op, node.version, node.domain):
        return None
    if any(name and tensors[name].container for name in (*node.inputs, *node.outputs)):
        return None
    schema = onnx.defs.get_schema(node.op, node.version, node.domain)

    def find_unconverted(names: Sequence[str], parameters: Sequence[onnx.defs.OpSchema.FormalParameter]) -> list[str]:
        return [
            name
            for index, name in enumerate(names)
            if name and tensors[name].dtype == np.float32
            if "tensor(float16)" not in parameters[min(index, len(parameters) - 1)].types
        ]

    return None if find_unconverted(node.outputs, schema.outputs) else find_unconverted(node.inputs, schema.inputs)


def _format_preamble(graph: Graph, kept: Sequence[Node]) -> str:
    naming = "\nfor node in model.graph.node:\n    node.name = node.name or node.output[0]"
    has_unnamed_nodes = not all(node.name for node in graph.nodes)
    return f"{format_name_list(map(get_node_name, kept))}\nmodel = onnx.load(source_path){naming * has_unnamed_nodes}"


def build_quantizer_snippets(graph: Graph, kept: Sequence[Node], points: Sequence[RoundingPoint]) -> list[Snippet]:
    """The snippet repeats the options that the quantized model shows."""
    weight_names = {name for node in graph.nodes if node.op in ("Conv", "Gemm", "MatMul") for name in node.inputs[:2]}
    activations = [x.rounding for x in points if graph.get_tensor(x.tensor).data is None]
    weights = [x.rounding for x in points if x.tensor in weight_names and graph.get_tensor(x.tensor).data is not None]
    options = ["nodes_to_exclude=keep_float"]
    for parameter, roundings in ("activation_type", activations), ("weight_type", weights):
        if roundings and roundings[0].dtype != np.int8:
            options.append(f"{parameter}=QuantType.{_QUANT_TYPES.get(roundings[0].dtype.name, 'QInt8')}")
    if any(x.quantization and x.quantization.scale.size > 1 for x in weights):
        options.append("per_channel=True")
    if activations and all(
        x.dtype.kind == "i" and x.quantization and not x.quantization.zero_point for x in activations
    ):
        options.append("extra_options={'ActivationSymmetric': True}")
    code = f"""\
import onnx
from onnxruntime.quantization import QuantType, quantize_static

{_format_preamble(graph, kept)}
quantize_static(model, output_path, calibration_reader, {", ".join(options)})"""
    return [Snippet("ONNX Runtime's quantizer", "nodes_to_exclude", code)]


def build_float16_snippets(graph: Graph, kept: Sequence[Node]) -> list[Snippet]:
    code = f"""\
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

{_format_preamble(graph, kept)}
model = convert_float_to_float16(model, keep_io_types=True, node_block_list=keep_float)
# The converter casts to float16 and back between two float32 ops, where the overflow would recur.
casts = [(node, onnx.helper.get_node_attr_value(node, "to")) for node in model.graph.node if node.op_type == "Cast"]
originals = {{node.output[0]: node.input[0] for node, to in casts if to == onnx.TensorProto.FLOAT16}}
for node, to in casts:
    if to == onnx.TensorProto.FLOAT:
        node.input[0] = originals.get(node.input[0], node.input[0])
converted = OnnxModel(model)
converted.prune_graph()
converted.save_model_to_file(output_path)"""
    return [Snippet("ONNX Runtime's float16 converter", "node_block_list", code)]


TOOLS = MixedPrecisionTools(
    get_node_name,
    find_linear_layer,
    list_quantization_points,
    build_quantizer_snippets,
    {
        "per-channel": "per_channel=True",
        "int16-activations": "activation_type=QuantType.QInt16",
        "calibration": "calibration_data_reader",
    },
    build_qdq_graph,
    Float16Converter(find_float32_operands, build_float16_snippets, build_float16_graph),
    build_model_file,
    fixed_range_categories={OpCategory.SOFTMAX},
)
