"""Small models for the diagnoses, with helpers that inject faults and read reports."""

from dataclasses import replace

import numpy as np
import onnx.parser
from onnx import numpy_helper

import refkern
from tests.support import ROOT

FAILURES = ROOT / "tests" / "failures"


def build_onnx_model(text, opset=18, **weights):
    """A model from ONNX's text form. Each top-level node is named after its output."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> model {text}')
    for name, values in weights.items():
        array = values if isinstance(values, np.ndarray | np.generic) else np.float32(values)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    for node in model.graph.node:
        node.name = node.output[0]
    return refkern.load(model)


def edit_model(model, node=None, tensors=(), **changes):
    """The model, written and read again, with some tensors replaced or the fields of one node changed."""
    graph = model.graph
    nodes = [replace(other, **changes) if other is node else other for other in graph.nodes]
    graph = replace(graph, nodes=nodes, tensors=graph.tensors | {tensor.name: tensor for tensor in tensors})
    return refkern.load(model.format.write(model.file, graph))


def replace_weights(model, name, change):
    tensor = model.graph.get_tensor(name)
    return edit_model(model, tensors=[replace(tensor, data=np.asarray(change(tensor.data), tensor.dtype))])


def get_problems(report):
    return [finding for finding in report.findings if finding.severity != "note"]


def get_kinds(report):
    return [(finding.severity, finding.kind) for finding in get_problems(report)]


def get_node_names(finding):
    return [node.name for node in finding.nodes]
