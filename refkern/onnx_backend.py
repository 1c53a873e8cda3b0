"""refkern as an ONNX backend, for `onnx.backend.test` and any other tool that uses that interface.

import refkern.onnx_backend as backend
outputs = backend.prepare(model_proto).run([x])
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from refkern.errors import RefkernError
from refkern.formats.onnx.schemas import OPSETS
from refkern.model import Model, load


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. `inputs` is a dict by name, a list in input order or one array."""
        graph = self.model.graph
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = graph.inputs if len(values) == len(graph.inputs) else [t.name for t in graph.required_inputs]
            if len(values) != len(names):
                raise RefkernError(f"The model expects {len(names)} inputs, got {len(values)}.")
            inputs = dict(zip(names, values))
        outputs = self.model.run(inputs, **options)
        output_type: Callable[..., tuple[Any, ...]] = base.namedtupledict("Outputs", graph.outputs)
        return output_type(*(outputs[name] for name in graph.outputs))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        loaded = load(model)
        return cls.supports_device(device) and not loaded.format.find_unsupported_nodes(loaded.graph)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise RefkernError(f"refkern runs on the CPU only, not on {device}.")
        return BackendRep(load(model))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Run one node, at the newest opset unless `opset_version` names another."""
        names: Sequence[str] = [name for name in node.input if name]
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        input_infos, output_infos = (
            [helper.make_empty_tensor_value_info(name) for name in group if name] for group in (feed, node.output)
        )
        graph = helper.make_graph([node], node.op_type, input_infos, output_infos)
        for value_info in graph.input:
            if not isinstance(feed[value_info.name], np.ndarray | np.generic):
                value_info.type.optional_type.SetInParent()  # So that a list stays a sequence.
        newest = min(OPSETS.get(node.domain, [1])[-1], onnx.defs.onnx_opset_version())
        opset = helper.make_opsetid(node.domain, options.get("opset_version", newest))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
