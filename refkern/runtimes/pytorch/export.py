"""Serialize an `nn.Module` or an `ExportedProgram`. That copies the weights, so a run cannot change them."""

import copy
import inspect
import io
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from refkern.errors import RefkernError
from refkern.io.tensor_files import read_inputs
from refkern.runtimes.pytorch.archive import ExportedModel, read_pt2_archive


def is_pytorch_object(source: Any) -> bool:
    torch = sys.modules.get("torch")  # No instance can exist before the import.
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def export_model(source: Any, inputs: Any) -> ExportedModel:
    """`inputs` are in any form that `diff` takes. A module is exported for their shapes."""
    import torch

    program = _export_module(source, inputs) if isinstance(source, torch.nn.Module) else copy.copy(source)
    # Neither is read back, and both fail to serialize for user-defined containers such as a namedtuple.
    program._module_call_graph, program._example_inputs = [], None
    try:
        torch.export.save(program, file := io.BytesIO())
    except Exception as error:
        raise RefkernError(f"torch.export.save cannot serialize the source: {error}") from error
    return read_pt2_archive(file, "The PyTorch source")


def _export_module(module: Any, inputs: Any) -> Any:
    import torch

    positional, named = _read_examples(inputs)
    if not positional and not named:
        raise RefkernError("An nn.Module does not declare its inputs. Pass inputs, or pass an ExportedProgram.")
    try:
        inspect.signature(module.forward).bind(*positional, **named)
    except TypeError:  # The names are the converted model's, or those that numpy.savez makes up.
        positional, named = [*positional, *named.values()], {}
    weight = next((parameter for parameter in module.parameters() if parameter.is_floating_point()), torch.empty(0))

    def convert_example(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().clone()  # One tensor that is passed twice would be exported as one input.
        array = np.asarray(value)
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C")).to(weight.device)
        return tensor.to(weight.dtype) if tensor.is_floating_point() else tensor

    try:
        keyword_examples = {name: convert_example(value) for name, value in named.items()}
        return torch.export.export(module, tuple(map(convert_example, positional)), keyword_examples)
    except Exception as error:
        raise RefkernError(
            f"torch.export.export cannot export {type(module).__name__} on these inputs: {error}\n"
            "Export it yourself, and pass the ExportedProgram."
        ) from error


def _read_examples(inputs: Any) -> tuple[list[Any], dict[str, Any]]:
    positional, named = [], dict[str, Any]()
    for item in inputs if isinstance(inputs, list | tuple) else [] if inputs is None else [inputs]:
        content = read_inputs(os.fspath(item)) if isinstance(item, str | os.PathLike) else item
        if isinstance(content, Mapping):
            named.update(content)
        else:
            positional.append(content)
    return positional, named
