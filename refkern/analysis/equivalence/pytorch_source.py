"""A `.pt2` file, an `nn.Module` or an `ExportedProgram` as the `Source` of a comparison."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from refkern.analysis.equivalence.trace import ExecutionTrace, OpRecord, TensorRecord
from refkern.ir.graph import Graph, Value
from refkern.runtimes.pytorch.archive import is_pt2_file, read_pt2_file
from refkern.runtimes.pytorch.export import export_model, is_pytorch_object
from refkern.runtimes.pytorch.recorder import Recorder, widen_bfloat16


def is_pytorch_source(source: Any) -> bool:
    """This does not import PyTorch."""
    return is_pt2_file(Path(source)) if isinstance(source, str | os.PathLike) else is_pytorch_object(source)


def load_pytorch_source(source: Any, inputs: Any = None, python: str | None = None) -> PyTorchSource:
    """Only an `nn.Module` needs `inputs`, in any form that `diff` takes. `python` must have PyTorch."""
    is_object = is_pytorch_object(source)
    model = export_model(source, inputs) if is_object else read_pt2_file(Path(source))
    return PyTorchSource(Recorder(model, in_process=is_object and python is None, python=python))


class PyTorchSource:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @property
    def graph(self) -> Graph:
        return self._recorder.model.interface

    def record(self, inputs: Mapping[str, Value], advance: Callable[[], None] = lambda: None) -> ExecutionTrace:
        """`advance` is never called, since `graph` has no nodes."""
        arrays = {name: np.asarray(inputs[name]) for name in self.graph.inputs}
        recording, trace = self._recorder.record(arrays), ExecutionTrace()
        tensors = {name: trace.add_tensor(TensorRecord(name, widen_bfloat16(x))) for name, x in arrays.items()}
        for name, parameter in self._recorder.model.parameters.items():
            record = TensorRecord(parameter.path, widen_bfloat16(parameter.value), is_input_dependent=False)
            tensors[name] = trace.add_tensor(record)
        for node in recording.nodes:
            operands = [None if name is None else tensors[name] for name in node.operands]
            op = OpRecord(node.index, node.op, node.name, operands, node.attributes, node.location, node.iteration)
            tensors.update(zip(node.results, trace.add_op(op, node.results)))
        trace.outputs = {output: tensors[name] for output, name in recording.outputs.items()}
        return trace
