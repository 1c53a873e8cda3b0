"""What low precision costs a conversion that is otherwise correct: layer by layer, and in the outputs."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from refkern.analysis.equivalence import evidence, findings
from refkern.analysis.equivalence.evidence import LayerLoss, OutputError
from refkern.analysis.equivalence.matcher import Matcher
from refkern.analysis.equivalence.output_parts import MIN_RANGE_RATIO, find_small_parts
from refkern.analysis.equivalence.outputs import OutputPair
from refkern.analysis.equivalence.recorder import ComputedOp, ComputedTensor
from refkern.analysis.equivalence.trace import RecordedValue
from refkern.analysis.equivalence.values import (
    MASK_THRESHOLD,
    compute_relative_error,
    decode,
    find_signal_elements,
    get_real_range,
    is_float_array,
)
from refkern.ir.graph import Node
from refkern.ir.traits import OpCategory
from refkern.reporting.findings import Severity
from refkern_kernels._arrays import Array

DEFAULT_MAX_OUTPUT_ERROR = 0.3  # An SQNR of 10 dB. A layer that adds this much has destroyed its signal.
_MIN_PROBABILITY = 1e-6
_ENCODINGS = {OpCategory.IDENTITY, OpCategory.QUANTIZE, OpCategory.DEQUANTIZE}
_CACHE_NAME = re.compile(r"present|past|cache", re.IGNORECASE)


def rank_losses(matcher: Matcher) -> dict[ComputedTensor, LayerLoss]:
    """The worst execution of each op that rounds to low precision, the worst first."""
    worst: dict[Node | None, tuple[ComputedTensor, LayerLoss]] = {}
    for tensor, error in sorted(matcher.added_errors.items(), key=lambda item: -item[1]):
        assert tensor.op and tensor.cut
        if not error or tensor.op.node in worst:
            continue
        if error < DEFAULT_MAX_OUTPUT_ERROR or matcher.acceptance.is_signal_above_rounding(tensor):
            worst[tensor.op.node] = tensor, LayerLoss(tensor.op.ref, error, tensor.cut.source.name)
    return dict(worst.values())


def measure_output_errors(
    pairs: Sequence[OutputPair], actual: Mapping[str, RecordedValue], expected: Mapping[str, RecordedValue]
) -> list[OutputError]:
    """`actual` comes from a run without substitutions, in which errors accumulate. The worst real output is first."""
    errors = []
    for pair in pairs:
        name, tensor, source = pair.converted.name, pair.converted.tensor, pair.source.tensor
        if not (pair.layout and is_float_array(tensor.value)) or np.shape(actual[name]) != tensor.value.shape:
            continue
        value, reference = decode(actual[name], tensor.quantization), source.value
        if isinstance(source, ComputedTensor) and np.shape(expected.get(pair.source.name, ())) == reference.shape:
            reference = decode(expected.get(pair.source.name, source.stored), source.quantization)
        reference = pair.layout.arrange(reference, value.shape)
        # A spread far below the mean is no signal to lose.
        is_constant = bool(np.ptp(value) == 0 and reference.std() > np.abs(reference).mean() / 100)
        is_cache, error = bool(_CACHE_NAME.search(name)), compute_relative_error(value, reference)
        scores, parts = _compare_scores(name, value, reference), _measure_small_parts(name, tensor, value, reference)
        worst_part = max(parts, key=lambda part: part.relative_error, default=None)
        errors.append(OutputError(name, error, is_constant, is_cache, *scores, worst_part))
    return sorted(errors, key=lambda error: (error.is_cache, -error.relative_error))


def _measure_small_parts(name: str, output: ComputedTensor, actual: Array, expected: Array) -> Iterator[OutputError]:
    copies = [output]
    while (op := copies[-1].op) and op.node and op.node.category in _ENCODINGS and copies[-1].operands:
        copies.append(copies[-1].operands[0])
    scales = [float(x.quantization.scale.max()) for x in copies if x.quantization]
    if not (op and op.node and op.node.category is OpCategory.CONCATENATE and scales):
        return
    shapes = [x.value.shape for x in op.operands if x and is_float_array(x.value) and x.value.ndim == actual.ndim]
    largest = float(np.abs(expected).max(initial=0))
    for part in filter(None, find_small_parts(expected, shapes)):
        cause = evidence.SharedScale(op.ref, max(scales), float(np.abs(expected[part]).max()), largest)
        yield OutputError(name, compute_relative_error(actual[part], expected[part]), False, False, shared_scale=cause)


def _compare_scores(name: str, actual: Array, expected: Array) -> tuple[float | None, float | None]:
    """Top-1 agreement and KL(source || converted), if the last axis holds class scores or logits."""
    class_count = expected.shape[-1] if expected.ndim else 0
    has_scores = expected.ndim <= 2 or expected.size == class_count or "logits" in name.lower()
    if class_count < 2 or not (has_scores and np.isfinite(actual).all() and np.isfinite(expected).all()):
        return None, None
    p, q = (x.reshape(-1, class_count).astype(np.float64) for x in (expected, actual))
    agreement = float((p.argmax(-1) == q.argmax(-1)).mean())
    if p.min() < 0 or not np.allclose(p.sum(-1), 1, atol=0.05):
        p, q = (np.exp(x - x.max(-1, keepdims=True)) for x in (p, q))
    # A quantized probability of 0 would make the divergence infinite.
    p, q = (np.maximum(x, _MIN_PROBABILITY * x.max(-1, keepdims=True).clip(_MIN_PROBABILITY)) for x in (p, q))
    p, q = (x / x.sum(-1, keepdims=True) for x in (p, q))
    return agreement, float((p * np.log(p / q)).sum(-1).mean())


def find_precision_loss(
    losses: Mapping[ComputedTensor, LayerLoss], errors: Sequence[OutputError], limit: float, severity: Severity | None
) -> Iterator[findings.QuantizationLoss]:
    """`severity` is that of an output over `limit`, or None if the inputs are too artificial for a finding."""
    errors = [error for error in errors if not error.is_cache] or errors  # A cache matters only through the others.
    failed = next((error for error in errors if error.relative_error > limit or error.is_constant), None)
    destroyed = [tensor for tensor, loss in losses.items() if loss.added_error > DEFAULT_MAX_OUTPUT_ERROR]
    if not (failed and severity):
        part_limit = max(limit, DEFAULT_MAX_OUTPUT_ERROR)
        for part in (error.worst_part for error in errors):
            if part and part.shared_scale and part.relative_error > part_limit:
                yield findings.QuantizationLoss(
                    severity=severity or "warning",
                    nodes=[part.shared_scale.op],
                    cause=part.shared_scale,
                    output=part,
                    max_output_error=part_limit,
                )
                return
        failed, severity = None, "warning"
        if not destroyed or max((error.relative_error for error in errors), default=1) < DEFAULT_MAX_OUTPUT_ERROR / 3:
            return
    if not losses:
        yield findings.QuantizationLoss(severity=severity, output=failed, max_output_error=limit)
        return
    # An op's error includes the rounding of its operands, so the ops after the origin may show as much as it does.
    largest = min(next(iter(losses.values())).added_error, 1)
    origin = min((x for x in destroyed if losses[x].added_error > largest / 2), key=lambda x: x.index, default=None)
    origin = origin or next(iter(losses))
    cause = _find_cause(origin)
    ops = [losses[tensor].op for tensor in dict.fromkeys([origin, *destroyed])]
    if isinstance(cause, evidence.MaskSetsScale) and (producer := _find_float_producer(origin)):
        ops.insert(0, producer.ref)
    yield findings.QuantizationLoss(
        severity=severity,
        nodes=ops,
        added_error=losses[origin].added_error,
        cause=cause,
        output=failed,
        max_output_error=limit,
    )


def _find_float_producer(tensor: ComputedTensor) -> ComputedOp | None:
    """The op whose result `tensor` only quantizes."""
    assert tensor.cut
    operands = (x for x in tensor.operands if x.cut and x.cut.source is tensor.cut.source and not x.quantization)
    return next((x.op for x in operands), None)


def _find_cause(tensor: ComputedTensor) -> evidence.LossCause | None:
    if tensor.quantization is None:
        return None
    x, scale = tensor.value, float(tensor.quantization.scale.max())
    low, high = get_real_range(tensor.stored.dtype, tensor.quantization)
    signal = x[find_signal_elements(x)]
    magnitude = float(np.abs(signal).max(initial=0))
    if low <= MASK_THRESHOLD and magnitude < -MASK_THRESHOLD / 2:
        return evidence.MaskSetsScale(scale, low, magnitude)
    if signal.size and compute_relative_error(signal.clip(low, high), signal) > DEFAULT_MAX_OUTPUT_ERROR / 3:
        return evidence.Saturation((low, high), (float(signal.min()), float(signal.max())))
    return _find_shared_scale(tensor, scale, magnitude)


def _find_shared_scale(tensor: ComputedTensor, scale: float, magnitude: float) -> evidence.SharedScale | None:
    """Follow the tensor to an op that joins it with much larger values under the same scale."""

    def has_scale(x: ComputedTensor) -> bool:
        return x.quantization is None or float(x.quantization.scale.max()) == scale

    pending = [tensor]
    for current in pending:
        for op in (op for op in current.consumers if isinstance(op, ComputedOp)):
            results = [y for y in op.results if y and has_scale(y) and is_float_array(y.value)]
            others = [x for x in op.operands if x and x is not current and x.is_input_dependent and has_scale(x)]
            largest = max((float(np.abs(x.value).max()) for x in others if is_float_array(x.value)), default=0)
            if any(y.value.size > current.value.size for y in results) and largest > MIN_RANGE_RATIO * magnitude:
                return evidence.SharedScale(op.ref, scale, magnitude, largest)
            pending += [y for y in results if len(pending) < 16]
    return None


def describe_overflow(tensor: ComputedTensor, severity: Severity) -> findings.Divergence:
    assert tensor.op
    source_ops = [op.ref] if tensor.cut and (op := tensor.cut.source.producer) else []
    cause = evidence.Overflow(tensor.stored.dtype.name)
    return findings.Divergence(severity=severity, nodes=[tensor.op.ref], source_nodes=source_ops, cause=cause)
