"""An array with a per-element bound on the error of a correct runtime.

Run a kernel on `Bounded` arrays and it returns its usual values together with their error bound: each
operation adds its own rounding error (see `accuracy`) to that of its operands. So a kernel built from
other kernels needs no bound of its own.

>>> x = Bounded(np.array([1.0, 1e6]), 0.0, Arithmetic.of(np.float32))
>>> ((x + 1) - x).error / 2**-24
array([3.000000e+00, 1.000002e+06])
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import sliding_window_view

from refkern_kernels._arrays import Array, Decorator, is_float, widen
from refkern_kernels._backend.contraction import multiply_matrices
from refkern_kernels._backend.observation import observable
from refkern_kernels._backend.packing import PackedWeights, Weights, unpack_weights
from refkern_kernels._backend.tiling import per_element
from refkern_kernels._backend.winograd import compute_winograd_error
from refkern_kernels.accuracy import (
    EXACT_FUNCTIONS,
    FUNCTION_ERRORS,
    UFUNC_FUNCTIONS,
    Arithmetic,
    Function,
    factor_error,
    sum_error,
)
from refkern_kernels.output_stage import Store

_sum_error_in_tiles = per_element(sum_error)


def _wrap_as_method(function: Any) -> Callable[..., Any]:
    return lambda self, *arguments, **options: function(self, *arguments, **options)


class Bounded(NDArrayOperatorsMixin):
    """A float64 `value` and its `error` bound, which is the scalar 0 if every element is exact."""

    def __init__(self, value: Any, error: Any, arithmetic: Arithmetic) -> None:
        self.stored: Array = np.asarray(value)  # In any dtype until `value` is read, since layers widen tile by tile.
        self.exact = isinstance(error, float | int) and error == 0
        self.error: Array = np.broadcast_to(error, self.stored.shape)
        self.arithmetic = arithmetic

    @property
    def value(self) -> Array:
        self.stored = self.stored.astype(self.dtype, copy=False)
        return self.stored

    shape = property(lambda self: self.stored.shape)
    ndim = property(lambda self: self.stored.ndim)
    size = property(lambda self: self.stored.size)
    strides = property(lambda self: self.stored.strides)
    dtype = property(lambda self: np.dtype(complex if self.stored.dtype.kind == "c" else float))
    T = property(np.transpose)
    real = property(lambda self: Bounded(self.value.real, 0.0 if self.exact else self.error, self.arithmetic))
    imag = property(lambda self: Bounded(self.value.imag, 0.0 if self.exact else self.error, self.arithmetic))
    sum, mean, prod, max, min = map(_wrap_as_method, (np.sum, np.mean, np.prod, np.max, np.min))
    clip, ravel, squeeze, swapaxes, take = map(_wrap_as_method, (np.clip, np.ravel, np.squeeze, np.swapaxes, np.take))

    def rearrange(self, move: Callable[[Array], Array]) -> Bounded:
        return Bounded(move(self.stored), 0.0 if self.exact else move(self.error), self.arithmetic)

    def reshape(self, *shape: Any) -> Bounded:
        return self.rearrange(lambda a: a.reshape(*shape))

    def transpose(self, *axes: Any) -> Bounded:
        return self.rearrange(lambda a: a.transpose(*axes))

    def copy(self) -> Bounded:
        return Bounded(np.array(self.stored, self.dtype), 0.0 if self.exact else self.error.copy("K"), self.arithmetic)

    def astype(self, dtype: Any, copy: bool = True) -> Bounded:
        """Stay in float64, and add the cast's rounding error to the bound."""
        if np.dtype(dtype).kind == "c":
            return Bounded(self.value + 0j, self.error, self.arithmetic)
        if not is_float(dtype):
            return cast(Bounded, np.trunc(self))
        if np.dtype(dtype) == np.float64:
            return self.copy() if copy else self
        target = Arithmetic.of(dtype)
        return Bounded(self.value, self.error + target.unit * np.abs(self.value) + target.smallest, self.arithmetic)

    def item(self) -> float:
        return self.value.item()

    __float__ = item

    def __len__(self) -> int:
        return len(self.stored)

    def __iter__(self) -> Iterator[Bounded]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Bounded:
        return self.rearrange(lambda a: a[index])

    def __setitem__(self, index: Any, other: Any) -> None:
        if not self.error.flags.writeable:
            error = np.empty_like(self.value, float)
            error[...] = self.error
            self.error, self.exact = error, False
        self.value[index], self.error[index] = value_of(other), error_of(other)

    def __array__(self, *arguments: Any, **options: Any) -> Array:
        raise TypeError("converting a Bounded to an array would drop its error bound; use value_of()")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if ufunc is np.matmul:
            result = _bound_matmul(*operands)
        elif ufunc in FUNCTION_ERRORS or ufunc in EXACT_FUNCTIONS:
            result = _bound_elementwise(ufunc, FUNCTION_ERRORS.get(ufunc), UFUNC_FUNCTIONS.get(ufunc), operands)
        elif ufunc.types[0].endswith("?"):
            return ufunc(*map(value_of, operands))
        else:
            return NotImplemented
        if out and isinstance(out[0], Bounded):
            vars(out[0]).update(vars(result))
        return result

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in _DATA_MOVEMENT_FUNCTIONS:
            return _move_data(function, self.arithmetic, *arguments, **options)
        if function in _VALUE_ONLY_FUNCTIONS:
            return function(*map(value_of, arguments), **options)
        if function in _RULES:
            return _RULES[function](function, *arguments, **options)
        return NotImplemented


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Bounded) else x


def error_of(x: Any) -> Any:
    return x.error if is_inexact(x) else np.zeros(np.shape(x))


def is_inexact(x: Any) -> bool:
    return isinstance(x, Bounded) and not x.exact


def arithmetic_of(*operands: Any) -> Arithmetic:
    return next(x.arithmetic for x in operands if isinstance(x, Bounded))


def slack(y: Array, units: Callable[[], Any]) -> Array:
    """Add `units()` times u to the error bound of y, where correct runtimes use a different formula."""
    if not isinstance(y, Bounded):
        return y
    return Bounded(y.value, y.error + y.arithmetic.unit * np.abs(value_of(units())), y.arithmetic)


def bounded_by(rule: Callable[..., Any]) -> Decorator:
    """Give a kernel its own bound: `rule(kernel, *operands, **options)` replaces it on Bounded operands."""

    def decorate[F: Callable[..., Any]](kernel: F) -> F:
        @observable
        @functools.wraps(kernel)
        def dispatch(*operands: Any, **options: Any) -> Any:
            if Bounded in map(type, operands):
                return rule(kernel, *operands, **options)
            return kernel(*operands, **options)

        vars(dispatch)["bound"] = rule
        return cast(F, dispatch)

    return decorate


def accurate_to(units: Callable[..., Array], key: Function | None = None) -> Decorator:
    """Bound an elementwise kernel by `units(result, *operands)` times u, plus the runtime's allowance for `key`."""
    return bounded_by(functools.partial(_bound_declared, units, key))


def _bound_declared(units: Callable[..., Array], key: Function | None, kernel: Any, *operands: Any) -> Bounded:
    return _bound_elementwise(kernel, units, key, operands)


def sums_products(terms: Callable[..., float]) -> Decorator:
    """Bound a kernel(x, w, bias) that adds `terms(x, w)` products into each output, by running it on |x| and |w|."""
    return bounded_by(functools.partial(_products, terms))


def averages(terms: Callable[..., float]) -> Decorator:
    """Bound a kernel(x) that adds `terms(x, **options)` elements with weights of its own that are not negative."""
    return bounded_by(functools.partial(_weighted_sum, terms))


def _bound_elementwise(
    function: Callable[..., Array], units: Callable[..., Array] | None, key: Function | None, operands: Any
) -> Bounded:
    arithmetic, values = arithmetic_of(*operands), [value_of(x) for x in operands]
    result, error = function(*values), cast(Any, 0.0)
    if units:
        # A complex product or quotient takes several roundings (Higham, 3.6).
        error = units(result, *values) * (arithmetic.unit * (3 if np.iscomplexobj(result) else 1)) + arithmetic.smallest
        if not error.max(initial=0) < np.inf:  # The result of an infinite operand, such as exp(-inf) = 0, is exact.
            error = np.where(np.isfinite(error), error, arithmetic.smallest)
    if key and (allowance := arithmetic.allowances.get(key)):
        error = error + arithmetic.unit * (allowance.relative * np.abs(result) + allowance.absolute)
    for position, x in enumerate(operands):
        if is_inexact(x):
            # Evaluating both interval endpoints needs no derivative, and covers the jumps of floor and round.
            before, after, endpoints = values[:position], values[position + 1 :], (x.value - x.error, x.value + x.error)
            change = np.fmax(*(np.abs(function(*before, endpoint, *after) - result) for endpoint in endpoints))
            if np.isnan(change.max(initial=0)):
                change = np.where(np.isnan(change), np.where(np.isfinite(result), np.inf, 0), change)
            error = error + change
    return Bounded(result, error, arithmetic)


def _products(terms: Any, kernel: Any, x: Any, w: Any, bias: Any = None, *, stage: Any = None, **options: Any) -> Any:
    """`w` is a `PackedWeights` if it is exact and the kernel accepts that, which saves widening all of it."""
    arithmetic, biases = arithmetic_of(x, w, bias), [] if bias is None else [value_of(bias)]
    if isinstance(w, PackedWeights):
        a, b = np.ascontiguousarray(x.stored if isinstance(x, Bounded) else x), cast(Any, w)
        # float32 is twice as fast, and its error in the magnitude is below the margins of `sum_error`.
        dtype = np.float64 if arithmetic.unit < 2**-24 else np.float32
        factors = np.abs(a, dtype=dtype), w.map(np.abs, dtype)
        magnitude = kernel(*factors, *map(np.abs, biases), stage=Store(dtype), **options)
    else:
        a, b = np.asarray(value_of(x), float), np.asarray(value_of(w), float)
        magnitude = kernel(np.abs(a), np.abs(b), *map(np.abs, biases), **options)
    total = kernel(a, b, *biases, **options)
    error = _sum_error_in_tiles(total, magnitude, terms=terms(a, b) + len(biases), arithmetic=arithmetic)
    if arithmetic.factor_unit:
        norm = np.sqrt(kernel(_square(a), _square(b), **options))
        error = error + factor_error(total, magnitude, norm, arithmetic)
        error = error + 2 * arithmetic.factor_unit * np.abs(biases[0] if biases else 0)
    if arithmetic.winograd_unit and "window" in options:
        filters = widen(unpack_weights(b))
        error = error + compute_winograd_error(widen(a), filters, options["window"], total.shape, arithmetic)
    # Inherited errors add in quadrature. Their worst case would grow tenfold with every time step of an LSTM.
    if is_inexact(x):
        error = error + np.sqrt(kernel(_square(x.error), _square(b), **options))
    if is_inexact(w):
        error = error + np.sqrt(kernel(_square(a), _square(w.error), **options))
    if is_inexact(bias):
        error = error + bias.error
    result = Bounded(total, error, arithmetic)
    return stage.limit(result) if stage else result


def _square(x: Weights) -> Weights:
    return x.map(np.square) if isinstance(x, PackedWeights) else np.square(x, dtype=float)


_bound_matmul = functools.partial(_products, lambda a, b: a.shape[-1], multiply_matrices)


def _weighted_sum(terms: Any, kernel: Any, x: Bounded, *arguments: Any, **options: Any) -> Bounded:
    total, magnitude = kernel(x.value, *arguments, **options), kernel(np.abs(x.value), *arguments, **options)
    error = sum_error(np.asarray(total), np.asarray(magnitude), terms(x, *arguments, **options), x.arithmetic)
    return Bounded(total, error if x.exact else error + kernel(x.error, *arguments, **options), x.arithmetic)


def _count_reduced_elements(x: Bounded, axis: Any = None, **options: Any) -> int:
    return x.size if axis is None else math.prod(x.shape[a] for a in np.atleast_1d(axis))


def _bound_product(function: Any, x: Bounded, *arguments: Any, **options: Any) -> Bounded:
    result = function(x.value, *arguments, **options)
    growth = (1 + x.arithmetic.unit) ** _count_reduced_elements(x, *arguments, **options)
    error = function(np.abs(x.value) + x.error, *arguments, **options) * growth - np.abs(result)
    return Bounded(result, error + x.arithmetic.smallest, x.arithmetic)


def _monotonic(function: Any, *operands: Any, **options: Any) -> Bounded:
    """For a function that rounds nothing and is non-decreasing in each operand, such as max and clip."""
    result, error = function(*map(value_of, operands), **options), cast(Any, 0.0)
    if any(map(is_inexact, operands)):
        low, high = (
            function(*(move(x.value, x.error) if is_inexact(x) else value_of(x) for x in operands), **options)
            for move in (np.subtract, np.add)
        )
        error = np.fmax(np.fmax(result - low, high - result), 0)
    return Bounded(result, error, arithmetic_of(*operands))


monotonic = bounded_by(_monotonic)


def _bound_where(function: Any, condition: Any, a: Any, b: Any) -> Bounded:
    error = np.where(condition, error_of(a), error_of(b)) if is_inexact(a) or is_inexact(b) else 0.0
    return Bounded(np.where(condition, value_of(a), value_of(b)), error, arithmetic_of(a, b))


def _bound_einsum(function: Any, formula: str, a: Any, b: Any, **options: Any) -> Bounded:
    operands, result = formula.replace("...", "").split("->")
    letters = formula.split(",")[0].replace("...", "." * (a.ndim - len(operands.split(",")[0])))
    count = math.prod(size for letter, size in zip(letters, a.shape) if letter not in result + ".")
    return _products(lambda a, b: count, functools.partial(np.einsum, formula), a, b, **options)


def _move_data(function: Any, arithmetic: Arithmetic, data: Any, *arguments: Any, **options: Any) -> Any:
    def move_component(get_component: Callable[[Any], Any]) -> Any:
        components = [get_component(x) for x in data] if isinstance(data, list | tuple) else get_component(data)
        fill = {"constant_values": get_component(options["constant_values"])} if "constant_values" in options else {}
        return function(components, *arguments, **{**options, **fill})

    values = move_component(value_of)
    sources = [*(data if isinstance(data, list | tuple) else [data]), options.get("constant_values")]
    if not any(map(is_inexact, sources)) and not isinstance(values, list | tuple):
        return Bounded(values, 0.0, arithmetic)
    errors = move_component(error_of)
    if isinstance(values, list | tuple):
        return [Bounded(value, error, arithmetic) for value, error in zip(values, errors)]
    return Bounded(values, errors if np.any(errors) else 0.0, arithmetic)


_VALUE_ONLY_FUNCTIONS = {np.shape, np.ndim, np.size, np.argmax, np.argmin, np.argsort, np.any, np.all, np.nonzero}
_DATA_MOVEMENT_FUNCTIONS = {
    *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.transpose, np.moveaxis, np.swapaxes, np.flip, np.roll),
    *(np.concatenate, np.stack, np.split, np.array_split, np.take, np.take_along_axis, np.diagonal, np.copy),
    *(np.broadcast_to, np.tile, np.repeat, np.pad, np.tril, np.triu, np.zeros_like, sliding_window_view),
}
_RULES: dict[Any, Callable[..., Bounded]] = {
    **dict.fromkeys([np.sum, np.mean, np.cumsum], functools.partial(_weighted_sum, _count_reduced_elements)),
    **dict.fromkeys([np.prod, np.cumprod], _bound_product),
    **dict.fromkeys([np.max, np.min, np.clip], _monotonic),
    np.empty_like: lambda function, x, *arguments, **options: Bounded(
        function(x.stored, *arguments, **options), 0.0, x.arithmetic
    ),
    np.where: _bound_where,
    np.einsum: _bound_einsum,
}
