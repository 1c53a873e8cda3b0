"""Give two models the same inputs, whatever each calls them and however it lays them out or quantizes them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from refkern.analysis.equivalence.layouts import list_channel_moves
from refkern.analysis.equivalence.values import encode, get_real_range, is_float_array
from refkern.errors import RefkernError
from refkern.execution.format import Format
from refkern.inputs.binding import Feed, bind_inputs
from refkern.inputs.generation import InputStyle, build_generator, generate_inputs
from refkern.inputs.options import DEFAULT_OPTIONS, InputOptions
from refkern.inputs.roles import find_index_limits
from refkern.inputs.steps import build_next_feed
from refkern.ir.graph import Graph, Node, Shape, Tensor, Value
from refkern.ir.quantization import Quantization
from refkern.ir.traits import DATA_MOVEMENT, OpCategory
from refkern.ir.traversal import find_consumers
from refkern.reporting.formatting import format_number, shorten_name
from refkern_kernels._arrays import is_float

_MAX_CLIPPED_FRACTION = 0.1  # Of an input's norm. Beyond it, the input is unlike the calibration data.
_INPUT_OPS = DATA_MOVEMENT | {OpCategory.QUANTIZE}
_DESCRIPTIONS = {
    "signed": "generated signed inputs",
    "left-padded": "generated left-padded inputs",
    "zero": "all-zero inputs",
    "large": "generated large inputs",
}


@dataclass
class Sample:
    """One set of inputs, as each of the two models takes it."""

    style: InputStyle | None  # None for the user's own inputs.
    source: Feed
    converted: Feed
    input_names: dict[str, str]  # The source's name for each input of the converted model.
    is_transposed: bool  # Whether the models disagree on where the channel axis goes.
    range_note: str = ""  # Set if the inputs exceed the range that the converted model was calibrated for.

    @property
    def step(self) -> int:
        return self.source.step

    @property
    def is_extreme(self) -> bool:
        return self.style in ("zero", "large")

    def __str__(self) -> str:
        return describe_inputs(self.style)


def describe_inputs(style: InputStyle | None) -> str:
    return _DESCRIPTIONS[style] if style else "the given inputs"


class _InputPair(NamedTuple):
    source: Tensor
    converted: Tensor


def has_inputs(given: Any) -> bool:
    return not (given is None or (isinstance(given, list | tuple) and not given))


class SamplePairing:
    """Derives each model's feed from one set of inputs."""

    def __init__(self, source: Graph, converted: Graph, options: InputOptions = DEFAULT_OPTIONS) -> None:
        self._source, self._converted, self._options = source, converted, options
        self._pairs = _pair_inputs(source, converted)
        consumers = find_consumers(converted)
        names = (pair.converted.name for pair in self._pairs)
        self._ranges = {name: _find_calibrated_range(converted, consumers, name) for name in names}

    def bind(self, given: Any) -> Sample:
        """`given` may fit either model."""
        source, converted, pairs = self._source, self._converted, self._pairs
        try:
            feed = _bind_paired_inputs(source, given, pairs, self._options)
        except RefkernError as error:
            try:
                feed = bind_inputs(converted, given, self._options)
            except RefkernError:
                raise error from None
            return _derive_from_converted(None, source, feed, pairs)
        sample = _derive_from_source(None, source, feed, converted, pairs)
        return replace(sample, range_note=_describe_exceeded_range(feed, self._ranges, pairs))

    def generate(self, source_format: Format | None, converted_format: Format, batch_size: int) -> Iterator[Sample]:
        """One sample per style. The model that declares more about its inputs decides their shapes and ranges."""
        source, converted, pairs = self._source, self._converted, self._pairs
        converted_decides = sum(_count_constraints(x.converted) - _count_constraints(x.source) for x in pairs) >= 0
        names = tuple(pair.converted.name if converted_decides else pair.source.name for pair in pairs)
        graph, format = (converted, converted_format) if converted_decides else (source, source_format)
        generator = build_generator(replace(graph, inputs=names), format, self._options.dim, batch_size)
        if not converted_decides:  # A PyTorch source has no nodes to show which inputs are indices.
            limits = find_index_limits(converted)
            renamed = {x.source.name: limits[x.converted.name] for x in pairs if x.converted.name in limits}
            generator = generator if source.nodes else replace(generator, index_limits=renamed)
        for style in generator.styles:
            values = generator.generate(style)
            for name, pair in zip(names, pairs):
                span = self._ranges[pair.converted.name]
                if span and is_float_array(x := values[name]):
                    low, high = span
                    values[name] = np.asarray((low + high) / 2 + x * (high - low) / 8).clip(low, high)
            feed = Feed(values, list(filter(None, [generator.describe()])), generated=True, style=style)
            if converted_decides:
                yield _derive_from_converted(style, source, feed, pairs)
            else:
                yield _derive_from_source(style, source, feed, converted, pairs)

    def build_next(self, sample: Sample, source_outputs: Mapping[str, Value]) -> Sample:
        """The next invocation. Both models get the source's KV cache, so that errors do not accumulate."""
        feed = build_next_feed(self._source, sample.source, source_outputs)
        for name, x in feed.values.items():
            if is_float_array(x) and is_float_array(previous := sample.source.values.get(name)):
                feed.values[name] = x.astype(previous.dtype, copy=False)
        converted = _derive_from_source(sample.style, self._source, feed, self._converted, self._pairs).converted
        return replace(sample, source=feed, converted=converted)


def list_name_spellings(graph: Graph, name: str) -> set[str]:
    """What a tensor may be called in another format."""
    spellings = [name, *(alias for alias, target in graph.aliases.items() if target == name)]
    return {re.sub(r"^serving_default_|[:_]0$", "", spelling).lower() for spelling in spellings}


def _count_constraints(tensor: Tensor) -> int:
    return 100 * bool(tensor.quantization) + sum(isinstance(size, int) + 1 for size in tensor.shape or ())


def _describe_exceeded_range(
    feed: Feed, ranges: Mapping[str, tuple[float, float] | None], pairs: list[_InputPair]
) -> str:
    for source_input, converted_input in pairs:
        x, span = feed.values.get(source_input.name), ranges[converted_input.name]
        if span and is_float_array(x) and np.linalg.norm(x - x.clip(*span)) > _MAX_CLIPPED_FRACTION * np.linalg.norm(x):
            return (
                f"The input '{shorten_name(source_input.name)}' goes from {format_number(x.min())} to "
                f"{format_number(x.max())}, but the converted model was calibrated for {span[0]:.4g} to {span[1]:.4g}."
            )
    return ""


def _find_calibrated_range(graph: Graph, consumers: Mapping[str, list[Node]], name: str) -> tuple[float, float] | None:
    """The range of an input that is quantized, or that the first op to compute with it quantizes."""
    if (tensor := graph.get_tensor(name)).quantization and tensor.dtype:
        return get_real_range(tensor.dtype, tensor.quantization)
    for _ in graph.nodes:
        node = next((node for node in consumers.get(name, ()) if node.category in _INPUT_OPS), None)
        if node is None:
            break
        if node.category is OpCategory.QUANTIZE:
            return _get_quantizer_range(graph, node)
        name = node.outputs[0]
    return None


def _get_quantizer_range(graph: Graph, quantizer: Node) -> tuple[float, float] | None:
    output = graph.get_tensor(quantizer.outputs[0])
    dtype, quantization = output.dtype, output.quantization
    scale, zero_point, *_ = *(graph.get_tensor(name).data for name in quantizer.inputs[1:]), None, None
    if scale is not None and zero_point is not None:
        dtype, quantization = zero_point.dtype, Quantization(scale.astype(float), zero_point.astype(int))
    if quantization is None or dtype is None or dtype.kind not in "iu" or not np.isfinite(quantization.scale).all():
        return None
    return get_real_range(dtype, quantization)


def _bind_paired_inputs(graph: Graph, given: Any, pairs: list[_InputPair], options: InputOptions) -> Feed:
    """An input that the conversion dropped, such as a training flag, need not be given."""
    needed = [pair.source.name for pair in pairs]
    try:
        return bind_inputs(graph, given, options)
    except RefkernError:
        return bind_inputs(
            replace(graph, inputs=tuple(name for name in graph.inputs if name in needed)), given, options
        )


def _derive_from_source(
    style: InputStyle | None, source: Graph, feed: Feed, converted: Graph, pairs: list[_InputPair]
) -> Sample:
    values, is_transposed = _convert_inputs(feed, pairs)
    return Sample(
        style, _add_unpaired_inputs(source, feed), bind_inputs(converted, values), _map_names(pairs), is_transposed
    )


def _derive_from_converted(style: InputStyle | None, source: Graph, feed: Feed, pairs: list[_InputPair]) -> Sample:
    values, is_transposed = _convert_inputs(feed, [(pair.converted, pair.source) for pair in pairs])
    source_feed = bind_inputs(replace(source, inputs=tuple(values)), values)
    return Sample(style, _add_unpaired_inputs(source, source_feed), feed, _map_names(pairs), is_transposed)


def _map_names(pairs: list[_InputPair]) -> dict[str, str]:
    return {pair.converted.name: pair.source.name for pair in pairs}


def _add_unpaired_inputs(source: Graph, feed: Feed) -> Feed:
    for tensor in source.required_inputs:
        if tensor.name not in feed.values:
            scalar = replace(tensor, shape=tensor.shape or ())
            feed.values |= generate_inputs(Graph("", [], {tensor.name: scalar}, (tensor.name,), ()), "zero")
            feed.notes.append(f"Only the source has the input '{tensor.name}', which was set to zero.")
    return feed


def _convert_inputs(feed: Feed, pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[dict[str, Value], bool]:
    """One model's inputs as the other takes them, and whether any had to be transposed."""
    values, is_transposed = {}, False
    for origin, target in pairs:
        x = feed.values.get(origin.name, origin.data)
        if isinstance(x, np.ndarray):
            if origin.quantization and (target.quantization or target.dtype != x.dtype):
                x = origin.quantization.dequantize(x)
            if target.shape is not None and (axes := _find_axes(x.shape, target)) and axes != tuple(range(x.ndim)):
                x, is_transposed = np.ascontiguousarray(x.transpose(axes)), True
            elif _is_reshaped(x.shape, target):
                x = x.reshape([size if isinstance(size, int) else 1 for size in target.shape or ()])
            if target.dtype and is_float_array(x) and (target.quantization or is_float(target.dtype)):
                x = encode(x, target.dtype, target.quantization)
        values[target.name] = x
    return values, is_transposed


def _find_axes(shape: Shape, target: Tensor) -> tuple[int, ...] | None:
    """How to transpose `shape` to fit `target`: not at all, or by moving the channel axis."""
    permutations = [tuple(range(len(shape))), *list_channel_moves(len(shape))]
    return next((axes for axes in permutations if _may_fit([shape[axis] for axis in axes], target)), None)


def _may_fit(sizes: list[Any], target: Tensor) -> bool:
    if target.shape is None or len(sizes) != len(target.shape):
        return target.shape is None
    return all(a == b for a, b in zip(sizes, target.shape) if isinstance(a, int) and isinstance(b, int))


def _is_reshaped(shape: Shape, target: Tensor) -> bool:
    """Whether `target` has another rank and as many elements."""
    sizes = [math.prod(size for size in sizes if isinstance(size, int)) for sizes in (shape, target.shape or ())]
    return target.shape is not None and len(shape) != len(target.shape) and sizes[0] == sizes[1]


def _pair_inputs(source: Graph, converted: Graph) -> list[_InputPair]:
    """Each input of the converted model with the source's: by name, then by shape and type, then in order."""
    free, found = [source.get_tensor(name) for name in source.inputs], {}

    def has_fitting_shape(a: Tensor, b: Tensor) -> bool:
        return a.data is None and (a.shape is None or _find_axes(a.shape, b) is not None or _is_reshaped(a.shape, b))

    def holds_reals(tensor: Tensor) -> bool:
        return "float" in tensor.type_name or bool(tensor.quantization)

    rules = [
        lambda a, b: list_name_spellings(source, a.name) & list_name_spellings(converted, b.name),
        lambda a, b: has_fitting_shape(a, b) and holds_reals(a) == holds_reals(b),
        has_fitting_shape,
    ]
    for rule in rules:
        for b in converted.required_inputs:
            if b.name not in found and (a := next((a for a in free if rule(a, b)), None)):
                found[b.name] = a
                free.remove(a)
    if unpaired := [b for b in converted.required_inputs if b.name not in found]:
        offered = ", ".join(f"'{a.name}' {a}" for a in source.required_inputs) or "none"
        advice = "Give the source first, then its own conversion."
        if found and not free:
            advice = "The converter may have made an input of a constant: freeze it, and convert again."
        raise RefkernError(
            f"The converted model's input '{unpaired[0].name}' {unpaired[0]} fits none of the source's: {offered}. "
            f"{advice}"
        )
    return [_InputPair(found[b.name], b) for b in converted.required_inputs]
