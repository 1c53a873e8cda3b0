"""The constants that a converter can derive from a layer of the source, by folding its neighbouring ops into it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refkern.analysis.equivalence.trace import OpRecord, TensorRecord
from refkern.analysis.equivalence.values import is_float_array
from refkern.ir.graph import Graph, Node
from refkern.ir.traits import DATA_MOVEMENT, OpCategory
from refkern_kernels._arrays import Array

_MAX_FOLDED_OPS = 5  # A bias, and a batch norm decomposed into four ops.
_CHANNEL_AXES = (-1, 1)
_CHECKED_POSITION_COUNT = 16  # Per channel.
_MAX_FORMULA_ERROR = 1e-6
_DEFAULT_EPSILONS = (1e-5, 1e-4)  # Of batch norm in ONNX and in TensorFlow.


@dataclass(frozen=True)
class _Affine:
    """x * gain + offset. Each has one element, or one per channel."""

    gain: Array
    offset: Array

    def compose(self, inner: _Affine) -> _Affine:
        return _Affine(self.gain * inner.gain, self.gain * inner.offset + self.offset)


_IDENTITY = _Affine(np.ones(1), np.zeros(1))


def iterate_folded_weights(weights: TensorRecord) -> Iterator[Array]:
    """`weights` times the gains of the ops before and after the layer that reads them."""
    for layer in weights.consumers[:1]:
        before, after = (_list_gains(_list_foldable(layer, is_forward)) for is_forward in (False, True))
        for input_gain, output_gain in itertools.islice(itertools.product(before, after), 1, None):
            for a, b in itertools.product(
                *(list_broadcasts(x, weights.value.shape) for x in (input_gain, output_gain))
            ):
                yield weights.value * np.float32(a * b)


def iterate_folded_biases(weights: TensorRecord) -> Iterator[Array]:
    """The bias of the layer that reads `weights`, with each number of the following ops folded into it."""
    for layer in weights.consumers[:1]:
        own = next((x for x in _list_constants(layer) if x is not weights), None)
        bias = own.value.ravel() if own else np.zeros(1)
        for affine in _list_foldable(layer, is_forward=True):
            if _can_broadcast(affine.gain, affine.offset, bias):
                yield np.asarray(affine.gain * bias + affine.offset, np.float32)


def list_broadcasts(factors: Array, shape: tuple[int, ...]) -> list[Array]:
    """`factors` along each axis of `shape` that has their length."""
    if factors.size == 1:
        return [factors.reshape(())]
    return [factors.reshape(-1, *[1] * (len(shape) - 1 - i)) for i, size in enumerate(shape) if size == factors.size]


def _list_gains(maps: Sequence[_Affine]) -> list[Array]:
    """The distinct gains, 1 first."""
    gains = [_IDENTITY.gain]
    for affine in maps:
        if not np.array_equal(affine.gain, gains[-1]):
            gains.append(affine.gain)
    return gains


def _list_foldable(layer: OpRecord, is_forward: bool) -> list[_Affine]:
    """The combined effect of one, two or more consecutive affine ops after `layer`, or before it."""
    maps, op = [_IDENTITY], layer
    while len(maps) <= _MAX_FOLDED_OPS:
        if is_forward:
            neighbours = [consumer for y in op.outputs[:1] for consumer in y.consumers[:4]]
        else:
            neighbours = [x.producer for x in op.inputs[:1] if x and x.producer]
        op, affine = next(((x, found) for x in neighbours if (found := _find_affine(x))), (op, None))
        if affine is None or not _can_broadcast(affine.gain, affine.offset, maps[-1].gain, maps[-1].offset):
            break
        maps.append(affine.compose(maps[-1]) if is_forward else maps[-1].compose(affine))
    return maps[1:]


def _can_broadcast(*vectors: Array) -> bool:
    return len({x.size for x in vectors} - {1}) <= 1


def _list_constants(op: OpRecord) -> list[TensorRecord]:
    return [x for x in op.inputs if x and not x.is_input_dependent and is_float_array(x.value) and x.value.size]


def _find_affine(op: OpRecord) -> _Affine | None:
    """The formula of the op's constants that gives its recorded result. That needs no op names, in any framework."""
    operands = [x.value for x in op.inputs if x and x.is_input_dependent]
    if len(operands) != 1 or not op.outputs:
        return None
    x, y = operands[0], op.outputs[0].value
    if not (is_float_array(x) and is_float_array(y) and x.shape == y.shape and x.ndim > 1 and x.size):
        return None
    best, best_error = None, _MAX_FORMULA_ERROR
    for axis in _CHANNEL_AXES:
        constants = [constant.value for constant in _list_constants(op)]
        if any(constant.size not in (1, x.shape[axis]) for constant in constants):
            continue
        x_rows, y_rows = _sample_rows(x, axis), _sample_rows(y, axis)
        for affine in _iterate_formulas([c.ravel().astype(np.float64) for c in constants], op.attributes):
            terms = affine.gain * x_rows, affine.offset, -y_rows
            if (error := np.max(np.abs(sum(terms)) / (sum(map(np.abs, terms)) + 1e-30))) < best_error:
                best, best_error = affine, float(error)
    return best


def _sample_rows(x: Array, channel_axis: int) -> Array:
    """[positions, channels]"""
    moved = np.moveaxis(x, channel_axis, -1)
    indices = np.linspace(0, x.size // moved.shape[-1] - 1, _CHECKED_POSITION_COUNT).astype(int)
    return np.asarray(moved[np.unravel_index(indices, moved.shape[:-1])], np.float64)


def _iterate_formulas(constants: list[Array], attributes: Mapping[str, object]) -> Iterator[_Affine]:
    one, zero = _IDENTITY.gain, _IDENTITY.offset
    scalars = [float(x) for x in attributes.values() if isinstance(x, float | np.floating)]
    match constants:
        case []:  # PyTorch passes a scalar operand as an attribute.
            for scalar in scalars:
                yield from _iterate_formulas([np.array([scalar])], {})
        case [c]:
            yield from itertools.starmap(_Affine, [(c, zero), (1 / c, zero), (one, c), (one, -c), (-one, c)])
        case [_, _] | [_, _, _, _]:  # Batch norm, without or with gamma and beta.
            gamma, beta, mean, variance = [one, zero, *constants][-4:]
            for epsilon in *scalars, *_DEFAULT_EPSILONS:
                gain = gamma / np.sqrt(variance + epsilon)
                yield _Affine(gain, beta - mean * gain)


def find_deferred_scale(node: Node, graph: Graph, consumers: Mapping[str, list[Node]]) -> Array | None:
    """The constant factor that a later Mul applies to the result of `node`, as it does to that of a MatMulInteger."""
    name = node.outputs[0]
    for consumer in consumers.get(name, ()):
        if consumer.category is OpCategory.CAST:
            return find_deferred_scale(consumer, graph, consumers)
        if consumer.category is OpCategory.MULTIPLY:
            pending = [x for x in consumer.inputs if x != name]
            for factor in pending:
                if is_float_array(data := graph.get_tensor(factor).data):
                    return data.ravel().astype(np.float32) if data.all() else None
                producer = graph.producers.get(factor)
                if producer and producer.category in DATA_MOVEMENT | {OpCategory.MULTIPLY} and len(pending) < 8:
                    pending += producer.inputs
    return None
