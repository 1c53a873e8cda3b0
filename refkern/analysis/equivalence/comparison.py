"""Compare two models on one sample."""

import contextlib
import gc
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refkern.analysis.equivalence import evidence, findings
from refkern.analysis.equivalence.constant_cache import ConstantCache
from refkern.analysis.equivalence.evidence import LayerLoss, OutputError
from refkern.analysis.equivalence.explanation import explain_fault
from refkern.analysis.equivalence.feeds import Sample
from refkern.analysis.equivalence.findings import DiffFinding, Divergence
from refkern.analysis.equivalence.matcher import Matcher, MatchingInputs
from refkern.analysis.equivalence.matching import Matching, build_matching
from refkern.analysis.equivalence.output_effects import rank_by_output_effect
from refkern.analysis.equivalence.outputs import OutputComparison, build_fault, compare_outputs
from refkern.analysis.equivalence.parameters import find_different_parameter
from refkern.analysis.equivalence.precision_loss import (
    DEFAULT_MAX_OUTPUT_ERROR,
    describe_overflow,
    find_precision_loss,
    measure_output_errors,
    rank_losses,
)
from refkern.analysis.equivalence.recorder import ComputedOp, ComputedTensor, TensorKey
from refkern.analysis.equivalence.repair import (
    RepairingMatcher,
    Repairs,
    find_rescaled_layers,
    find_suspects,
    find_undone_faults,
)
from refkern.analysis.equivalence.source_index import SourceIndex, iterate_descendants, merge_frontiers
from refkern.analysis.equivalence.sources import ModelSource
from refkern.analysis.equivalence.trace import RecordedValue, Source, TensorRecord
from refkern.analysis.equivalence.values import is_float_array
from refkern.errors import ComputationError, RefkernError, UnsupportedError
from refkern.ir.traversal import find_consumers, find_free_tensors
from refkern.model import Model
from refkern.reporting.findings import NodeRef, Severity

_MAX_RESTARTS = 8  # A wrong shape stops the converted model, and each repair of one takes another run.


@dataclass
class Comparison:
    """What one invocation on one sample showed. Of the tensors, it holds only inputs and the source's outputs."""

    sample: Sample
    matching: Matching = field(default_factory=Matching)
    findings: list[DiffFinding] = field(default_factory=list)
    verified_outputs: dict[str, bool] = field(default_factory=dict)
    ranking: list[LayerLoss] = field(default_factory=list)
    output_errors: list[OutputError] = field(default_factory=list)  # At low precision; the worst real output first.
    source_outputs: dict[str, RecordedValue] = field(default_factory=dict)
    has_low_precision: bool = False
    has_quantized_activations: bool = False
    is_only_source_low_precision: bool = False

    @property
    def has_error(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


@dataclass
class _Pass[M: Matcher]:
    """One run of the converted model against the source's trace."""

    matcher: M
    outputs: OutputComparison = field(default_factory=OutputComparison)
    error: RefkernError | None = None
    failed_op: ComputedOp | None = None


@contextlib.contextmanager
def _defer_garbage_collection() -> Iterator[None]:
    """A trace is one reference cycle. The collector would scan it repeatedly as it grows, and free it samples later."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)  # No collection has run, so the whole trace is in the youngest generation.
        gc.enable()


@_defer_garbage_collection()
@np.errstate(all="ignore")
def compare_models(
    source: Source,
    converted: Model,
    sample: Sample,
    *,
    earlier: Matching | None = None,
    cache: ConstantCache | None = None,
    max_output_error: float | None = None,
    measure_effects: bool = False,
    advance: Callable[[], None] = lambda: None,
) -> Comparison:
    """`earlier` is the matching of another sample. It pairs tensors that this one leaves ambiguous, such as zeros.

    With it, the result has a matching only if it has an error. `cache` may be shared by the samples of two models.
    """
    models = [converted, *([source.model] if isinstance(source, ModelSource) else [])]
    for model in models if sample.step == 1 else ():
        model.reset()
    states = [dict(model.state) for model in models]
    try:
        recorder = source.run_recorder(sample.source.values, advance) if isinstance(source, ModelSource) else None
        index = SourceIndex(recorder.trace if recorder else source.record(sample.source.values, advance))
    except RefkernError as error:
        raise _add_context(error, "In the source") from error
    comparison = Comparison(sample)
    if lost := find_free_tensors(converted.graph):
        comparison.findings.append(_describe_lost_tensor(lost[0], converted, index))
        return comparison
    hints = earlier.source_keys if earlier else {}
    inputs = MatchingInputs(index, recorder, sample.input_names, hints, cache or ConstantCache())
    first = _run_pass(Matcher(converted, inputs, advance), source, sample)
    next_states = [dict(model.state) for model in models]
    comparison.source_outputs = {name: _get_stored(x) for name, x in index.trace.outputs.items()}
    if states[0] and not any(states[1:]) and (persistent := _describe_persistent_state(first)):
        persistent.input_style = sample.style
        comparison.findings.append(persistent)
        return comparison
    last: _Pass[Matcher] | _Pass[RepairingMatcher] = first
    if (cleared := _find_cleared_tensors(first, sample)) is not None:
        last = _run_repairs(first, inputs, cleared, source, sample, states[0])
    matcher = last.matcher
    comparison.findings += _explain_faults(first, last)
    for finding in comparison.findings if sample.style else ():
        if isinstance(finding, Divergence) and isinstance(finding.cause, evidence.FullyMaskedRows):
            finding.severity = "warning"  # Such rows are padding, which the user's own inputs may never have.
    if sample.style == "large" and (matcher.has_low_precision or matcher.acceptance.source_has_noise):
        # Such inputs amplify the noise until it saturates every activation, so only an overflow is evidence.
        comparison.findings = [x for x in comparison.findings if isinstance(x, Divergence) and x.has_nonfinite_values]
    if first.error:
        comparison.findings.append(_describe_failure(first))
    comparison.findings += last.outputs.findings
    verified = {pair.converted.name for pair in first.outputs.pairs if pair.is_verified or not pair.is_equal}
    comparison.has_low_precision = matcher.has_low_precision
    comparison.has_quantized_activations = matcher.has_quantized_activations
    comparison.is_only_source_low_precision = matcher.acceptance.source_has_noise and not matcher.has_low_precision
    if (matcher.has_low_precision or sample.source.sample is not None) and not first.error:
        _restore_states(models, states)
        _measure_precision(comparison, first, matcher, source, max_output_error, measure_effects)
        limit = DEFAULT_MAX_OUTPUT_ERROR if max_output_error is None else max_output_error
        equal = {pair.converted.name for pair in first.outputs.pairs if pair.is_equal}
        verified |= equal & {error.name for error in comparison.output_errors if 0 < error.relative_error <= limit}
    comparison.verified_outputs = {name: name in verified for name in first.outputs.names}
    if earlier is None or comparison.has_error:
        comparison.matching = build_matching(matcher, last.outputs.pairs)
    for finding in comparison.findings:
        finding.input_style = sample.style
    _restore_states(models, next_states)
    return comparison


def _restore_states(models: Sequence[Model], states: Sequence[Mapping[Any, Any]]) -> None:
    for model, state in zip(models, states):
        model.reset()
        model.state.update(state)


def _get_stored(tensor: TensorRecord) -> RecordedValue:
    return tensor.stored if isinstance(tensor, ComputedTensor) else tensor.value


def _describe_persistent_state(later_step: _Pass[Matcher]) -> Divergence | None:
    """The first invocation has agreed, so state explains a difference in a later one."""
    if not (pairs := later_step.outputs.unequal_pairs):
        return None
    suspects = sorted(find_suspects(pair.converted.tensor for pair in pairs), key=lambda tensor: tensor.index)
    stateful = [x.op.ref for x in suspects if x.op and x.op.executor and not x.op.executor.is_pure]
    return Divergence(severity="warning", nodes=stateful[:1], cause=evidence.PersistentState()) if stateful else None


def _run_pass[M: Matcher](matcher: M, source: Source, sample: Sample) -> _Pass[M]:
    try:
        matcher.run(sample.converted.values)
    except ComputationError as error:
        return _Pass(matcher, error=error, failed_op=matcher.build_failed_op(error.node))
    except RefkernError as error:
        if isinstance(matcher, RepairingMatcher):
            return _Pass(matcher, error=error)
        raise _add_context(error, "In the converted model") from error
    return _Pass(matcher, compare_outputs(matcher, source.graph, sample.is_transposed))


def _add_context(error: RefkernError, context: str) -> RefkernError:
    return (UnsupportedError if isinstance(error, UnsupportedError) else RefkernError)(f"{context}: {error}")


def _find_cleared_tensors(first: _Pass[Matcher], sample: Sample) -> set[TensorKey] | None:
    """The tensors that cannot be the cause of a failure, or None if there is nothing to look for."""
    has_failed = bool(first.error or first.outputs.unequal_pairs)
    tensors = [x for x in first.matcher.trace.tensors if isinstance(x, ComputedTensor)]
    if first.error:  # Tensors that no op has read yet are still open, whatever they match.
        ends = [x for x in tensors if x.is_input_dependent and not x.consumers]
        ends += filter(None, first.failed_op.operands if first.failed_op else ())
    else:
        ends = [pair.converted.tensor for pair in first.outputs.pairs]
    if not has_failed and sample.is_extreme:
        return None
    suspects = find_suspects(ends)
    if not (has_failed or any(is_float_array(x.value) and x not in ends for x in suspects)):
        return None
    return {x.key for x in tensors if x.cut is None and x not in suspects}


def _run_repairs(
    first: _Pass[Matcher],
    inputs: MatchingInputs,
    cleared: set[TensorKey],
    source: Source,
    sample: Sample,
    state: Mapping[Any, Any],
) -> _Pass[RepairingMatcher]:
    repairs: Repairs = {}
    for _ in range(_MAX_RESTARTS):
        _restore_states([first.matcher.model], [state])
        matcher = RepairingMatcher(first.matcher.model, inputs, lambda: None, cleared, repairs)
        result = _run_pass(matcher, source, sample)
        if not (result.failed_op and (matcher.repair_operands(result.failed_op) or _has_new_fault(matcher, repairs))):
            break
        repairs = {x.tensor.key: (x.source, x.expected) for x in matcher.faults if not x.constant}
    unmatched = [pair.converted.tensor for pair in result.outputs.unequal_pairs if pair.converted.tensor.cut is None]
    if sum(map(matcher.repair_namesakes, unmatched)):
        result.outputs = compare_outputs(matcher, source.graph, sample.is_transposed)
    return result


def _has_new_fault(matcher: Matcher, repairs: Repairs) -> bool:
    return any(fault.tensor.key not in repairs for fault in matcher.faults if not fault.constant)


def _explain_faults(first: _Pass[Matcher], last: _Pass[Matcher] | _Pass[RepairingMatcher]) -> list[DiffFinding]:
    matcher = last.matcher
    matcher.faults += map(build_fault, last.outputs.unequal_pairs)
    undone = find_undone_faults(matcher)
    faults = sorted((x for x in matcher.faults if x not in undone), key=lambda x: x.tensor.index)
    divergences = list(filter(None, (explain_fault(fault, matcher) for fault in faults)))
    if first.outputs.unequal_pairs and not any(x.severity == "error" for x in divergences):
        # The outputs decide the verdict, whatever the repairs have shown.
        faults = list(map(build_fault, first.outputs.unequal_pairs))
        return [*_group_repeats(filter(None, (explain_fault(fault, first.matcher) for fault in faults)))]
    if last.failed_op and (unrepaired := _find_unrepaired_origin(last.failed_op, matcher)):
        divergences.append(unrepaired)
    harmless = [fault.tensor for fault in matcher.faults if fault in undone]
    harmless += [] if divergences or first.error else find_rescaled_layers(matcher)
    ops = dict.fromkeys(tensor.op.ref for tensor in harmless if tensor.op)
    return [*_group_repeats(divergences), *([findings.UndoneDifference(nodes=list(ops))] if ops else [])]


def _find_unrepaired_origin(failed_op: ComputedOp, matcher: Matcher) -> Divergence | None:
    """The first unmatched op before one that fails, if no repair lets that one run."""
    suspects = find_suspects(x for x in failed_op.operands if x and x.is_input_dependent and not x.cut)
    first = min((x for x in suspects if x.op), key=lambda x: (not is_float_array(x.value), x.index), default=None)
    if first is None or first.op is None:
        return None
    source_ops = [x.producer for x in iterate_descendants(first.frontier) if x.producer and x not in matcher.matched]
    cause = next(filter(None, (find_different_parameter(first.op, op) for op in source_ops[:4])), None)
    return Divergence(nodes=[first.op.ref], cause=cause)


def _group_repeats(divergences: Iterable[Divergence]) -> list[Divergence]:
    """One finding for the same fault in several layers, or in several iterations of a loop."""
    by_op: dict[object, Divergence] = {}
    for divergence in divergences:
        first = [(node.index, node.name) for node in divergence.nodes[:1]]
        by_op.setdefault((*first, isinstance(divergence.cause, evidence.OmittedOps)), divergence)
    groups: dict[object, list[Divergence]] = defaultdict(list)
    for divergence in by_op.values():
        types = [tuple(node.op for node in nodes) for nodes in (divergence.nodes[:1], divergence.source_nodes)]
        names = [re.sub(r"\d+|_", "", node.name) for node in divergence.nodes[:1]]
        groups[(*types, *names, divergence.cause, divergence.severity)].append(divergence)
    return [_merge_divergences(group) if group[1:] else group[0] for group in groups.values()]


def _merge_divergences(group: list[Divergence]) -> Divergence:
    nodes = [*(node for divergence in group for node in divergence.nodes[:1]), *group[0].nodes[1:]]
    return replace(group[0], nodes=list(dict.fromkeys(nodes)), occurrences=group)


def _describe_lost_tensor(name: str, converted: Model, index: SourceIndex) -> findings.CannotRun:
    consumers = find_consumers(converted.graph)[name][:1]
    source = index.by_key.get((name, 0))
    return findings.CannotRun(
        nodes=[NodeRef.from_node(node) for node in consumers],
        reason=f"Nothing produces '{name}', which {consumers[0] if consumers else 'an output'} reads.",
        cause=evidence.OmittedOps((source.producer.ref,)) if source and source.producer else None,
    )


def _describe_failure(failed: _Pass[Matcher]) -> findings.CannotRun:
    if (op := failed.failed_op) is None:
        nodes = [NodeRef.from_node(failed.error.node)] if isinstance(failed.error, ComputationError) else []
        return findings.CannotRun(nodes=nodes, reason=str(failed.error))
    frontier = merge_frontiers(x.frontier for x in op.operands if x)
    following = [other for x in frontier for other in x.consumers[:4]]
    cause = next(filter(None, (find_different_parameter(op, other) for other in following)), None)
    return findings.CannotRun(nodes=[op.ref], reason=str(failed.error), cause=cause)


def _measure_precision(
    comparison: Comparison,
    first: _Pass[Matcher],
    matcher: Matcher,
    source: Source,
    max_output_error: float | None,
    measure_effects: bool,
) -> None:
    sample, losses = comparison.sample, rank_losses(matcher)
    comparison.ranking = list(losses.values())
    expected: Mapping[str, object] = {}
    actual = {name: _get_stored(x) for name, x in first.matcher.trace.outputs.items()}
    try:
        if isinstance(source, ModelSource) and matcher.acceptance.source_has_noise:
            expected = source.model.run(sample.source.values)
        if first.matcher.has_substitutions:
            actual = matcher.model.run(sample.converted.values)
    except RefkernError as error:  # Accumulated errors have changed a shape or an index.
        comparison.findings.append(findings.CannotRun(reason=str(error)))
        return
    errors = comparison.output_errors = measure_output_errors(first.outputs.pairs, actual, expected)
    if measure_effects and errors and errors[0].relative_error:
        comparison.ranking = rank_by_output_effect(losses, matcher, errors[0].name)
    has_fault = any(isinstance(x, Divergence) and x.severity == "error" for x in comparison.findings)
    if has_fault or not matcher.has_low_precision:
        return
    worst = max((error.relative_error for error in errors), default=0)
    # float16 rounding alone stays below 1%, so a smaller error means that the overflow was harmless, as a mask's is.
    if matcher.overflows and worst > 0.01:
        severity: Severity = "warning" if sample.is_extreme else "error"
        comparison.findings += _group_repeats(describe_overflow(x, severity) for x in matcher.overflows)
    elif not sample.is_extreme:
        is_representative = sample.style is None and not sample.range_note
        is_binding = max_output_error is not None or is_representative
        limit = DEFAULT_MAX_OUTPUT_ERROR if max_output_error is None else max_output_error
        over_limit: Severity | None = "error" if is_binding else "warning" if sample.style is None else None
        comparison.findings += find_precision_loss(losses, errors, limit, over_limit)
