"""Derivations of the kernels that combine many input elements: convolutions, matrix products, pooling and means."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from refkern.analysis.explanation.derivation import MAX_TERMS, Derivation, find_largest, format_value, promote_dtype
from refkern.analysis.explanation.recording import bind_arguments
from refkern_kernels import layout, pooling, quantized_reduction
from refkern_kernels._arrays import Array
from refkern_kernels._backend.observation import Call
from refkern_kernels._backend.packing import unpack_weights
from refkern_kernels.rounding import round_half_away
from refkern_kernels.window import Window

type Reduction = Literal["max", "sum", "mean"]
type TapPixel = tuple[list[int], list[int]]  # A tap of the window, and the input pixel that it reads.

_MAX_PICTURE_TAPS = 121


@dataclass
class _Factors:
    """One factor of every product in a sum."""

    name: str  # Labels the elements that cannot be traced to an operand.
    array: Array
    indices: Array  # [term, axis]

    @staticmethod
    def from_axis(name: str, array: Array, outer_index: Sequence[int]) -> _Factors:
        """The elements of `array[*outer_index, :]`."""
        indices = np.array([(*outer_index, i) for i in range(array.shape[-1])], int)
        return _Factors(name, array, indices.reshape(-1, array.ndim))

    def gather_values(self) -> Array:
        return promote_dtype(self.array[tuple(self.indices.T)])

    def format_label(self, derivation: Derivation, term: int) -> str:
        index = self.indices[term].tolist()
        return derivation.format_label(self.array, index, f"{self.name}{index}")


def derive_conv(derivation: Derivation, call: Call) -> None:
    x, _, _, window, _ = bind_arguments(call)
    batch, *position, _ = derivation.find_result_index(call.result.shape)
    _add_convolution(derivation, call, _add_window(derivation, x, window, batch, position))


def derive_conv_transpose(derivation: Derivation, call: Call) -> None:
    x, _, _, window, _ = bind_arguments(call)
    _, *position, _ = derivation.find_result_index(call.result.shape)
    taps = np.array(list(window.taps()))
    uncropped_position = np.add(position, [before for before, _ in window.padding])
    pixels, remainders = np.divmod(uncropped_position - taps * window.dilations, window.strides)
    is_used = ((remainders == 0) & (pixels >= 0) & (pixels < x.shape[1:-1])).all(axis=1)
    summary = f"Of the filter's {len(taps)} taps, {is_used.sum()} map an input pixel to this output."
    derivation.window = {"summary": summary, **asdict(window), "taps": len(taps), "inside": is_used.sum()}
    _add_convolution(derivation, call, list(zip(taps[is_used].tolist(), pixels[is_used].tolist())))


def derive_dense(derivation: Derivation, call: Call) -> None:
    x, w, bias, _ = bind_arguments(call)
    *row, channel = derivation.find_result_index(call.result.shape)
    _add_products(derivation, _Factors.from_axis("x", x, row), _Factors.from_axis("w", unpack_weights(w), [channel]))
    _add_bias(derivation, bias, channel)


def derive_matmul(derivation: Derivation, call: Call) -> None:
    a, b = bind_arguments(call)
    rows, columns = np.atleast_2d(a), b[None] if b.ndim == 1 else b.swapaxes(-1, -2)
    batch_shape = np.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
    *batch, row, column = derivation.find_result_index((*batch_shape, rows.shape[-2], columns.shape[-2]))
    rows, columns = (np.broadcast_to(x, batch_shape + x.shape[-2:]) for x in (rows, columns))
    left, right = _Factors.from_axis("a", rows, [*batch, row]), _Factors.from_axis("b.T", columns, [*batch, column])
    _add_products(derivation, left, right)


def derive_pool(derivation: Derivation, call: Call) -> None:
    """From a call to `max_pool` or `sum_pool`. The adapter's declared kernel says whether the sum is averaged."""
    x, window = bind_arguments(call)
    batch, *position, channel = derivation.find_result_index(call.result.shape)
    indices = [(batch, *pixel, channel) for _, pixel in _add_window(derivation, x, window, batch, position)]
    kernels = derivation.executor.adapter.kernels
    reduction: Reduction = "max" if call.function is pooling.max_pool else "sum" if call.function in kernels else "mean"
    _add_reduction(derivation, x, indices, reduction)
    if quantized_reduction.average_pool in kernels:
        derivation.add_step("code", "rounded, ties away from zero", int(round_half_away(derivation.value)))


def derive_mean(derivation: Derivation, call: Call) -> None:
    x, axes, _ = bind_arguments(call)
    axes = np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)
    derive_axis_reduction(derivation, x, [1 if axis in axes else size for axis, size in enumerate(x.shape)], "mean")


def derive_axis_reduction(derivation: Derivation, x: Array, reduced_shape: Sequence[int], reduction: Reduction) -> None:
    """Reduce x over the axes that have size 1 in `reduced_shape`."""
    index = derivation.find_result_index(tuple(reduced_shape))
    ranges = [range(size) if reduced == 1 else [i] for size, reduced, i in zip(x.shape, reduced_shape, index)]
    _add_reduction(derivation, x, list(itertools.product(*ranges)), reduction)


def _add_convolution(derivation: Derivation, call: Call, tap_pixels: list[TapPixel]) -> None:
    x, weights, bias, _, _ = bind_arguments(call)
    w = unpack_weights(weights)
    batch, *_, filter_index = derivation.find_result_index(call.result.shape)
    channels_per_group = w.shape[-1]
    filters_per_group = len(w) // (x.shape[-1] // channels_per_group)
    first = filter_index // filters_per_group * channels_per_group
    last = first + channels_per_group - 1
    channels = f"channel {first}" if first == last else f"channels {first} to {last}"
    derivation.window["summary"] += f"\nFilter {filter_index} reads input {channels}."

    terms = list(itertools.product(tap_pixels, range(channels_per_group)))
    x_indices = np.array([(batch, *pixel, first + c) for (_, pixel), c in terms], int).reshape(-1, x.ndim)
    w_indices = np.array([(filter_index, *tap, c) for (tap, _), c in terms], int).reshape(-1, x.ndim)
    _add_products(derivation, _Factors("x", x, x_indices), _Factors("channels-last filters", w, w_indices))
    _add_bias(derivation, bias, filter_index)


def _add_products(derivation: Derivation, inputs: _Factors, weights: _Factors) -> None:
    x, w = inputs.gather_values(), weights.gather_values()
    products = x * w
    listed = find_largest(products)
    for term in listed:
        x_label, w_label = inputs.format_label(derivation, term), weights.format_label(derivation, term)
        row = {"input": x_label, "x": x[term], "weight": w_label, "w": w[term], "product": products[term]}
        derivation.terms.append(row)
    derivation.set_caption(len(products), "products")
    if derivation.executor.adapter.kind == "quantized":
        is_integer = products.dtype.kind == "i"
        derivation.caption += ", with zero points subtracted" if is_integer else ", of dequantized values"
    how = "of the products"
    if len(omitted := np.delete(products, listed)):
        how = f"of all products; the other {len(omitted):,} give {format_value(omitted.sum())}"
    derivation.add_step("sum", how, products.sum())


def _add_bias(derivation: Derivation, bias: Array | None, channel: int) -> None:
    if bias is None:
        return
    total, index = derivation.value, tuple(map(int, np.unravel_index(channel, bias.shape)))
    label = derivation.format_label(bias, index, f"of output channel {channel}")
    value = derivation.add_step("bias", label, promote_dtype(bias[index]))
    derivation.add_step("accumulator" if total.dtype.kind == "i" else "biased sum", "sum + bias", total + value)


def _add_window(derivation: Derivation, x: Array, window: Window, batch: int, position: list[int]) -> list[TapPixel]:
    """Describe the window at an output position, and return its taps that fall inside x."""
    taps = np.array(list(window.taps()))
    padding_before = [before for before, _ in window.padding]
    pixels = np.multiply(position, window.strides) + taps * window.dilations - padding_before
    is_inside_x = ((pixels >= 0) & (pixels < x.shape[1:-1])).all(axis=1)

    # Where padding counts towards a mean, the adapter has padded the operand to give x.
    pad_calls = derivation.find_calls(layout.pad)
    adapter_padding = np.array(bind_arguments(pad_calls[0])[1][1:-1] if pad_calls else [(0, 0)])
    operand_pixels, operand_shape = pixels - adapter_padding[:, 0], x.shape[1:-1] - adapter_padding.sum(axis=1)
    is_inside = ((operand_pixels >= 0) & (operand_pixels < operand_shape)).all(axis=1)
    padding = (np.array(window.padding) + adapter_padding).tolist()

    spans = [f"{first}..{last}" for first, last in zip(operand_pixels[0], operand_pixels[-1])]
    axes = [str(batch), "c", *spans] if derivation.is_channels_first else [str(batch), *spans, "c"]
    outside = "No tap" if is_inside.all() else f"Of its {len(taps)} taps, {len(taps) - is_inside.sum()}"
    summary = (
        f"The {'x'.join(map(str, window.size))} window covers [{', '.join(axes)}]. {outside} fell in the padding.\n"
        f"Strides are {list(window.strides)}, dilations {list(window.dilations)} and padding {padding}."
    )
    derivation.window = {
        "summary": summary,
        **asdict(window),
        "padding": padding,
        "first": operand_pixels[0],
        "last": operand_pixels[-1],
        "taps": len(taps),
        "inside": is_inside.sum(),
        "in_padding": taps[~is_inside],
    }
    if not is_inside.all() and len(window.size) <= 2 and len(taps) <= _MAX_PICTURE_TAPS:
        rows = np.where(is_inside, "#", ".").reshape(-1, window.size[-1])
        derivation.window["picture"] = [" ".join(row) for row in rows]
    return list(zip(taps[is_inside_x].tolist(), pixels[is_inside_x].tolist()))


def _add_reduction(derivation: Derivation, x: Array, indices: list[tuple[int, ...]], reduction: Reduction) -> None:
    values = promote_dtype(x[tuple(np.array(indices, int).reshape(len(indices), x.ndim).T)]).reshape(-1)
    values = values.astype(np.int64) if values.dtype.kind == "u" else values
    listed = np.argsort(values)[::-1][:MAX_TERMS].tolist() if reduction == "max" else find_largest(values)
    is_padded = bool(derivation.find_calls(layout.pad))
    for term in sorted(listed) if len(values) <= MAX_TERMS else listed:
        default = "padding, which counts" if is_padded else f"term at {list(indices[term])}"
        derivation.terms.append({"input": derivation.format_label(x, indices[term], default), "value": values[term]})
    derivation.set_caption(len(values), "values")
    if reduction == "max":
        how = "padding is ignored" if derivation.window else ""
        derivation.add_step("largest", how, values.max() if len(values) else -np.inf)
        return
    total = derivation.add_step("sum", f"of {len(values):,} values", values.sum())
    if reduction == "mean":
        derivation.add_step("mean", f"sum / {len(values)}", total / np.float64(len(values)))
