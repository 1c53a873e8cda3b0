"""A function's source text and the sections of its docstring."""

import functools
import inspect
import re
import textwrap
from dataclasses import dataclass

from refkern.execution.registry import Function

_FORMAT_OR_RUNTIME = re.compile(r"TFLite|ONNX|TensorFlow|LiteRT|[Rr]untimes")


@dataclass(frozen=True)
class Source:
    function: Function

    @property
    def module(self) -> str:
        return getattr(self.function, "__module__", None) or "numpy"

    @property
    def name(self) -> str:
        """Such as `convolution.conv` or `numpy.exp`."""
        module = self.module if self.is_numpy else self.module.rpartition(".")[2]
        return f"{module}.{self.function.__name__}"

    @property
    def is_numpy(self) -> bool:
        return self.module.partition(".")[0] == "numpy"

    @property
    def is_kernel(self) -> bool:
        return self.module.startswith("refkern_kernels.")

    @property
    def file(self) -> str:
        """The path in the repository; for a plugin, its own path."""
        if self.is_kernel or self.module.startswith("refkern."):
            filename = inspect.getfile(inspect.unwrap(self.function))
            suffix = "/__init__.py" if filename.endswith("__init__.py") else ".py"
            return ("kernels/" if self.is_kernel else "") + self.module.replace(".", "/") + suffix
        return inspect.getfile(inspect.unwrap(self.function))

    @property
    def line(self) -> int:
        return _read_source(self.function)[1]

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return _read_source(self.function)[0]

    @property
    def _paragraphs(self) -> list[str]:
        """Those of the docstring, without its examples."""
        return [part for part in (inspect.getdoc(self.function) or "").split("\n\n") if part and ">>>" not in part]

    @property
    def summary(self) -> str:
        return " ".join("".join(self._paragraphs[:1]).split())

    @property
    def formula(self) -> str:
        """The docstring's indented paragraphs."""
        return "\n".join(textwrap.dedent(part) for part in self._paragraphs if part.startswith(" "))

    @property
    def differences(self) -> list[str]:
        """The docstring's paragraphs about formats or runtimes."""
        notes = [" ".join(part.split()) for part in self._paragraphs[1:] if not part.startswith(" ")]
        return [note for note in notes if _FORMAT_OR_RUNTIME.search(note)]

    def to_json(self) -> dict[str, object]:
        keys = ("name", "file", "line", "summary", "formula", "differences")
        return {key: getattr(self, key) for key in keys} | {"source": self.text}


@functools.cache
def _read_source(function: Function) -> tuple[str, int]:
    """The function's text and the number of its first line."""
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:  # A plugin that was defined in an interactive session.
        return "", 0
    return textwrap.dedent("".join(lines)).rstrip(), first_line
