"""Match the arrays and files that the user gave to the inputs of a graph."""

import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refkern.errors import RefkernError
from refkern.execution.format import Format
from refkern.inputs.conversion import convert_input
from refkern.inputs.decoding import read_input_argument
from refkern.inputs.generation import InputGenerator, InputStyle, build_generator
from refkern.inputs.options import DEFAULT_OPTIONS, InputOptions
from refkern.io.tensor_files import NamedTensorProto
from refkern.ir.graph import Graph, Value
from refkern.text import escape_line


@dataclass
class Feed:
    """The values of a graph's inputs for one run, and how they were obtained."""

    values: dict[str, Value] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    generated: bool = False
    files: list[str] = field(default_factory=list)  # The INPUT arguments, for commands that findings suggest.
    style: InputStyle | None = None  # Of a generated feed.
    sample: str | int | None = None  # Its file name or index, if it is one of several samples.
    options: InputOptions = DEFAULT_OPTIONS  # Those that it was generated or decoded with.
    step: int = 1  # Which consecutive invocation of the model it is for.


class _NamedValue(NamedTuple):
    name: str
    value: Any
    origin: str  # The file or the list item that holds it.


def bind_inputs(
    graph: Graph, given: Any, options: InputOptions = DEFAULT_OPTIONS, format: Format | None = None
) -> Feed:
    """`given` is a dict by name, an array or a file, a list of those, or nothing for generated inputs.

    With a `format`, generated inputs are tried on the graph, and others are chosen if it cannot run on them.
    """
    if isinstance(given, Feed):
        return given
    is_empty = given is None or (isinstance(given, list | tuple) and not given)
    if options.dim and not is_empty:
        raise RefkernError("--dim sets the sizes of generated inputs, but an input was given. Omit one of the two.")
    if type(given) is dict and tuple(given) == graph.inputs:
        return _convert_all(graph, given, options, Feed())
    if type(given) is np.ndarray and len(required := graph.required_inputs) == 1:
        return _convert_all(graph, {required[0].name: given}, options, Feed())
    if is_empty:
        return generate_feed(build_generator(graph, format, options.dim))
    feed = Feed()
    named, positional = _read_values(graph, given if isinstance(given, list | tuple) else [given], feed)
    matched, unused = _match_names(graph, named)
    unmatched_inputs = [tensor.name for tensor in graph.required_inputs if tensor.name not in matched]
    # numpy.savez calls unnamed arrays arr_0 and so on, and LiteRT calls an unnamed tensor "".
    if unmatched_inputs and not positional and _are_unnamed(unused):
        positional, unused = [item.value for item in unused], []
    if len(positional) != len(unmatched_inputs):
        expected = ", ".join(f"'{tensor.name}' {tensor}" for tensor in graph.required_inputs) or "no input"
        actual = [*(f"'{item.name}'" for item in named), *([f"{len(positional)} unnamed"] if positional else [])]
        raise RefkernError(escape_line(f"The model expects {expected}, but got {', '.join(actual) or 'none'}."))
    matched |= zip(unmatched_inputs, positional)
    feed.notes += [escape_line(f"'{item.name}' is not an input of this model and was not used.") for item in unused]
    return _convert_all(graph, matched, options, feed)


def generate_feed(generator: InputGenerator, style: InputStyle = "signed") -> Feed:
    note = f"No input was given, so seeded random inputs were generated. {generator.describe()}".rstrip()
    return Feed(generator.generate(style), [note] if generator.shapes else [], generated=True, style=style)


def _read_values(graph: Graph, items: Sequence[Any], feed: Feed) -> tuple[list[_NamedValue], list[Any]]:
    """The named and the positional values among `items`. Files and notes are recorded in `feed`."""
    named, positional = [], []
    for index, item in enumerate(items):
        content, origin = item, f"inputs[{index}]"
        if isinstance(item, str | os.PathLike):
            feed.files.append(origin := os.fspath(item))
            content = read_input_argument(origin)
        if isinstance(content, NamedTensorProto) and not resolve_name(graph, name := next(iter(content)), graph.inputs):
            note = f"The name '{name}' in {origin} is not an input of this model, so the file was matched by position."
            feed.notes.append(escape_line(note))
            content = content[name]
        if isinstance(content, Mapping):
            named += [_NamedValue(name, value, origin) for name, value in content.items()]
        else:
            positional.append(content)
    return named, positional


def _are_unnamed(items: list[_NamedValue]) -> bool:
    groups = (group for _, group in itertools.groupby(items, key=lambda item: item.origin))
    return all(item.name in (f"arr_{index}", "") for group in groups for index, item in enumerate(group))


def _convert_all(graph: Graph, matched: Mapping[str, Value], options: InputOptions, feed: Feed) -> Feed:
    for name in graph.inputs:
        if name in matched:
            feed.values[name] = convert_input(graph.get_tensor(name), matched[name], options, feed.notes)
    return feed


def resolve_name(graph: Graph, key: str, names: Collection[str]) -> str | None:
    """The one of `names` that a user means by `key`."""
    spellings = (key, graph.aliases.get(key), f"{key}:0", str(key).removesuffix(":0"), f"serving_default_{key}:0")
    return next((name for name in spellings if name and name in names), None)


def _match_names(graph: Graph, named: list[_NamedValue]) -> tuple[dict[str, Value], list[_NamedValue]]:
    """The values by input name, and those that match no input. Raises if two match the same input."""
    matched, unused = dict[str, _NamedValue](), []
    for item in sorted(named, key=lambda item: item.name not in graph.inputs):  # Exact names take precedence.
        name = resolve_name(graph, item.name, graph.inputs)
        if name and name not in matched:
            matched[name] = item
        elif not name or (name != item.name and item.name in graph.producers):  # A capture has other tensors too.
            unused.append(item)
        else:
            first = matched[name]
            message = (
                f"Input '{name}' is given twice: as '{first.name}' in {first.origin} and as '{item.name}' in "
                f"{item.origin}. Give each input once."
            )
            raise RefkernError(escape_line(message))
    return {name: item.value for name, item in matched.items()}, unused
