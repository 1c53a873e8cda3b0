"""The sentences that the findings of `diff` are made of."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np

from refkern.analysis.equivalence import evidence
from refkern.analysis.equivalence.evidence import Cause
from refkern.reporting.findings import NodeRef
from refkern.reporting.formatting import format_number, shorten_name
from refkern.text import escape_line

_LISTED_OP_COUNT = 6
_FLOAT16_ADVICE = (
    "`refkern tune SOURCE INPUT --precision float16 --max-output-error 1%` finds the ops to keep in float32."
)


def format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.2g}%" if fraction < 0.1 else f"{100 * fraction:,.0f}%"


def format_mismatch(mismatch: evidence.ValueMismatch | evidence.ShapeMismatch) -> str:
    name = quote_name(mismatch.tensor)
    if isinstance(mismatch, evidence.ShapeMismatch):
        return f"{name} has {mismatch.actual}, and the source's has {mismatch.expected}."
    subject = f"At element {list(mismatch.element)} it" if mismatch.element else "It"
    worst = f"{subject} gives {format_number(mismatch.actual)} for the source's {format_number(mismatch.expected)}."
    if count := mismatch.nonfinite_count:
        return f"{count:,} of its {mismatch.size:,} values are NaN or infinite where the source has numbers. {worst}"
    if not isinstance(mismatch.actual, np.floating):
        return f"{name} differs in {format_percentage(mismatch.relative_error)} of its elements. {worst}"
    excess = ""
    if (ratio := mismatch.error_ratio) and 1 < ratio < 1e9:
        times = f"{ratio:,.1f}" if ratio < 10 else f"{ratio:,.0f}"
        excess = f", {times} times what {'quantization' if mismatch.is_noisy else 'rounding'} explains"
    return f"{name} is off by {format_percentage(mismatch.relative_error)}{excess}. {worst}"


def format_cause(cause: Cause | None) -> str:
    match cause:
        case None:
            return "Compare that op's weights and attributes with the source's; `refkern extract` cuts it out."
        case evidence.WrongAttribute(name, converted, source):
            return f"Its attribute {quote_name(name)} is {converted}, not {source} as in the source."
        case evidence.WrongConstant():
            return _format_wrong_constant(cause)
        case evidence.SwappedOperands():
            return "It agrees with the source once two of its operands are swapped."
        case evidence.WrongOperand(converted, source):
            return f"It reads {quote_name(converted)} where the source reads {quote_name(source)}."
        case evidence.WrongArrangement(shape, expected_shape):
            shapes = f" It has shape {list(shape)}, expected {list(expected_shape)}." if shape != expected_shape else ""
            return (
                f"Its result holds the source's values, but in another order.{shapes}\n"
                "Look for a wrong or missing transpose, or a wrong axis."
            )
        case evidence.OmittedOps(ops):
            return (
                f"The converted model leaves out the source's {format_ops(ops)} there.\n"
                "Look for an activation or a layer that the converter dropped."
            )
        case evidence.ExtraOps():
            return "The source has no op there. Look for a layer that was added in the conversion."
        case evidence.WrongGain(gain, weights):
            advice = f" Check the scale of {quote_name(weights)}." if weights else ""
            return f"Its result is {gain:.8g} times the source's.{advice}"
        case evidence.Overflow(dtype):
            return f"Its result overflows {dtype}. Keep it in a wider type, or use a numerically stable formula." + (
                f"\n{_FLOAT16_ADVICE}" if dtype == "float16" else ""
            )
        case evidence.PropagatedNaN():
            return "The source has that NaN in the operand too, but discards it. This op lets it through."
        case evidence.PersistentState():
            return (
                "Its state persists between invocations, and the source's does not, so only the first one agrees.\n"
                "Reset the state before each invocation: reset_all_variables() in LiteRT."
            )
        case evidence.FullyMaskedRows():
            return (
                "Only fully masked rows differ. Softmax is undefined there, and frameworks fill them differently.\n"
                "That matters only if your code reads those positions."
            )
        case _:
            assert_never(cause)


def _format_wrong_constant(cause: evidence.WrongConstant) -> str:
    position = f" at {list(cause.element)}" if cause.element else ""
    text = f"Its constant {quote_name(cause.name)} is {cause.converted}{position}, not {cause.source} as in the source."
    if cause.gain:
        text += f" As a whole it is {cause.gain:.8g} times the source's."
    if cause.may_be_deliberate:
        return f"{text}\nA quantizer that corrects biases or tunes weights, as GPTQ does, may move it this far."
    return f"{text}\nCheck that both models come from the same checkpoint." if cause.element else text


def format_output_error(output: evidence.OutputError) -> str:
    if output.is_constant:
        return f"collapses the output {quote_name(output.name)} to a constant"
    subject = "part of the output" if output.shared_scale else "the output"
    return f"puts {subject} {quote_name(output.name)} off by {format_percentage(output.relative_error)}"


def quote_name(name: str) -> str:
    return f"'{shorten_name(name)}'"


def format_op_type(op: NodeRef) -> str:
    return f"op {op.index} {escape_line(op.op)}"


def format_op(op: NodeRef) -> str:
    text = format_op_type(op) + (f" {quote_name(op.name)}" if op.name else "")
    return text if op.iteration is None else f"{text} in iteration {op.iteration}"


def format_ops(ops: Sequence[NodeRef]) -> str:
    rest = f" and {len(ops) - _LISTED_OP_COUNT} more" if ops[_LISTED_OP_COUNT:] else ""
    return ", ".join(map(format_op, ops[:_LISTED_OP_COUNT])) + rest


def join_op_types(ops: Sequence[NodeRef]) -> str:
    *others, last = list(dict.fromkeys(escape_line(op.op) for op in ops))[-3:]
    return f"{', '.join(others)} and {last}" if others else last


def format_loss_cause(cause: evidence.LossCause | None) -> str:
    match cause:
        case evidence.SharedScale(op, scale, magnitude, other_magnitude):
            return (
                f"Its values reach {magnitude:.3g}, but it shares the scale {scale:.3g} with values up to "
                f"{other_magnitude:.3g}, because {format_op(op)} joins them.\n"
                "Make them separate outputs, or normalize them to one range before they are joined."
            )
        case evidence.MaskSetsScale(scale, mask_value, magnitude):
            return (
                f"A mask value of {mask_value:.3g} sets the scale to {scale:.3g}, so the other values, which reach "
                f"{magnitude:.3g}, are rounded to 0.\n"
                "Keep the mask and the ops up to the softmax in float, or mask with about -100."
            )
        case evidence.Saturation((low, high), (least, greatest)):
            return (
                f"Its values go from {least:.3g} to {greatest:.3g}, but its type holds {low:.3g} to {high:.3g}.\n"
                "Calibrate on inputs like these."
            )
    return (
        "`refkern tune SOURCE INPUT --quantized CONVERTED --max-output-error 5%` finds the ops to keep in float, "
        "and measures cheaper remedies."
    )
