"""Names from a model keep their true value, but show their control characters as escapes inside any message."""

from typing import Any, SupportsIndex

from refkern.ir.graph import ModelFile
from refkern.text import escape_line


class UntrustedText(str):
    """A string that compares, hashes and serializes as itself, and is escaped by `str` and in an f-string."""

    def __str__(self) -> str:
        return escape_line(self)

    def __format__(self, format_spec: str) -> str:
        return format(str(self), format_spec)

    def __getitem__(self, key: SupportsIndex | slice) -> UntrustedText:
        return UntrustedText(super().__getitem__(key))  # Messages truncate long names.


def mark_untrusted_names(model_file: ModelFile) -> None:
    """Replace, in place, every name in `model_file` that has a control character with an `UntrustedText`."""
    model_file.signatures = _mark_keys(model_file.signatures)
    for graph in {graph for entry in model_file.signatures.values() for graph in entry.walk()}:
        _mark_fields(graph, "name", "inputs", "outputs")
        graph.tensors, graph.aliases = _mark_keys(graph.tensors), _mark_keys(graph.aliases)
        for tensor in graph.tensors.values():
            _mark_fields(tensor, "name", "shape")
        for node in graph.nodes:
            _mark_fields(node, "name", "op", "domain", "inputs", "outputs", "implicit_inputs")
            node.attributes = _mark_keys(node.attributes)


def _mark(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_mark, value))
    return UntrustedText(value) if isinstance(value, str) and not value.isprintable() else value


def _mark_fields(owner: object, *field_names: str) -> None:
    for field_name in field_names:
        setattr(owner, field_name, _mark(getattr(owner, field_name)))


def _mark_keys[T](mapping: dict[str, T]) -> dict[str, T]:
    if all(str.isprintable(key) for key in mapping):
        return mapping
    return {_mark(key): value for key, value in mapping.items()}
