"""Where an op comes from in the user's code, and how PyTorch's metadata states it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_STACK_FRAME = re.compile(r'^ *File "([^"\n]+)", line (\d{1,9})\b', re.MULTILINE)
_TORCH_FILE = re.compile(r"-packages[/\\]torch[/\\]")
_QUOTED_STRING = re.compile(r"'([^']*)'")


@dataclass(frozen=True)
class SourceLocation:
    module: str | None = None  # The dotted path, as `blocks.0.mlp`.
    file: str | None = None
    line: int | None = None

    def to_json(self) -> dict[str, str | int | None]:
        return {"module": self.module, "file": self.file, "line": self.line}

    def __str__(self) -> str:
        position = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ", ".join(filter(None, [self.module and f"`{self.module}`", position]))


def read_onnx_source_location(metadata: Mapping[str, str]) -> SourceLocation | None:
    """Read the `metadata_props` that `torch.onnx.export` writes on a node."""
    # The scopes are a Python list: the enclosing modules, outermost first, and then the node's own name.
    module_paths = _QUOTED_STRING.findall(metadata.get("pkg.torch.onnx.name_scopes", ""))[:-1]
    return _build_location(module_paths[-1] if module_paths else "", metadata.get("pkg.torch.onnx.stack_trace", ""))


def read_pt2_source_location(metadata: Mapping[str, str]) -> SourceLocation | None:
    """Read the `metadata` that `torch.export.save` writes on a node."""
    # The stack is "key,path,class;key,path,class", outermost module first.
    fields = metadata.get("nn_module_stack", "").rpartition(";")[2].split(",")
    return _build_location(fields[-2] if len(fields) > 2 else "", metadata.get("stack_trace", ""))


def _build_location(module_path: str, stack_trace: str) -> SourceLocation | None:
    """The file and line are those of the innermost frame outside PyTorch, since the user cannot edit `nn.Linear`."""
    frames = [(file, int(line)) for file, line in _STACK_FRAME.findall(stack_trace) if not _TORCH_FILE.search(file)]
    file, line = frames[-1] if frames else (None, None)
    return SourceLocation(module_path or None, file, line) if module_path or frames else None
