"""The integer steps inside the kernels that take encodings, such as quantized add, PReLU and softmax."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.analysis.explanation.activations import get_encoding, get_quantized_range
from refkern.analysis.explanation.catalog import get_rule_kernel, split_lanes, strip_partial
from refkern.analysis.explanation.derivation import Derivation, Scalar, Step, format_value
from refkern.analysis.explanation.formulas import Compute
from refkern.analysis.explanation.integer_steps import build_saturation_step, derive_rescaling
from refkern.execution.registry import Function
from refkern.ir.traits import OpCategory
from refkern_kernels import fixed_point, quantized_activation, quantized_arithmetic, quantized_tables
from refkern_kernels import quantized_normalization as normalization
from refkern_kernels._arrays import Array
from refkern_kernels.quantization import Encoding
from refkern_kernels.rounding import DOUBLE, Rounding, shift_half_away, shift_half_up


@dataclass
class _Element:
    """The arguments of an integer kernel for one output element."""

    derivation: Derivation
    kernel: Function  # With the options of its rule bound.
    rule: Any  # A `Rounding`, or a format's own type of rule.
    target: Encoding
    compute_float: Compute  # The op's float equivalent.

    @property
    def sign(self) -> int:
        return -1 if self.derivation.executor.adapter.category is OpCategory.SUBTRACT else 1

    def get_operand(self, position: int) -> Array:
        """The operand's element, as an array of size 1."""
        x = np.broadcast_to(np.asarray(self.derivation.operands[position]), self.derivation.shape)
        return np.atleast_1d(x[self.derivation.index])

    def get_encoding(self, position: int) -> Encoding:
        encoding = get_encoding(self.derivation.executor.inputs[position])
        assert encoding, "the adapter has validated the quantization"
        return encoding

    def center_operand(self, position: int) -> int:
        return self.get_encoding(position).steps(self.get_operand(position)).item()

    def evaluate_float(self, x: Array) -> Array:
        return np.asarray(self.compute_float([x])[0]).astype(x.dtype)


def derive_integer_kernel(
    derivation: Derivation, rules: Iterable[object], compute_float: Compute, expected: Scalar
) -> list[Step]:
    """The steps under the first of `rules` that gives the `expected` value, as SIMD lanes and their tail may differ."""
    executor = derivation.executor
    target = get_encoding(executor.outputs[0])
    if target is None or not executor.adapter.kernels:
        return []
    variants = [variant for rule in rules for variant in split_lanes(rule)]
    for rule in variants:
        kernel = executor.adapter.kernels[0] if isinstance(rule, Rounding) else get_rule_kernel(rule)
        derive = _DERIVATIONS.get(strip_partial(kernel)) if kernel else None
        is_limit_rule = derive is _derive_quantize and executor.adapter.category is not OpCategory.QUANTIZE
        if kernel is None or derive is None or is_limit_rule:
            continue
        steps = list(derive(_Element(derivation, kernel, rule, target, compute_float)))
        if steps and np.isfinite(steps[-1].value):
            limits = get_quantized_range(executor, target.dtype)
            steps.append(build_saturation_step(steps[-1].value, target.zero_point, *limits))
            if steps[-1].value == expected:
                return steps
    return []


def _derive_product(element: _Element, how: str, accumulator: int, second_scale: Scalar) -> Iterator[Step]:
    yield Step("accumulator", how, accumulator)
    scales = element.get_encoding(0).scale, second_scale, element.target.scale
    yield from derive_rescaling(element.rule, accumulator, *scales)


def _derive_rescale(element: _Element) -> Iterator[Step]:
    return _derive_product(element, "x minus its zero point", element.center_operand(0), 1.0)


def _derive_multiply(element: _Element) -> Iterator[Step]:
    a, b = element.center_operand(0), element.center_operand(1)
    return _derive_product(element, f"{a} * {b}, with zero points subtracted", a * b, element.get_encoding(1).scale)


def _derive_prelu(element: _Element) -> Iterator[Step]:
    return _derive_rescale(element) if element.center_operand(0) >= 0 else _derive_multiply(element)


def _derive_leaky_relu(element: _Element) -> Iterator[Step]:
    x = element.center_operand(0)
    slope = 1.0 if x >= 0 else element.derivation.executor.node.attributes.get("alpha", 0.0)
    return _derive_product(element, "x minus its zero point", x, slope)


def _derive_add(element: _Element) -> list[Step]:
    """Run the kernel with its two roundings replaced by functions that also describe them."""
    steps: list[Step] = []
    options = element.kernel.keywords if isinstance(element.kernel, functools.partial) else {}

    def widen(x: Array, bits: int, ratio: float) -> Array:
        y = options.get("widen", quantized_arithmetic.shift_then_rescale)(x, bits, ratio)
        steps.append(Step("common scale", f"{x.item()} * 2^{bits} * {format_value(ratio)} in fixed point", y.item()))
        return y

    def rescale(x: Array, scale: float, divisor: float) -> Array:
        steps.append(Step("accumulator", f"a {'+' if element.sign > 0 else '-'} b on the common scale", x.item()))
        steps.extend(derive_rescaling(options.get("rounding", DOUBLE), x.item(), scale, 1.0, divisor))
        return np.array(steps[-1].value)

    operands = element.get_operand(0), element.get_operand(1)
    encodings = element.get_encoding(0), element.get_encoding(1), element.target
    element.kernel(*operands, *encodings, sign=element.sign, widen=widen, rounding=rescale)
    return steps


def _derive_add_with_shared_shift(element: _Element) -> Iterator[Step]:
    ratios = np.array([element.get_encoding(0).scale, element.get_encoding(1).scale]) / element.target.scale
    bits = 21 - int(np.frexp(ratios.max())[1])
    weight_a, weight_b = np.rint(np.ldexp(ratios, bits)).astype(np.int64).tolist()
    a, b = element.center_operand(0), element.sign * element.center_operand(1)
    total = a * weight_a + b * weight_b
    yield Step("accumulator", f"{a} * {weight_a} + {b} * {weight_b}, with zero points subtracted", total)
    yield Step("shift", f"{total} / 2^{bits}, ties up", shift_half_up(np.int64(total), bits))


def _derive_add_powers_of_two(element: _Element) -> Iterator[Step]:
    terms = []
    for position in range(2):
        x = element.center_operand(position)
        bits = round(np.log2(element.target.scale / element.get_encoding(position).scale))
        terms.append(int(shift_half_away(np.int64(x), bits)))
        yield Step("shift", f"{x} / 2^{bits}, ties away from zero", terms[-1])
    yield Step("accumulator", f"{terms[0]} + {element.sign * terms[1]}", terms[0] + element.sign * terms[1])


def _derive_quantize(element: _Element) -> Iterator[Step]:
    x, target = element.get_operand(0), element.target
    centered = element.kernel(x, target).item() - target.zero_point
    yield Step("round", f"{format_value(x)} / {format_value(target.scale)}, by {element.rule}", centered)


def _derive_float_table(element: _Element) -> Iterator[Step]:
    q, source, target = element.get_operand(0), element.get_encoding(0), element.target
    x = source.reals(q)
    yield Step("real", f"{q.item()} dequantized in float32", x[0])
    centered = element.kernel(element.evaluate_float, q, source, target).item() - target.zero_point
    how = f"{format_value(element.evaluate_float(x))} / {format_value(target.scale)}, by {element.rule}"
    yield Step("round", how, centered)


def _derive_interpolated_table(element: _Element) -> Iterator[Step]:
    q, source = element.get_operand(0), element.get_encoding(0)
    table = quantized_tables.sample_512(element.evaluate_float, source.scale, source.zero_point, element.target.scale)
    segment, offset = divmod(q.item() + 32768, 128)
    start, slope = table[segment], np.int16(table[segment + 1] - table[segment])
    how = f"{start} + {slope} * {offset} / 2^7 in segment {segment}, ties up"
    yield Step("shift", how, quantized_tables.interpolate_512(table, q).item())


def _derive_fixed_point_softmax(element: _Element) -> Iterator[Step]:
    *outer_index, column = element.derivation.index
    row = np.asarray(element.derivation.operands[0])[tuple(outer_index)].astype(np.int64)
    scale = element.derivation.executor.node.attributes.get("beta", 0.0) * float(element.get_encoding(0).scale)
    exponentials = normalization._build_exp_table(scale)[1][row.max() - row]
    total = shift_half_up(exponentials, 12).sum()
    how = f"of the row's exponentials in units of 2^-19; this element's is {exponentials[column]} / 2^31"
    yield Step("sum", how, total)
    inverse, inverse_shift = fixed_point.reciprocal(total)
    yield Step("reciprocal", f"the leading 31 bits of 1 / {total}", inverse)
    product = fixed_point.multiply(inverse, exponentials[column])
    yield Step("multiply", f"{inverse} * {exponentials[column]} in 32-bit fixed point", product)
    bits = inverse_shift + 12 - 8 * element.target.dtype.itemsize
    yield Step("shift", f"{product} / 2^{bits}, ties up", shift_half_up(product, bits))


# The last step of each gives the output value minus its zero point, before saturation.
_DERIVATIONS: dict[Function, Callable[[_Element], Iterable[Step]]] = {
    quantized_arithmetic.add: _derive_add,
    quantized_arithmetic.add_with_shared_shift: _derive_add_with_shared_shift,
    quantized_arithmetic.add_powers_of_two: _derive_add_powers_of_two,
    quantized_arithmetic.multiply: _derive_multiply,
    quantized_arithmetic.prelu: _derive_prelu,
    quantized_arithmetic.rescale: _derive_rescale,
    quantized_arithmetic.quantize_by_division: _derive_quantize,
    quantized_arithmetic.quantize_by_float64_division: _derive_quantize,
    quantized_arithmetic.quantize_by_reciprocal: _derive_quantize,
    quantized_arithmetic.quantize_by_float16_reciprocal: _derive_quantize,
    quantized_activation.leaky_relu: _derive_leaky_relu,
    quantized_tables.through_float32: _derive_float_table,
    quantized_tables.through_float32_to_even: _derive_float_table,
    quantized_tables.through_512_segments: _derive_interpolated_table,
    normalization.softmax_in_fixed_point: _derive_fixed_point_softmax,
}
