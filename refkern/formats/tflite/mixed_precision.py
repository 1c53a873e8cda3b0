"""Which tensors the TFLite converter rounds, and how to exclude ops from it and from ai-edge-quantizer."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from refkern.execution.mixed_precision import (
    LinearLayer,
    MixedPrecisionTools,
    QuantizedGraph,
    Rounding,
    RoundingPoint,
    Snippet,
    format_name_list,
)
from refkern.ir.graph import Graph, Node, Tensor
from refkern.ir.traits import LINEAR, OpCategory

_DYNAMIC_INT8 = Rounding(np.dtype(np.int8))  # With no scale: a hybrid op derives one from each input.


def get_node_name(node: Node) -> str:
    """An op has no name in the file. The tools use that of its first output."""
    return node.outputs[0]


def find_linear_layer(node: Node, tensors: Mapping[str, Tensor]) -> LinearLayer | None:
    if node.op not in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"):
        return None
    w, y = (tensors[name].stored_shape or (1,) for name in (node.inputs[1], node.outputs[0]))
    if node.op == "BATCH_MATMUL":
        inner_axis, axis = (-1, -2) if node.attributes.get("adj_y") else (-2, -1)
        return LinearLayer(node.inputs[1], len(w) + axis, math.prod(y) * w[inner_axis])
    if node.op == "TRANSPOSE_CONV":
        return LinearLayer(node.inputs[1], 0, math.prod(tensors[node.inputs[2]].stored_shape or ()) * math.prod(w[:-1]))
    axis = 3 if node.op == "DEPTHWISE_CONV_2D" else 0
    return LinearLayer(node.inputs[1], axis, math.prod(y) * math.prod(w) // max(w[axis], 1))


def list_quantization_points(quantized: QuantizedGraph) -> list[RoundingPoint]:
    """Each integer op rounds its own operands and results. A float op reads a float producer's values directly."""
    points = []
    for node, stored in quantized.nodes.items():
        owners = frozenset([node])
        for name, rounding in stored.operands.items():
            if stored.is_integer_op or quantized.source.get_tensor(name).data is not None:
                points.append(RoundingPoint(name, rounding, owners, node))
        is_hybrid = stored.is_integer_op and node.inputs[0] not in stored.operands
        if is_hybrid and node.category in LINEAR and node.op != "TRANSPOSE_CONV":
            points.append(RoundingPoint(node.inputs[0], _DYNAMIC_INT8, owners, node))
        if stored.is_integer_op:
            points += [RoundingPoint(name, rounding, owners) for name, rounding in stored.results.items()]
    return points


def build_quantizer_snippets(graph: Graph, kept: Sequence[Node], points: Sequence[RoundingPoint]) -> list[Snippet]:
    activation_types = {point.rounding.dtype.name for point in points if not point.consumer}
    recipe = "static_wi8_ai16" if "int16" in activation_types else "static_wi8_ai8"
    converter_code = f"""\
import tensorflow as tf

{format_name_list(map(get_node_name, kept))}
options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=keep_float)
debugger = tf.lite.experimental.QuantizationDebugger(
    converter=converter, debug_dataset=converter.representative_dataset, debug_options=options
)
tuned_model = debugger.get_nondebug_quantized_model()  # It has float inputs and outputs."""
    quantizer_code = f"""\
import re
from ai_edge_quantizer import calibrator, quantizer, recipe, recipe_manager
from ai_edge_quantizer.utils import qsv_utils

{format_name_list(";".join(node.outputs) for node in kept)}
model = quantizer.Quantizer(source_path, recipe.{recipe if activation_types else "dynamic_wi8_afp32"}())
for name in keep_float:
    model.update_quantization_recipe(f"^{{re.escape(name)}};$", "*", algorithm_key="no_quantize")
for boundary in "INPUT", "OUTPUT":
    model.update_quantization_recipe(".*", boundary, algorithm_key="no_quantize")
manager = recipe_manager.RecipeManager()
manager.load_quantization_recipe(model.get_quantization_recipe())
# The prediction assumes min-max ranges. The default, a moving average, clips the largest values.
ranges = calibrator.Calibrator(source_path, qsv_update_func=qsv_utils.min_max_update)
if model.need_calibration:
    ranges.calibrate(calibration_data, manager)
tuned_model = model.quantize(ranges.get_model_qsvs()).quantized_model"""
    # The converter's denylist applies only to 8-bit activations.
    snippets = [Snippet("the TFLite converter", "denylisted_nodes", converter_code)] * (activation_types == {"int8"})
    return [*snippets, Snippet("ai-edge-quantizer", "recipe", quantizer_code)]


TOOLS = MixedPrecisionTools(
    get_node_name,
    find_linear_layer,
    list_quantization_points,
    build_quantizer_snippets,
    {
        "per-channel": "the converter's default",
        "int16-activations": "OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8",
        "calibration": "representative_dataset",
    },
    fixed_range_categories={OpCategory.SIGMOID, OpCategory.SOFTMAX, OpCategory.TANH},
    has_symmetric_int16=True,
)
