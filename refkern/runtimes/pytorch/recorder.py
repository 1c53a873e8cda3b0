"""Have PyTorch run an exported model, in this process or in a worker, and return plain records."""

import json
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from refkern import limits
from refkern.errors import RefkernError
from refkern.ir.source_location import SourceLocation, read_pt2_source_location
from refkern.runtimes import RuntimeSpec
from refkern.runtimes.pytorch.archive import ExportedModel
from refkern.runtimes.session import RuntimeCrash, RuntimeRefusal, Session

RUNTIME = RuntimeSpec("PyTorch", (), "pytorch", "torch")
TIMEOUT_SECONDS = 1800  # For one run of a whole model in float64.


@dataclass(frozen=True)
class NodeRecord:
    """One execution of one node. Every tensor name is unique in the recording."""

    index: int
    op: str
    name: str
    operands: list[str | None]  # None for an omitted one.
    attributes: dict[str, Any]
    results: dict[str, np.ndarray]
    location: SourceLocation | None
    iteration: int | None


@dataclass(frozen=True)
class Recording:
    nodes: list[NodeRecord]
    outputs: dict[str, str]  # The tensor name of each output.


class Recorder:
    """A model from a file runs in a worker and may call only known ops. One from Python may need the caller's own."""

    def __init__(self, model: ExportedModel, *, in_process: bool, python: str | None = None) -> None:
        self.model, self._session = model, None
        if not in_process:
            self._session = Session(RUNTIME, python=python, timeout=TIMEOUT_SECONDS)
            weakref.finalize(self, self._session.__exit__)
            self._graph_path = self._session.make_scratch_path(".json")
            self._graph_path.write_text(json.dumps(model.serialized_graph))

    def record(self, inputs: Mapping[str, np.ndarray]) -> Recording:
        """Run on `inputs`, keyed by `model.interface.inputs`."""
        values = {name: parameter.value for name, parameter in self.model.parameters.items()} | dict(inputs)
        reply = self._run({name: widen_bfloat16(value) for name, value in values.items()})
        if failure := reply["failure"]:
            location = read_pt2_source_location(failure["metadata"])
            origin = f", from {location}" if location else ""
            raise RefkernError(f"The source's {failure['op']} '{failure['name']}'{origin}, {failure['reason']}")
        nodes = [NodeRecord(location=read_pt2_source_location(node.pop("metadata")), **node) for node in reply["nodes"]]
        return Recording(nodes, dict(zip(self.model.output_values, reply["outputs"])))

    def _run(self, values: dict[str, np.ndarray]) -> dict[str, Any]:
        outputs = list(self.model.output_values.values())
        options: dict[str, Any] = {
            "input_names": self.model.interface.inputs,
            "max_iterations": limits.DEFAULTS["REFKERN_MAX_ITERATIONS"],
        }
        if self._session is None:
            from refkern.runtimes.drivers.pytorch_driver import record_graph

            return record_graph(self.model.serialized_graph, values, outputs, is_trusted=True, **options)
        try:
            result = self._session.run(self._graph_path, values, ["recording"], graph_outputs=outputs, **options)
            recording = result.tensors["recording"]
            assert isinstance(recording, dict)
            return recording
        except RuntimeCrash as crash:
            raise RefkernError(f"PyTorch {crash} on the source.") from None
        except RuntimeRefusal as refusal:
            raise RefkernError(f"PyTorch cannot run the source: {refusal}") from None


def widen_bfloat16(value: np.ndarray) -> np.ndarray:
    """Convert bfloat16, which plain NumPy lacks, exactly to float32."""
    return value.astype(np.float32) if value.dtype == ml_dtypes.bfloat16 else value
