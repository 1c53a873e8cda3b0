"""The report of `refkern explain MODEL --op N --at I,J,...`."""

import operator
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from refkern.analysis.explanation.derivation import (
    Derivation,
    Scalar,
    Step,
    find_largest,
    format_value,
    get_operand_name,
)
from refkern.analysis.explanation.element import ElementExplanation, derive_element
from refkern.analysis.explanation.recording import Index
from refkern.analysis.explanation.source import Source
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.isolation import compute_oracle_values
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.inputs.binding import bind_inputs
from refkern.ir.graph import Node, Tensor, Value
from refkern.ir.traversal import select_nodes
from refkern.model import Model, apply_input_overrides
from refkern.reporting.findings import NodeRef, build_notes
from refkern.reporting.formatting import format_table, pluralize, shorten_name
from refkern.reporting.report import Report
from refkern_kernels._arrays import Array

_MAX_LISTED_VALUES = 8


@dataclass
class ElementReport(Report):
    executor: NodeExecutor
    operands: list[Value]
    output: Tensor
    y: Value
    at: Index | None  # None if the output is empty or is not an array.
    explanation: ElementExplanation

    @property
    def result(self) -> Scalar:
        return self.y if self.at is None else np.asarray(self.y)[self.at]

    @property
    def real_value(self) -> float | None:
        """The dequantized result, if it is quantized."""
        if not self.output.quantization or self.at is None:
            return None
        return _dequantize_output(self.output, np.asarray(self.y))[self.at]

    def format_headline(self) -> str:
        if self.at is None:
            return f"{self.executor.node} gives {_summarize_value(self.y)}."
        element = f"element {list(self.at)} of its output" if self.at else "its output"
        dequantized = "" if self.real_value is None else f", which dequantizes to {format_value(self.real_value)}"
        return f"{self.executor.node}: {element} is {format_value(self.result)}{dequantized}."

    def format_body(self) -> Iterable[str]:
        explanation = self.explanation
        summary = Source(self.executor.adapter.function).summary
        attributes = ", ".join(f"{name}={value}" for name, value in self._format_attributes().items())
        yield textwrap.fill(summary + (f" Attributes: {attributes}." if attributes else ""), 110)
        yield format_table(["", "tensor", "type", "values"], [list(row.values()) for row in self._describe_tensors()])
        if explanation.derivation:
            yield from _format_derivation(explanation.derivation)
        if explanation.unrounded is not None:
            yield f"Without any rounding, the quantized value would be {format_value(explanation.unrounded)}."
        if explanation.runtime_results:
            yield "Each runtime's result for the same operands:"
        for result in explanation.runtime_results:
            rule = f", by {result.rule}" if result.rule else ""
            steps = f"\n{_format_steps(result.steps)}" if result.steps else ""
            yield f"{', '.join(result.runtimes)}: {format_value(result.value)}{rule}{steps}"
        if explanation.error_bound is None or not np.isfinite(self.result):
            return
        if explanation.error_bound:
            yield f"A correct runtime is within {explanation.error_bound:.2g} of the unrounded result."
        else:
            yield "A correct runtime gives exactly this value."

    def get_json_fields(self) -> dict[str, Any]:
        explanation, derivation = self.explanation, self.explanation.derivation
        tensors = self._describe_tensors()
        output = tensors.pop() if self.output.name else None
        return {
            "node": NodeRef.from_node(self.executor.node).to_json(),
            "attributes": self._format_attributes(),
            "operands": tensors,
            "output": output,
            "at": self.at,
            "result": self.result,
            "real_value": self.real_value,
            "window": derivation.window if derivation and derivation.window else None,
            "terms": derivation.terms if derivation else [],
            "steps": list(map(asdict, derivation.steps)) if derivation else [],
            "unrounded_code": explanation.unrounded,
            "roundings": list(map(asdict, explanation.runtime_results)),
            "allowed_error": explanation.error_bound,
        }

    def _format_attributes(self) -> dict[str, str]:
        return {
            name: textwrap.shorten(format_value(value) if np.isscalar(value) else _summarize_value(value), 80)
            for name, value in self.executor.node.attributes.items()
        }

    def _describe_tensors(self) -> list[dict[str, str]]:
        roles = [get_operand_name(self.executor, position) for position in range(len(self.operands))]
        rows = [*zip(roles, self.executor.inputs, self.operands), ("output", self.output, self.y)]
        return [
            {
                "role": role,
                "name": shorten_name(tensor.name),
                "type": _format_type(tensor, value),
                "values": _summarize_value(value),
            }
            for role, tensor, value in rows
            if tensor.name
        ]


def explain_element(
    model: Model, inputs: Any, op: str | int | None, at: str | Sequence[int] | None, like: str | None
) -> ElementReport:
    model.format.get_profile(like)  # Validates `like`.
    feed, policy = bind_inputs(model.graph, inputs), TolerancePolicy(model.format, like)
    model, notes = apply_input_overrides(model, feed.values), list(feed.notes)
    node = _select_node(model, op, notes)
    values = compute_oracle_values(policy, model.graph, feed.values, [node])
    name = str(op) if op and op in node.outputs else next(filter(None, node.outputs), "")
    if name and name not in values:
        raise RefkernError(f"{node} has no single result: it is in a loop, or in a branch that these inputs skip.")
    executor = NodeExecutor(node, model.graph, policy.create_context())
    operands = [values.get(input_name) for input_name in node.inputs]
    output, y = model.graph.get_tensor(name), values[name] if name else None
    index, explanation = None, ElementExplanation()
    if isinstance(y, np.ndarray) and y.size:
        index = _select_element(output, y, notes) if at is None else _parse_index(at, node, y.shape)
        if name == node.outputs[0]:
            with np.errstate(all="ignore"):
                explanation = derive_element(policy, executor, operands, y, index)
    return ElementReport(build_notes(notes), executor, operands, output, y, index, explanation)


def _select_node(model: Model, op: str | int | None, notes: list[str]) -> Node:
    if op is None and len(model.graph.nodes) != 1:
        raise RefkernError(f"Select the op to explain with --op. `refkern show {model.label} --nodes` lists them.")
    first, *others = model.graph.nodes if op is None else select_nodes(model.graph, op)
    if others:
        notes.append(f"'{op}' also matches {pluralize(len(others), 'later op')}. Give an index to select another.")
    return first


def _select_element(output: Tensor, y: Array, notes: list[str]) -> Index:
    if y.size > 1:
        notes.append("No --at was given, so the element is the first NaN or else the largest.")
    flat_index = 0 if y.dtype.kind in "OSUc" else find_largest(_dequantize_output(output, y).ravel(), 1)[0]
    return tuple(map(int, np.unravel_index(flat_index, y.shape)))


def _parse_index(at: str | Sequence[int], node: Node, shape: tuple[int, ...]) -> Index:
    try:
        parts = at.strip("[]() ").replace(",", " ").split() if isinstance(at, str) else np.ravel(at)
        index = tuple(int(part) if isinstance(part, str) else operator.index(part) for part in parts)
    except TypeError, ValueError:
        raise RefkernError(f"--at is '{at}', expected comma-separated integers such as 0,3,1.") from None
    if not shape and index == (0,):
        return ()
    if len(index) != len(shape) or not all(-size <= i < size for i, size in zip(index, shape)):
        last = ",".join(str(size - 1) for size in shape) or "0"
        raise RefkernError(
            f"The output of {node} has shape {list(shape)} and no element {list(index)}. The last is --at {last}."
        )
    return tuple(i % size for i, size in zip(index, shape))


def _dequantize_output(tensor: Tensor, y: Array) -> Array:
    return np.reshape(tensor.quantization.dequantize(y), y.shape) if tensor.quantization else y


def _format_derivation(derivation: Derivation) -> Iterable[str]:
    if derivation.window:
        picture = derivation.window.get("picture", [])
        legend = ["(# input, . padding)"] if picture else []
        yield "\n  ".join([derivation.window["summary"], *picture, *legend])
    if terms := derivation.terms:
        rows = [[cell if isinstance(cell, str) else format_value(cell) for cell in term.values()] for term in terms]
        yield f"{derivation.caption}:\n" + textwrap.indent(format_table(list(terms[0]), rows), "  ")
    yield "Step by step:\n" + _format_steps(derivation.steps)


def _format_steps(steps: list[Step]) -> str:
    table = format_table(["", "", ""], [(step.name, format_value(step.value), step.how) for step in steps])
    return textwrap.indent(table.partition("\n")[2], "  ")


def _format_type(tensor: Tensor, value: Value) -> str:
    if not isinstance(value, np.ndarray):
        return str(tensor)
    quantization = tensor.quantization
    text = str(Tensor("", value.dtype, value.shape, quantization))
    if quantization is None:
        return text
    if quantization.scale.size > 1:
        return f"{text}, {quantization.scale.size} scales"
    return f"{text}, scale {format_value(quantization.scale[0])}, zero point {quantization.zero_point[0]}"


def _summarize_value(value: object) -> str:
    """List a few values, and give the range of many."""
    if isinstance(value, list) and len(value) <= _MAX_LISTED_VALUES and all(map(np.isscalar, value)):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, list | dict):
        return pluralize(len(value), "item")
    if not isinstance(value, np.ndarray):
        return "nothing" if value is None else type(value).__name__.lower()
    if value.size <= _MAX_LISTED_VALUES or value.dtype.kind in "OSUc":
        ellipsis = ", ..." if value.size > _MAX_LISTED_VALUES else ""
        return f"[{', '.join(map(format_value, value.ravel()[:_MAX_LISTED_VALUES]))}{ellipsis}]"
    numbers = value[value == value].astype(np.float64)
    parts = [f"{numbers.min():.6g} to {numbers.max():.6g}"] if numbers.size else []
    if nan_count := value.size - numbers.size:
        parts.append(f"{nan_count:,} NaN")
    return ", ".join(parts)
