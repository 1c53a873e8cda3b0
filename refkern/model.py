"""A loaded model, and running it from Python."""

import copy
import os
from collections.abc import Buffer, Collection
from pathlib import Path
from typing import Any, get_args

import numpy as np

from refkern.errors import ComputationError, RefkernError
from refkern.execution.context import ExecutionContext, Precision
from refkern.execution.format import Format
from refkern.execution.interpreter import Observer, run_graph
from refkern.formats import load_format
from refkern.formats.containers import ExtractedModel, extract_model
from refkern.formats.detection import detect_format
from refkern.inputs.binding import bind_inputs
from refkern.inputs.generation import GENERATED_HINT
from refkern.io.paths import parse_path
from refkern.ir.graph import Graph, ModelFile, Value
from refkern.ir.subgraph import remove_input_defaults
from refkern.ir.untrusted_text import mark_untrusted_names
from refkern.text import escape_line, join_names

_PRECISIONS = get_args(Precision)


class Model:
    """A model file, with the signature to run and the state that persists between runs."""

    def __init__(self, format: Format, model_file: ModelFile, signature: str | None = None) -> None:
        self.format, self.file = format, model_file
        self.graph = self._get_signature_graph(signature) if signature else next(iter(model_file.signatures.values()))
        self.state: dict[Any, Any] = {}
        self._contexts: dict[tuple[str | None, str], ExecutionContext] = {}

    @property
    def label(self) -> str:
        """How to name the model in a command line."""
        path = self.file.source.path if isinstance(self.file.source, ExtractedModel) else self.file.source
        return escape_line(str(path)) if isinstance(path, Path) else "MODEL"

    def run(
        self,
        inputs: Any = None,
        *,
        keep_all: bool = False,
        like: str | None = None,
        precision: Precision = "declared",
        signature: str | None = None,
        observer: Observer | None = None,
    ) -> dict[str, Value]:
        """The outputs by name, in the model's order. With `keep_all`, the inputs and every node's outputs too.

        `inputs` is a dict by name, a list in input order or one array. Without any, seeded ones are generated.
        """
        graph = self._get_signature_graph(signature) if signature else self.graph
        feed, context = bind_inputs(graph, inputs, format=self.format), self.get_context(like, precision)
        executed_graph = remove_input_defaults(graph, feed.values)
        try:
            values = run_graph(executed_graph, feed.values, context, observer=observer, keep_all=keep_all)
        except ComputationError as error:
            if feed.generated and feed.values:
                raise RefkernError(f"{error}{GENERATED_HINT}") from error
            raise
        finally:
            if executed_graph is not graph:  # It is a copy for this run alone.
                context.plans.pop(executed_graph, None)
        names = [*feed.values, *graph.producers, *graph.outputs] if keep_all else graph.outputs
        return {name: _copy_if_constant(values[name]) for name in names if name in values}

    def reset(self) -> None:
        """Restore the model's variables to their initial values."""
        self.state.clear()

    def clone(self) -> Model:
        """The same model with a state of its own, as if just loaded."""
        model = Model(self.format, self.file)
        model.graph = self.graph
        return model

    def get_context(self, like: str | None = None, precision: Precision = "declared") -> ExecutionContext:
        if not isinstance(precision, str) or precision not in _PRECISIONS:
            raise RefkernError(f"No precision '{precision}'. Choose from {', '.join(_PRECISIONS)}.")
        if not isinstance(like, str | None):
            raise RefkernError(f"like is {like!r}, expected the name of a runtime.")
        if (like, precision) not in self._contexts:
            self._contexts[like, precision] = ExecutionContext(
                self.format, self.format.get_profile(like), precision, self.state
            )
        return self._contexts[like, precision]

    def _get_signature_graph(self, signature: str) -> Graph:
        if not isinstance(signature, str) or signature not in self.file.signatures:
            raise RefkernError(f"No signature '{signature}'. The model has {join_names(self.file.signatures)}.")
        return self.file.signatures[signature]


def load(source: Any, *, signature: str | None = None) -> Model:
    """Read a model from a path, from bytes or from an `onnx.ModelProto`. A loaded model passes through."""
    if isinstance(source, Model):
        return Model(source.format, source.file, signature) if signature else source
    if isinstance(source, str | os.PathLike):
        source = parse_path(source, "model")
    elif hasattr(source, "SerializeToString"):
        source = source.SerializeToString()
    elif isinstance(source, Buffer):
        source = bytes(memoryview(source))
    else:
        raise RefkernError(f"The model has type {type(source).__name__}, expected a path, bytes or an onnx.ModelProto.")
    try:
        content = extract_model(source)
        format = load_format(detect_format(content))
        return Model(format, _read_model_file(format, content), signature)
    except RefkernError as error:
        error.args = (escape_line(str(error)),)  # A reader quotes names before they are marked.
        raise
    except ImportError:  # A broken installation is not a damaged file.
        raise
    except OSError as error:
        raise RefkernError(f"Cannot read {error.filename or 'the model'}: {error.strerror or error}.") from error
    except Exception as error:  # Whatever bad offsets and sizes make a parser raise.
        label = source if isinstance(source, Path) else "The model"
        message = f"{label} is truncated or damaged. Download or export it again. ({error})"
        raise RefkernError(escape_line(message)) from error


def apply_input_overrides(model: Model, fed_names: Collection[str]) -> Model:
    """Return a model of the same file whose selected signature went through `remove_input_defaults`.

    A runtime then gets that graph written out, not the file: OpenVINO reads every initializer as a constant.
    """
    overridden = copy.copy(model)
    overridden.graph = remove_input_defaults(model.graph, fed_names)
    return overridden


def _read_model_file(format: Format, source: Path | bytes) -> ModelFile:
    model_file = format.read(source)
    if isinstance(source, ExtractedModel):
        model_file.external_files.append(source.container)
    for graph in {subgraph for entry in model_file.signatures.values() for subgraph in entry.walk()}:
        for node in graph.nodes:
            node.traits = format.get_traits(node)
    mark_untrusted_names(model_file)
    return model_file


def _copy_if_constant(value: Value) -> Value:
    """A result that the caller may change without changing the model's constants."""
    if isinstance(value, list):
        return [_copy_if_constant(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
