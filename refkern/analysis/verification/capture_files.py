"""Read a capture from an .npz, a directory of dumps or a single dump, and match each file to a tensor."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from refkern.errors import RefkernError
from refkern.inputs.binding import resolve_name
from refkern.inputs.decoding import EncodedFile, read_input_argument
from refkern.io.directories import list_visible_files
from refkern.io.tensor_files import read_arrays
from refkern.ir.graph import Graph, Value
from refkern.text import escape_line, join_names

DUMP_SUFFIXES = (".npy", ".bin", ".raw")
_MAX_LISTED_NAMES = 5

type Dump = Value | EncodedFile  # A raw buffer is decoded once its dtype and shape are known.


def read_capture_files(path: Path, graph: Graph, names: Collection[str]) -> tuple[Mapping[str, Dump], list[str]]:
    """The dumps by tensor name, and the files that match none of `names`. The keys of an .npz are not resolved."""
    if not path.is_dir():
        content = read_dump(path)
        return (content if isinstance(content, dict) else {_get_only_output(path, graph): content}), []
    files = [file.relative_to(path) for file in list_visible_files(path)]
    matched = _match_files([file for file in files if file.suffix.lower() in DUMP_SUFFIXES], graph, names)
    matched_files = set(matched.values())
    unmatched = [file.as_posix() for file in files if file not in matched_files]
    return {name: read_dump(path / file) for name, file in matched.items()}, unmatched


def read_dump(path: Path) -> Dump:
    is_raw = path.suffix.lower() in DUMP_SUFFIXES[1:] and path.is_file()
    return read_input_argument(str(path)) if is_raw else read_arrays(path)


def format_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    return join_names(f"'{name}'" for name in names[:_MAX_LISTED_NAMES]) + more


def _get_only_output(path: Path, graph: Graph) -> str:
    advice = "Give a directory of files, or an .npz, that names each tensor."
    if len(outputs := list(dict.fromkeys(graph.outputs))) != 1:
        raise RefkernError(
            f"{path} holds one array, but the model has {len(outputs)} outputs: {format_names(outputs)}. {advice}"
        )
    if path.stem in graph.producers and path.stem not in outputs:
        raise RefkernError(
            f"{path} is named after an intermediate tensor, but one file stands for the output '{outputs[0]}'. {advice}"
        )
    return outputs[0]


def _match_files(files: list[Path], graph: Graph, names: Collection[str]) -> dict[str, Path]:
    """The file of each tensor. Raises if a file could be two tensors, or two files are the same tensor."""
    stems = {file: file.with_suffix("").as_posix() for file in files}
    exact_names = {file: resolve_name(graph, stem, names) for file, stem in stems.items()}
    claimed_names, names_by_spelling = set(exact_names.values()), _index_spellings(graph, names)
    matched: dict[str, Path] = {}
    for file, stem in stems.items():
        candidates = names_by_spelling[_sanitize_name(stem)]
        if exact_name := exact_names[file]:
            candidates = (candidates - claimed_names) | {exact_name}
        elif len(candidates - claimed_names) == 1:
            candidates = candidates - claimed_names
        if len(candidates) > 1:
            raise RefkernError(
                f"The dump {escape_line(str(file))} is ambiguous: it matches the tensors "
                f"{format_names(sorted(candidates))}. Save an .npz keyed by tensor name."
            )
        for name in candidates:
            if matched.setdefault(name, file) != file:
                raise RefkernError(escape_line(f"The dumps {matched[name]} and {file} both hold '{name}'. Remove one."))
    return matched


def _index_spellings(graph: Graph, names: Collection[str]) -> defaultdict[str, set[str]]:
    """Tensor names by each sanitized file name that can stand for them."""
    spellings = [(alias, name) for alias, name in graph.aliases.items() if name in names]
    for name in names:
        spellings += [(name, name), (name.removesuffix(":0"), name)]
        if (index := graph.get_tensor(name).index) is not None:
            spellings += [(str(index), name), (f"tensor_{index}", name)]
    names_by_spelling = defaultdict(set)
    for spelling, name in spellings:
        names_by_spelling[_sanitize_name(spelling)].add(name)
    return names_by_spelling


def _sanitize_name(name: str) -> str:
    """Replace punctuation by underscores, and drop leading ones and the zero padding of an index."""
    return re.sub(r"^(tensor_)?0+(?=\d+$)", r"\1", re.sub(r"\W", "_", name).lstrip("_"))
