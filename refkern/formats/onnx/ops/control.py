"""Branches and loops."""

import itertools
from collections.abc import Sequence

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import require_array
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.spatial import Ints
from refkern.ir.graph import Graph, Tensor, Value
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array, check_allocation_size

Values = tuple[Value, ...]


@register("If", kind="control", category=OpCategory.BRANCH)
def if_(op: OpContext, condition: Array, *, then_branch: Graph, else_branch: Graph) -> Values:
    """The outputs of the branch that the condition selects. The other branch is not run."""
    return tuple(op.call_subgraph(then_branch if condition.item() else else_branch, []))


@register("Loop", kind="control", category=OpCategory.LOOP)
def loop(
    op: OpContext, trip_count: Array | None = None, condition: Array | None = None, *initial: Value, body: Graph
) -> Values:
    """Run the body at most `trip_count` times while the condition holds; return the state and the scan outputs."""
    counter, flag = (np.ones([1] * len(body.get_tensor(name).shape or ()), np.int64) for name in body.inputs[:2])
    keep_going = flag.astype(bool) if condition is None else condition
    state, rows = list(initial), list[list[Array]]()
    for iteration in itertools.count() if trip_count is None else range(trip_count.item()):
        if condition is not None and not keep_going.item():
            break
        next_condition, *results = op.call_subgraph(
            body, [np.asarray(counter * iteration), keep_going, *state], iteration
        )
        keep_going, state = np.asarray(next_condition), results[: len(state)]
        _append_scan_outputs(rows, results[len(state) :])
    return *state, *_stack_scan_outputs(op, rows, [body.get_tensor(name) for name in body.outputs[1 + len(state) :]])


@register("Scan", kind="control", since=9, category=OpCategory.LOOP)
def scan(
    op: OpContext,
    *operands: Array,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> Values:
    """Run the body on each slice of the scan inputs; return the final state and the stacked scan outputs."""
    state, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    sequences = [np.moveaxis(x, axis, 0) for x, axis in _zip_with_options(scanned, scan_input_axes)]
    final_state, scan_outputs = _run_scan(op, body, state, _apply_directions(sequences, scan_input_directions))
    scan_outputs = _apply_directions(scan_outputs, scan_output_directions)
    return *final_state, *(np.moveaxis(y, 0, axis) for y, axis in _zip_with_options(scan_outputs, scan_output_axes))


@register("Scan", kind="control", since=8, category=OpCategory.LOOP)
def scan_batched(
    op: OpContext, lengths: Array | None, *operands: Array, body: Graph, num_scan_inputs: int, directions: Ints = None
) -> Values:
    """Scan axis 1 of each item of a batch, up to that item's length. Stacked outputs are padded with zeros."""
    state, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    (batch, max_length), rows = scanned[0].shape[:2], []
    for item, length in enumerate([max_length] * batch if lengths is None else lengths.tolist()):
        if not 0 < length <= max_length:
            raise ValueError(f"sequence_lens contains {length}, expected 1 to {max_length}")
        sequences = _apply_directions([x[item, :length] for x in scanned], directions)
        final_state, scan_outputs = _run_scan(op, body, [x[item, ...] for x in state], sequences)
        rows.append(
            [*final_state, *(np.pad(y, [(0, max_length - length)] + [(0, 0)] * (y.ndim - 1)) for y in scan_outputs)]
        )
    return tuple(_stack_scan_outputs(op, rows, op.outputs))


@register("SequenceMap", kind="control", since=17)
def sequence_map(op: OpContext, sequence: list[Array], *others: Value, body: Graph) -> Values:
    """Run the body on each item of the input sequences. An input that is a tensor is passed to every iteration."""
    columns = [x if isinstance(x, list) else [x] * len(sequence) for x in (sequence, *others)]
    rows = [op.call_subgraph(body, items, iteration) for iteration, items in enumerate(zip(*columns, strict=True))]
    return tuple([row[index] for row in rows] for index in range(len(body.outputs)))


def _run_scan(
    op: OpContext, body: Graph, state: Sequence[Array], sequences: list[Array]
) -> tuple[Sequence[Array], list[Array]]:
    if len(lengths := {len(x) for x in sequences}) != 1:
        raise ValueError(f"the scan inputs have lengths {sorted(lengths)}, expected one length")
    rows: list[list[Array]] = []
    for iteration in range(lengths.pop()):
        results = op.call_subgraph(body, [*state, *(x[iteration, ...] for x in sequences)], iteration)
        state = [require_array(y) for y in results[: len(state)]]
        _append_scan_outputs(rows, results[len(state) :])
    return state, _stack_scan_outputs(op, rows, [body.get_tensor(name) for name in body.outputs[len(state) :]])


def _zip_with_options(arrays: Sequence[Array], options: Ints) -> list[tuple[Array, int]]:
    return list(zip(arrays, options or [0] * len(arrays), strict=True))


def _apply_directions(arrays: Sequence[Array], directions: Ints) -> list[Array]:
    return [x[::-1] if backwards else x for x, backwards in _zip_with_options(arrays, directions)]


def _append_scan_outputs(rows: list[list[Array]], outputs: list[Value]) -> None:
    """Keep one iteration's scan outputs, unless the stacked result would exceed the size limit."""
    rows.append([require_array(y) for y in outputs])
    for y in rows[-1]:
        check_allocation_size((len(rows), *y.shape))


def _stack_scan_outputs(op: OpContext, rows: list[list[Array]], declared: list[Tensor]) -> list[Array]:
    """Each column of `rows` as one tensor. With no rows, only the declarations can give its type and shape."""
    if rows:
        return [np.stack(column) for column in zip(*rows)]
    if untyped := [tensor.name for tensor in declared if tensor.dtype is None]:
        raise ValueError(f"its body never ran, and does not declare the type of '{untyped[0]}'")
    shapes = ([size if isinstance(size, int) else 0 for size in tensor.shape or ()] for tensor in declared)
    return [op.cast(np.empty((0, *shape)), np.dtype(tensor.dtype)) for tensor, shape in zip(declared, shapes)]
