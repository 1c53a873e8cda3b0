"""Pair the outputs of the two models, and compare each pair by shape, type and value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from refkern.analysis.equivalence import findings
from refkern.analysis.equivalence.copies import find_rearranging_op
from refkern.analysis.equivalence.feeds import list_name_spellings
from refkern.analysis.equivalence.findings import DiffFinding
from refkern.analysis.equivalence.layouts import SAME_ORDER, Layout, LayoutSearch, list_channel_moves, list_layouts
from refkern.analysis.equivalence.matcher import Fault, Matcher
from refkern.analysis.equivalence.recorder import ComputedOp, ComputedTensor
from refkern.analysis.equivalence.replay import collect_region
from refkern.analysis.equivalence.trace import RecordedValue, TensorRecord
from refkern.analysis.equivalence.values import is_discrete, is_float_array, is_numeric_array
from refkern.ir.graph import Graph
from refkern_kernels._arrays import Array

_GENERATED_NAMES = ("Identity", "StatefulPartitionedCall", "PartitionedCall")


@dataclass(eq=False)
class Output[T: TensorRecord]:
    name: str
    tensor: T
    spellings: set[str]


@dataclass(eq=False)
class OutputPair:
    converted: Output[ComputedTensor]
    source: Output[TensorRecord]
    layout: Layout | None  # None if the sizes differ.
    is_equal: bool
    is_verified: bool  # Whether a wrong value would have failed the comparison.
    is_noisy: bool = False  # Whether it is equal only within the rounding of low-precision weights.


@dataclass
class OutputComparison:
    pairs: list[OutputPair] = field(default_factory=list)
    findings: list[DiffFinding] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # Of the outputs that count towards coverage.

    @property
    def unequal_pairs(self) -> list[OutputPair]:
        return [pair for pair in self.pairs if not pair.is_equal]


def compare_outputs(matcher: Matcher, source_graph: Graph, is_transposed: bool) -> OutputComparison:
    """Converters rename and reorder outputs, so names only decide among pairs that values do not."""
    graph, source_trace = matcher.model.graph, matcher.index.trace
    declared = source_trace.outputs
    recorded = declared or {x.name: x for x in source_trace.tensors if x.name not in source_graph.inputs}
    sources = [Output(name, x, list_name_spellings(source_graph, name)) for name, x in recorded.items()]
    converted = [
        Output(name, x, list_name_spellings(graph, name))
        for name, x in matcher.trace.outputs.items()
        if isinstance(x, ComputedTensor)
    ]
    comparer = _PairComparer(matcher, is_transposed)
    pairs: dict[Output[ComputedTensor], OutputPair] = {}
    free = list(sources)
    for is_by_name in (True, False):
        for output in (x for x in converted if x not in pairs):
            candidates = _find_namesakes(output, free) if is_by_name else comparer.sort_by_distance(output, free)
            if pair := next((p for p in (comparer.compare(output, x) for x in candidates) if p.is_equal), None):
                pairs[output] = pair
                free.remove(pair.source)
    result = OutputComparison()
    for output in (x for x in converted if x not in pairs):
        is_count_equal = len(sources) == len(converted)
        same_size = [x for x in comparer.sort_by_distance(output, free) if _has_same_size(output, x)]
        if source := next(iter(_find_namesakes(output, free) or same_size or (free if is_count_equal else [])), None):
            pairs[output] = comparer.compare(output, source, is_final=True)
            free.remove(source)
        else:
            result.findings.append(findings.ExtraOutput(name=output.name))
    result.pairs = [pairs[output] for output in converted if output in pairs]
    for pair in result.pairs:
        result.findings += _inspect_equal_pair(pair, sources, matcher, is_transposed) if pair.is_equal else []
    missing = [x.name for x in free] if declared else []
    result.findings += [findings.MissingOutput(source_name=name) for name in missing]
    result.names = [*(x.name for x in converted if x in pairs or not declared), *missing]
    return result


def build_fault(pair: OutputPair) -> Fault:
    tensor, source = pair.converted.tensor, pair.source.tensor
    value, expected = tensor.value, source.value
    if not (is_numeric_array(value) and is_numeric_array(expected)):
        (structure, flat), (source_structure, source_flat) = flatten(value), flatten(expected)
        value, expected = (flat, source_flat) if structure == source_structure else (value, expected)
    elif pair.layout and (value.squeeze().shape == expected.squeeze().shape or not pair.layout.keeps_order):
        expected = pair.layout.arrange(expected, value.shape)
    region = [] if tensor.cut and is_numeric_array(tensor.value) else collect_region(tensor)
    return Fault(tensor, source, expected, value, region, None if region else tensor.cut)


def flatten(value: RecordedValue) -> tuple[object, Array]:
    """The structure of a sequence, a map or a tensor, and its elements as one array of numbers or texts."""
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: str(_decode_text(key)))
        return tuple(map(_decode_text, keys)), flatten(np.array([value[key] for key in keys]))[1]
    if isinstance(value, list):
        parts = [flatten(item) for item in value]
        elements = np.concatenate([flat.ravel() for _, flat in parts]) if parts else np.zeros(0)
        return [structure for structure, _ in parts], elements
    if not isinstance(value, np.ndarray):
        return None, np.zeros(0)
    if value.dtype.kind in "OSU":
        return value.shape, np.array([_decode_text(text) for text in value.flat], object).reshape(value.shape)
    return value.shape, np.stack([value.real, value.imag], -1) if value.dtype.kind == "c" else value


def _decode_text(text: object) -> object:
    return text.decode(errors="surrogateescape") if isinstance(text, bytes) else text


class _PairComparer:
    def __init__(self, matcher: Matcher, is_transposed: bool) -> None:
        self._matcher, self._is_transposed = matcher, is_transposed
        self._compared: dict[tuple[TensorRecord, TensorRecord], OutputPair] = {}

    def sort_by_distance(
        self, output: Output[ComputedTensor], sources: Sequence[Output[TensorRecord]]
    ) -> list[Output[TensorRecord]]:
        """The sources that may hold the values of `output`. Only the nearest few are worth a comparison."""
        if not is_numeric_array(value := output.tensor.value):
            return [x for x in sources if not is_numeric_array(x.tensor.value)]
        search = LayoutSearch(value)
        same_size = [x for x in sources if _has_same_size(output, x) and is_numeric_array(x.tensor.value)]
        return sorted(same_size, key=lambda x: search.find_nearest_layout(x.tensor.value)[0])[:2]

    def compare(
        self, output: Output[ComputedTensor], source: Output[TensorRecord], is_final: bool = False
    ) -> OutputPair:
        """Only a comparison that `is_final` runs every trial before it rejects."""
        tensor, source_tensor = output.tensor, source.tensor
        if not (is_numeric_array(tensor.value) and is_numeric_array(source_tensor.value)):
            return self._compare_structures(output, source, is_final)
        if not _has_same_size(output, source):
            return OutputPair(output, source, None, False, False)
        layouts = self._list_candidate_layouts(tensor.value, source_tensor.value)
        for layout in layouts:
            verdict = self._matcher.acceptance.compare(tensor, source_tensor, layout, is_output=is_final)
            if verdict.is_accepted:
                is_verified = not verdict.is_vacuous and not np.isnan(tensor.value).all()
                # A bound that admits anything must not pair outputs that their names or their order do not.
                if is_verified or is_final or not verdict.is_vacuous:
                    return OutputPair(output, source, layout, True, is_verified, verdict.is_noisy)
        return OutputPair(output, source, layouts[0], False, False)

    def _list_candidate_layouts(self, value: Array, source: Array) -> list[Layout]:
        """An output of the source's shape is read in the source's order, unless the inputs had another layout."""
        nearest = LayoutSearch(value).find_nearest_layout(source)[1]
        if value.squeeze().shape != source.squeeze().shape:
            return [nearest]
        is_allowed = self._is_transposed and _is_channel_move(nearest, source.shape, value.shape)
        return [nearest] if is_allowed else [SAME_ORDER]

    def _compare_structures(
        self, output: Output[ComputedTensor], source: Output[TensorRecord], is_final: bool
    ) -> OutputPair:
        (structure, flat), (source_structure, source_flat) = flatten(output.tensor.value), flatten(source.tensor.value)
        if structure != source_structure or flat.shape != source_flat.shape:
            return OutputPair(output, source, None, False, False)
        if not (is_numeric_array(flat) and is_numeric_array(source_flat)):
            is_equal = flat.tolist() == source_flat.tolist()
            return OutputPair(output, source, None, is_equal, is_equal)
        tensor, source_tensor = _add_flattening(output.tensor), _add_flattening(source.tensor)
        verdict = self._matcher.acceptance.compare(tensor, source_tensor, SAME_ORDER, is_output=is_final)
        is_verified = verdict.is_accepted and not verdict.is_vacuous and not np.isnan(flat).all()
        return OutputPair(output, source, None, verdict.is_accepted, is_verified)


def _add_flattening(tensor: TensorRecord) -> ComputedTensor:
    """A tensor of the elements of a sequence, a map or a complex tensor, through which errors propagate."""
    dtype = np.float32 if isinstance(tensor.value, list | dict) and flatten(tensor.value)[1].dtype == float else None

    def compute(operands: Sequence[RecordedValue]) -> list[RecordedValue]:
        return [np.asarray(flatten(operands[0])[1], dtype)]

    result = ComputedTensor(tensor.name, compute([tensor.value])[0], index=tensor.index + (1 << 30))
    if isinstance(tensor, ComputedTensor):
        result.producer = ComputedOp(-1, "", "", [tensor], compute=compute, results=[result])
        result.has_noise = tensor.has_noise
    return result


def _is_channel_move(layout: Layout, source_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `layout` takes a tensor between NCHW and NHWC."""
    indices = np.arange(np.prod(source_shape)).reshape(source_shape)
    moves = [indices.transpose(axes) for axes in list_channel_moves(len(source_shape))]
    return any(np.array_equal(layout.arrange(indices, shape), moved) for moved in moves)


def _inspect_equal_pair(
    pair: OutputPair, sources: Sequence[Output[TensorRecord]], matcher: Matcher, is_transposed: bool
) -> Iterator[DiffFinding]:
    name, tensor, source = pair.converted.name, pair.converted.tensor, pair.source.tensor
    nodes = [tensor.op.ref] if tensor.op else []
    namesakes = _find_namesakes(pair.converted, sources)
    if namesakes and pair.source not in namesakes and not _is_generated_name(name):
        yield findings.SwappedOutput(nodes=nodes, name=name, source_name=pair.source.name)
    if not (pair.layout and is_numeric_array(value := tensor.value)):
        return
    shape, source_shape = value.shape, source.value.shape
    # The values of a uniform tensor do not show its layout.
    layouts = list_layouts(source_shape, shape) if is_discrete(value) else [pair.layout]
    if shape != source_shape and not (is_transposed and any(_is_channel_move(x, source_shape, shape) for x in layouts)):
        origin = find_rearranging_op(tensor, value, matcher)
        sizes, source_sizes = (sorted(size for size in x if size != 1) for x in (shape, source_shape))
        yield findings.ReshapedOutput(
            severity="warning" if sizes == source_sizes else "error",
            nodes=[origin.ref] if origin else nodes,
            name=name,
            shape=shape,
            source_shape=source_shape,
            keeps_order=pair.layout.keeps_order,
        )
    if not (is_float_array(value) and is_float_array(source.value)) and value.dtype != source.value.dtype:
        is_same_kind = value.dtype.kind in "iu" and source.value.dtype.kind in "iu"
        yield findings.RetypedOutput(
            severity="note" if is_same_kind else "warning",
            nodes=nodes,
            name=name,
            dtype=value.dtype.name,
            source_dtype=source.value.dtype.name,
        )


def _find_namesakes(
    output: Output[ComputedTensor], sources: Sequence[Output[TensorRecord]]
) -> list[Output[TensorRecord]]:
    return [source for source in sources if source.spellings & output.spellings]


def _has_same_size(a: Output[ComputedTensor], b: Output[TensorRecord]) -> bool:
    return getattr(a.tensor.value, "size", None) == getattr(b.tensor.value, "size", None)


def _is_generated_name(name: str) -> bool:
    return name.lstrip("#").isdecimal() or name.startswith(_GENERATED_NAMES)
