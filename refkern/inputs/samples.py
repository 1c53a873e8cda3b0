"""The samples that a command runs on: one input, a data set, or generated inputs. They are read one at a time."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from refkern.errors import NodeError, RefkernError, UnsupportedError
from refkern.execution.format import Format
from refkern.inputs.binding import Feed, bind_inputs, generate_feed
from refkern.inputs.generation import InputGenerator, build_generator
from refkern.inputs.options import DEFAULT_OPTIONS, InputOptions
from refkern.io.directories import list_visible_files
from refkern.io.tensor_files import read_stacked_arrays
from refkern.io.text_arrays import TableArray
from refkern.ir.graph import Graph

SampleId = str | int  # A file name, or an index.


@dataclass
class Samples:
    """An iterable of `Feed`s. One that cannot be read is skipped, and recorded in `unreadable`."""

    graph: Graph
    options: InputOptions
    items: Iterable[tuple[SampleId | None, Any]]  # Each sample's id, and what `bind_inputs` takes.
    count: int | None = None  # None for an iterator of unknown length.
    is_data_set: bool = False
    files: list[Any] = field(default_factory=list)  # The paths that are read, which no output may replace.
    generator: InputGenerator | None = None  # Set if the user gave no input.
    unreadable: dict[SampleId, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Feed]:
        item_count = 0
        for sample_id, given in self.items:
            item_count, feed = item_count + 1, None
            with self.skip_on_error(Feed(sample=sample_id)):
                feed = bind_inputs(self.graph, given, self.options)
            if feed:
                yield replace(feed, sample=sample_id, options=self.options)
        if item_count <= len(self.unreadable):
            reason = next(iter(self.unreadable.values()), "There are none.")
            raise RefkernError(f"No sample could be used. {reason}")

    @contextlib.contextmanager
    def skip_on_error(self, feed: Feed) -> Iterator[None]:
        """In a data set, record a `RefkernError` for this sample and continue, so that no earlier result is lost."""
        try:
            yield
        except RefkernError as error:
            is_about_model = isinstance(error, UnsupportedError) and not isinstance(error, NodeError)
            if feed.sample is None or is_about_model:
                raise
            self.unreadable[feed.sample] = str(error)


def open_samples(
    graph: Graph,
    format: Format | None,
    inputs: Any,
    samples: Any = None,
    options: InputOptions = DEFAULT_OPTIONS,
    style_count: int | None = None,
) -> Samples:
    """With `samples`, `inputs` holds those inputs that are the same for all. With neither, one sample per style."""
    items = list(inputs) if isinstance(inputs, list | tuple) else [] if inputs is None else [inputs]
    if samples is not None:
        entries, count = _list_samples(samples)
        with_shared = ((key, [*(x if isinstance(x, list | tuple) else [x]), *items]) for key, x in entries)
        files = [given for _, given in entries] if isinstance(entries, list) else [samples]
        return Samples(graph, options, with_shared, count, is_data_set=True, files=files + items)
    if not items:
        generator = build_generator(graph, format, options.dim)
        styles = generator.styles[:style_count]
        feeds = ((None, generate_feed(generator, style)) for style in styles)
        return Samples(graph, options, feeds, len(styles), generator=generator)
    if _are_separate_samples(graph, items, options):
        return Samples(graph, options, list(_identify(items)), len(items), is_data_set=True, files=items)
    return Samples(graph, options, [(None, inputs)], 1, files=items)


def _list_samples(samples: Any) -> tuple[Iterable[tuple[SampleId, Any]], int | None]:
    if isinstance(samples, str | os.PathLike):
        if os.path.isdir(samples):
            files = _list_files(Path(samples))
            return [(file.relative_to(samples).as_posix(), file) for file in files], len(files)
        samples = read_stacked_arrays(Path(samples))
    if isinstance(samples, Mapping):  # Arrays by input name, each stacked along its first axis.
        arrays = samples
        counts = {name: len(x) if np.ndim(x) else 0 for name, x in arrays.items()}
        if len(set(counts.values())) != 1:
            raise RefkernError(f"The stacked arrays have first axes of sizes {counts}, expected one sample count.")
        count = next(iter(counts.values()))
        return ((index, {name: np.array(x[index]) for name, x in arrays.items()}) for index in range(count)), count
    if isinstance(samples, np.ndarray) and samples.ndim:
        return ((index, np.array(x, subok=isinstance(x, TableArray))) for index, x in enumerate(samples)), len(samples)
    if not isinstance(samples, Iterable) or isinstance(samples, np.ndarray | bytes):
        raise RefkernError(f"samples is {samples!r:.60}, expected a path or an iterable of dicts.")
    if isinstance(samples, list | tuple):
        return list(_identify(samples)), len(samples)
    return _identify(samples), len(samples) if isinstance(samples, Sized) else None


def _identify(items: Iterable[Any]) -> Iterator[tuple[SampleId, Any]]:
    for index, item in enumerate(items):
        yield os.fspath(item) if isinstance(item, str | os.PathLike) else index, item


def _list_files(directory: Path) -> list[Path]:
    if not (files := list_visible_files(directory)):
        raise RefkernError(f"The directory {directory} has no files, expected one file per sample.")
    return files


def _are_separate_samples(graph: Graph, items: Sequence[Any], options: InputOptions) -> bool:
    """Whether the items are files or dicts of which each is a complete input, and not the parts of one."""

    def is_complete(given: Any) -> bool:
        try:
            bind_inputs(graph, given, options)
        except RefkernError:
            return False
        return True

    if len(items) < 2 or not all(isinstance(item, str | os.PathLike | Mapping) for item in items):
        return False
    return bool(graph.required_inputs) and any(map(is_complete, items[:2])) and not is_complete(items)
