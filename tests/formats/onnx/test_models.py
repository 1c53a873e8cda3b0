"""Real models, with every intermediate tensor compared with ONNX Runtime's."""

from dataclasses import replace

import numpy as np
import pytest

import refkern
from refkern.ir.traversal import find_consumers
from refkern.runtimes.allowances import get_allowances
from tests.support import SHARED, assert_model_matches, needs_shared
from tests.support.onnx_runtimes import run_onnxruntime


def convert_filters_to_uint8(graph):
    """The same numbers as uint8, since ONNX Runtime saturates uint8 by int8 products on some CPUs."""
    names = {node.inputs[index] for node in graph.nodes if node.op == "QLinearConv" for index in (3, 5)}
    signed = [tensor for tensor in map(graph.get_tensor, names) if tensor.dtype == np.int8]
    unsigned = {t.name: replace(t, dtype=np.dtype(np.uint8), data=t.data.view(np.uint8) ^ 128) for t in signed}
    return replace(graph, tensors={**graph.tensors, **unsigned})


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("models/onnx/*.onnx")), ids=lambda path: path.stem)
def test_every_tensor_matches(path):
    model, feed = refkern.load(path), dict(np.load(path.with_suffix(".npz")))
    graph = model.graph
    # ONNX Runtime leaves Dropout's mask unset if nothing reads it.
    consumed = {*find_consumers(graph), *graph.outputs}
    unset = [node for node in graph.nodes if node.op == "Dropout" and not consumed.issuperset(node.outputs)]
    exposed = replace(graph, outputs=tuple(name for name, node in graph.producers.items() if node not in unset))
    content = model.format.write(model.file, convert_filters_to_uint8(exposed))
    tensors = dict(zip(exposed.outputs, run_onnxruntime(content, feed)))
    compared = assert_model_matches(model, feed, tensors, allowances=get_allowances("onnxruntime"))
    assert compared == sum(not node.subgraphs for node in graph.nodes) - len(unset)
