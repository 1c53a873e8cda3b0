"""Derivations of batch norm, PReLU, softmax and other elementwise ops."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from refkern.analysis.explanation.derivation import MAX_TERMS, Derivation, format_value, get_operand_name, promote_dtype
from refkern.analysis.explanation.recording import bind_arguments
from refkern.errors import RefkernError
from refkern.ir.graph import Value, is_float_or_complex
from refkern_kernels import probability
from refkern_kernels._arrays import Array, reshape_along, widen
from refkern_kernels._backend.observation import Call

type Compute = Callable[[Sequence[Value]], Sequence[Value]]

_SAMPLE_COUNT = 32


def derive_prelu(derivation: Derivation, call: Call) -> None:
    x, slope = bind_arguments(call)
    x = derivation.add_operand("x", x, np.shape(call.result))
    slope = derivation.add_operand("slope", slope, np.shape(call.result))
    if x < 0:
        derivation.add_step("prelu", "x is negative, so slope * x", slope * x)
    else:
        derivation.add_step("prelu", "x is not negative, so x", x)


def derive_batch_norm(derivation: Derivation, call: Call) -> None:
    x, scale, offset, mean, variance, epsilon = bind_arguments(call)
    shape = np.shape(call.result)
    x = derivation.add_operand("x", x, shape)
    mean = derivation.add_operand("mean", mean, shape, "of this batch")
    variance = derivation.add_operand("variance", variance, shape, "of this batch")
    scale = derivation.add_operand("scale", scale, shape)
    offset = derivation.add_operand("offset", offset, shape)
    derivation.add_step("epsilon", "", epsilon)
    deviation = derivation.add_step("deviation", "sqrt(variance + epsilon)", np.sqrt(variance + epsilon))
    standardized = derivation.add_step("standardized", "(x - mean) / deviation", (x - mean) / deviation)
    derivation.add_step("normalized", "standardized * scale + offset", standardized * scale + offset)


def derive_softmax(derivation: Derivation, call: Call) -> None:
    x, axes = bind_arguments(call)
    index, axes = derivation.find_result_index(x.shape), np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)
    ranges = [range(size) if axis in axes else [index[axis]] for axis, size in enumerate(x.shape)]
    row = list(itertools.product(*ranges))
    scores = promote_dtype(x[tuple(np.array(row).T)])
    exponentials = np.exp(scores - scores.max())
    for term in np.argsort(scores)[::-1][:MAX_TERMS]:
        label = derivation.format_label(x, row[term], f"scaled score at {list(row[term])}")
        derivation.terms.append({"input": label, "x": scores[term], "exp(x - largest)": exponentials[term]})
    derivation.set_caption(len(row), f"scores along axis {', '.join(map(str, axes))}")
    score = derivation.add_operand("x", x, x.shape, "the scaled score")
    largest = derivation.add_step("largest", "of the scores", scores.max())
    exponential = derivation.add_step("exponential", "exp(x - largest)", np.exp(score - largest))
    total = derivation.add_step("sum", "of all the exponentials", exponentials.sum())
    if call.function is probability.log_softmax:
        log_total = np.log1p(np.sort(exponentials)[:-1].sum())
        derivation.add_step("logarithm", "x - largest - log(sum)", score - largest - log_total)
    else:
        derivation.add_step("probability", "exponential / sum", exponential / total)


def derive_channel_bias(derivation: Derivation, y: Array) -> bool:
    """Derive x + bias, if the op adds a vector along axis 1. Return whether it does."""
    x, bias = map(np.asarray, derivation.operands[:2])
    if x.shape != y.shape or bias.shape != x.shape[1:2]:
        return False
    bias = reshape_along(bias, 1, x.ndim)
    if not np.array_equal(x + bias, y, equal_nan=True):
        return False
    total = derivation.add_operand("x", x, y.shape) + derivation.add_operand("bias", bias, y.shape)
    derivation.add_step("sum", "x + bias", total)
    return True


def is_elementwise(derivation: Derivation, compute: Compute, y: Array) -> bool:
    """Whether `compute` gives the same results for a random sample of the operands' elements, taken on their own."""
    flat_index = np.arange(y.size).reshape(y.shape)[derivation.index]
    flat_sample = [flat_index, *np.random.default_rng(0).integers(y.size, size=_SAMPLE_COUNT)]
    sample = np.unravel_index(flat_sample, y.shape or (1,))

    def sample_operand(x: Value) -> Value:
        if not isinstance(x, np.ndarray):
            return x
        broadcast = np.atleast_1d(np.broadcast_to(x, y.shape))
        return x.reshape(()) if x.size == 1 < y.size else broadcast[sample]

    operands = [x for x in derivation.operands if x is not None]
    if not operands or not all(isinstance(x, np.ndarray) for x in operands):
        return False
    try:
        actual = np.asarray(compute(list(map(sample_operand, derivation.operands)))[0]).ravel()
    except RefkernError, ValueError:
        return False
    expected = np.atleast_1d(y)[sample]
    if actual.shape == expected.shape and is_float_or_complex(y):  # SIMD lanes may differ in the last bits.
        return np.allclose(widen(actual), widen(expected), rtol=1e-6, atol=0, equal_nan=True)
    return np.array_equal(actual, expected)


def add_elementwise_operands(derivation: Derivation, stored: Sequence[Value], dequantized: Mapping[int, Array]) -> None:
    """Add one step per operand. `dequantized` has the values of the quantized ones, by position."""
    for position, x in enumerate(stored):
        if not isinstance(x, np.ndarray):
            continue
        name = get_operand_name(derivation.executor, position)
        flat_index = np.broadcast_to(np.arange(x.size).reshape(x.shape), derivation.shape)[derivation.index]
        index = tuple(map(int, np.unravel_index(flat_index, x.shape)))
        label = f"{name}{list(index) or ''}"
        if position in dequantized:
            label += f", quantized value {format_value(x[index])}"
        derivation.add_step(name, label, dequantized.get(position, x)[index])
