"""One op as a C99 header: its operands, its parameters as integer kernels take them, and its expected outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.analysis.numerics.perturbation import compute_output_bounds
from refkern.analysis.numerics.quantized import iter_known_rules
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.numerics.windows import record_windowed_call
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.formats.tflite.fused_activation import get_activation_range
from refkern.formats.tflite.quantized import get_quantized_range
from refkern.io.c_source import format_array, format_number, format_string, get_c_type, to_identifier
from refkern.ir.graph import Graph, Node, Value, is_float_array
from refkern.ir.quantization import Quantization
from refkern.ir.subgraph import build_subgraph
from refkern.ir.traits import LINEAR, OpCategory
from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels.rounding import fixed_point


def format_header(policy: TolerancePolicy, graph: Graph, node: Node, values: Mapping[str, Value], name: str) -> str:
    """`values` has the operands and the expected outputs of `node`. Every identifier starts with `name`."""
    executor = NodeExecutor(node, graph, policy.create_context())
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor]
    if not executor.is_pure or not all(isinstance(values.get(tensor), np.ndarray) for tensor in tensors):
        raise RefkernError(
            f"A C header cannot hold {node}: it needs an op of plain tensors, with no state, subgraph or randomness."
        )
    header = _Header(policy, executor, {"": None} | {tensor: values[tensor] for tensor in tensors}, to_identifier(name))
    return "\n".join(header.iter_lines()) + "\n"


@dataclass
class _Header:
    """Text from the model appears only in string literals, or reduced to an identifier."""

    policy: TolerancePolicy
    executor: NodeExecutor
    values: dict[str, Any]
    prefix: str

    def __post_init__(self) -> None:
        self.node = self.executor.node
        self.operands, results = ([self.values[x] for x in names] for names in (self.node.inputs, self.node.outputs))
        equivalent = self.policy.format.get_float_equivalent(self.executor, self.operands, results)
        self.input_quantizations = dict(sorted(equivalent.inputs.items())) if equivalent else {}
        self.output_quantizations = dict(equivalent.outputs) if equivalent else {}
        self.output_dtype: np.dtype = next(y.dtype for y in results if y is not None)

    def iter_lines(self) -> Iterator[str]:
        guard = f"REFKERN_{self.prefix.upper()}_H"
        yield "/* Test data for one op, from `refkern extract --format c`. Arrays are row-major. */"
        yield f"#ifndef {guard}\n#define {guard}\n\n#include <math.h>\n#include <stdint.h>"
        sections = {
            "The op, and the rounding that its expected outputs follow.": self._define_op(),
            "Attributes.": self._define_attributes(),
            "The window, per spatial axis.": self._define_window(),
            "Operands. real = scale * (quantized - zero_point).": self._define_operands(),
            "Requantization: real multiplier = multiplier * 2^(shift - 31).": self._define_multipliers(),
            "The range that the output is clamped to.": self._define_activation_range(),
            "Expected outputs.": self._define_outputs(),
        }
        for comment, definitions in sections.items():
            if lines := list(definitions):
                yield from (f"\n/* {comment} */", *lines)
        yield "\n#endif"

    def _define(self, name: str, value: Any) -> str:
        """A macro for a number or a string, and a constant for an array."""
        if isinstance(value, np.ndarray):
            return format_array(f"{self.prefix}_{name}", value)
        text = format_string(value) if isinstance(value, str | bytes) else format_number(value)
        return f"#define {self.prefix.upper()}_{name.upper()} {f'({text})' if text[0] == '-' else text}"

    def _define_op(self) -> Iterator[str]:
        yield self._define("op", self.node.op)
        yield self._define("name", self.node.name)
        if self.executor.adapter.kind == "quantized":
            rule = next(iter_known_rules(self.policy, self.executor, self.operands))
            yield self._define("profile", rule.like)
            yield self._define("rounding", rule.description)

    def _define_attributes(self) -> Iterator[str]:
        attributes = (self.executor.adapter.function.__kwdefaults__ or {}) | self.node.attributes
        for name, value in {f"attribute_{to_identifier(name)}": value for name, value in attributes.items()}.items():
            if isinstance(value, str | bytes | int | float):
                yield self._define(name, value.item() if isinstance(value, np.generic) else value)
            elif (array := np.asarray(value)).dtype.kind in "biuf":
                yield self._define(name, array if array.ndim else array.item())
            elif array.dtype.kind in "SU":
                yield self._define(name, ",".join(map(str, array.ravel().tolist())))

    def _define_window(self) -> Iterator[str]:
        is_windowed = self.node.category in (OpCategory.CONVOLUTION, OpCategory.POOL)
        if is_windowed and (call := record_windowed_call(self.executor, self.operands)):
            window = call.window
            before, after = np.reshape(window.padding, (-1, 2)).T
            fields = {"window_size": window.size, "strides": window.strides, "dilations": window.dilations}
            for name, sizes in (fields | {"padding_before": before, "padding_after": after}).items():
                yield self._define(name, np.array(sizes, np.int32))

    def _define_operands(self) -> Iterator[str]:
        for index, tensor in enumerate(self.node.inputs):
            if tensor:
                yield from self._define_tensor(f"input{index}", tensor, self.input_quantizations.get(index))

    def _define_outputs(self) -> Iterator[str]:
        tensors = [tensor for tensor in self.node.outputs if tensor]
        floats = [tensor for tensor in tensors if is_float_array(self.values[tensor])]
        graph, _ = build_subgraph(self.executor.graph, [self.node], tensors, self.values)
        bounds = compute_output_bounds(self.policy, graph, self.values) if floats else {}
        for index, tensor in enumerate(self.node.outputs):
            if tensor:
                yield from self._define_tensor(f"output{index}", tensor, self.output_quantizations.get(index))
            if tensor in floats:
                bound = np.broadcast_to(bounds[tensor], self.values[tensor].shape)
                yield self._define(f"output{index}_error_bound", bound.astype(float))

    def _define_tensor(self, name: str, tensor: str, quantization: Quantization | None) -> Iterator[str]:
        x = self.values[tensor]
        yield f"typedef {get_c_type(x.dtype)} {self.prefix}_{name}_t;"
        fields = {"name": tensor, "dtype": x.dtype.name, "size": x.size, "rank": x.ndim}
        fields["shape"] = np.array(x.shape, np.int32)
        if quantization:
            zero_point = quantization.zero_point
            fields["scale"] = quantization.scale
            fields["zero_point"] = zero_point if (zero_point % 1).any() else zero_point.astype(np.int32)
            if quantization.scale.size > 1:
                fields |= {"quantized_axis": int(quantization.axis), "block_size": int(quantization.block_size)}
        yield from (self._define(f"{name}_{field}", value) for field, value in fields.items())
        yield self._define(name, x)

    def _define_multipliers(self) -> Iterator[str]:
        target = self.output_quantizations.get(0)
        scales = [quantization.scale.astype(float) for quantization in self.input_quantizations.values()]
        is_blockwise = any(quantization.block_size for quantization in self.input_quantizations.values())
        if not target or target.scale.size > 1 or not scales or scales[0].size > 1 or is_blockwise:
            return
        category, output_scale = self.node.category, float(target.scale[0])
        if category in LINEAR and scales[1:]:
            # Kernels take one multiplier per output channel, even if the weights have one scale.
            call = record_windowed_call(self.executor, self.operands)
            channel_count = (call.call.result if call else self.values[self.node.outputs[0]]).shape[-1:]
            multipliers = scales[0] * scales[1] / output_scale * self.node.attributes.get("alpha", 1)
            yield from self._define_multiplier("", np.resize(multipliers, max((*channel_count, multipliers.size))))
        elif category is OpCategory.MULTIPLY and scales[1:]:
            yield from self._define_multiplier("", scales[0] * scales[1] / output_scale)
        elif category in (OpCategory.ADD, OpCategory.SUBTRACT) and len(scales) == 2:
            left_shift = 20 if self.output_dtype.itemsize == 1 else 15
            common_scale = 2 * np.maximum(*scales)
            yield self._define("left_shift", left_shift)
            for index, scale in zip(self.input_quantizations, scales):
                yield from self._define_multiplier(f"input{index}_", scale / common_scale)
            yield from self._define_multiplier("", common_scale / 2**left_shift / output_scale)
        elif category in (OpCategory.QUANTIZE, OpCategory.CLAMP):
            yield from self._define_multiplier("", scales[0] / output_scale)

    def _define_multiplier(self, prefix: str, real_multipliers: Array) -> Iterator[str]:
        for name, values in zip(("multiplier", "shift"), fixed_point(real_multipliers)):
            yield self._define(prefix + name, values.astype(np.int32))

    def _define_activation_range(self) -> Iterator[str]:
        defaults = self.executor.adapter.function.__kwdefaults__ or {}
        activation = (defaults | self.node.attributes).get("fused_activation_function")
        is_quantized = bool(self.output_quantizations) and self.output_dtype.kind in "iu"
        limits: tuple[float, float]
        if self.node.category in (OpCategory.CLAMP, OpCategory.RECURRENT):  # Their activation is no output stage.
            return
        if activation:
            limits = (
                get_quantized_range(self.executor, activation) if is_quantized else get_activation_range(activation)
            )
        elif is_quantized:
            limits = get_integer_range(self.output_dtype)
        else:
            return
        yield from map(self._define, ("activation_min", "activation_max"), limits)
