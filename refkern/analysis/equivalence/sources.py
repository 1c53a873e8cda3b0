"""The sources that need no other framework: a model file, and tensors that were recorded elsewhere."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from refkern.analysis.equivalence.constant_cache import ConstantCache
from refkern.analysis.equivalence.recorder import Recorder
from refkern.analysis.equivalence.trace import ExecutionTrace, RecordedValue, TensorRecord
from refkern.analysis.equivalence.values import decode
from refkern.errors import RefkernError
from refkern.execution.context import ExecutionContext
from refkern.inputs.binding import resolve_name
from refkern.io.tensor_files import read_arrays
from refkern.ir.graph import Graph, Tensor
from refkern.model import Model


def prepare_model(model: Model) -> Model:
    """A copy with its own state, planned once for all runs. It keeps no float64 copies of its weights."""
    copy = model.clone()
    copy.get_context().cache_budget_bytes = 0
    return copy


def enable_weight_cache(model: Model) -> None:
    """For many runs, packed weights are worth their memory."""
    model.get_context().cache_budget_bytes = ExecutionContext.cache_budget_bytes


class ModelSource:
    def __init__(self, model: Model) -> None:
        self.model = prepare_model(model)
        self._cache = ConstantCache()

    @property
    def graph(self) -> Graph:
        return self.model.graph

    def record(self, inputs: Mapping[str, RecordedValue], advance: Callable[[], None]) -> ExecutionTrace:
        return self.run_recorder(inputs, advance).trace

    def run_recorder(self, inputs: Mapping[str, RecordedValue], advance: Callable[[], None]) -> Recorder:
        recorder = Recorder(self.model, advance, self._cache)
        recorder.run(inputs)
        return recorder


def is_recorded_source(source: Any) -> bool:
    return isinstance(source, Mapping) or (isinstance(source, str | os.PathLike) and Path(source).suffix == ".npz")


class RecordedSource:
    """Tensors under any names, the outputs among them. One named like an input of the conversion is that input."""

    def __init__(self, source: Any, converted: Graph) -> None:
        arrays = source if isinstance(source, Mapping) else read_arrays(Path(source))
        if not isinstance(arrays, Mapping) or not arrays:
            raise RefkernError("The source holds no named tensors. Save them with numpy.savez.")
        arrays = {str(name): x if isinstance(x, list | dict) else np.asarray(x) for name, x in arrays.items()}
        names = {key: name for key in arrays if (name := resolve_name(converted, key, converted.inputs))}
        self._inputs = {name: arrays[key] for key, name in names.items()}
        self._tensors = {key: decode(x) for key, x in arrays.items() if key not in names}
        self._has_only_outputs = len(self._tensors) == len(converted.outputs)
        declared = {tensor.name: tensor for tensor in converted.required_inputs}
        declared |= {
            name: Tensor(name, x.dtype, x.shape) for name, x in self._inputs.items() if isinstance(x, np.ndarray)
        }
        self.graph = Graph("", [], declared, tuple(declared), (), converted.aliases)

    def get_inputs(self) -> dict[str, RecordedValue]:
        """The recorded inputs. Generated ones would not be those that the tensors were recorded on."""
        if missing := [name for name in self.graph.inputs if name not in self._inputs]:
            raise RefkernError(
                f"The recorded tensors do not include the input '{missing[0]}'. Give the inputs they were recorded on."
            )
        return self._inputs

    def record(self, inputs: Mapping[str, RecordedValue], advance: Callable[[], None]) -> ExecutionTrace:
        trace = ExecutionTrace()
        for name, x in inputs.items():
            trace.add_tensor(TensorRecord(name, decode(x, self.graph.get_tensor(name).quantization)))
        tensors = {name: trace.add_tensor(TensorRecord(name, x)) for name, x in self._tensors.items()}
        trace.outputs = tensors if self._has_only_outputs else {}
        return trace
