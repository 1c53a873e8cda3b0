"""Activations that are selected by a string attribute, as in the recurrent ops and ONNX Runtime's fused ops."""

from collections.abc import Callable, Iterator

import numpy as np

from refkern_kernels import activation
from refkern_kernels._arrays import Array

# Each function, and the defaults of its parameters. They are those of the op of the same name.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "clip": (lambda x, low, high: x.clip(low, high), (-np.inf, np.inf)),
    "elu": (lambda x, alpha: activation.elu(x, alpha=alpha), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: activation.hard_sigmoid(x, slope=alpha, offset=beta), (0.2, 0.5)),
    "hardswish": (activation.hard_swish, ()),
    "leakyrelu": (activation.prelu, (0.01,)),
    "parametricsoftplus": (lambda x, alpha, beta: alpha * activation.softplus(beta * x), (1.0, 1.0)),
    "relu": (activation.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "selu": (lambda x, alpha, gamma: gamma * activation.elu(x, alpha=alpha), (1.6732631921768188, 1.0507010221481323)),
    "sigmoid": (activation.sigmoid, ()),
    "softplus": (activation.softplus, ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "tanh": (np.tanh, ()),
    # The step function is written with floor, whose error bound covers an x within rounding error of alpha.
    "thresholdedrelu": (lambda x, alpha: np.where(x == -np.inf, 0, x) * -np.floor(alpha - x).clip(-1, 0), (1.0,)),
}


def build_activation(name: str, *sources: Iterator[float | None]) -> Callable[[Array], Array]:
    """The activation `name`. Its parameter i, if it has one, is the next value of `sources[i]`."""
    if name.lower() not in _ACTIVATIONS:
        raise NotImplementedError(f"activation {name}")
    function, defaults = _ACTIVATIONS[name.lower()]
    values = (next(source, None) for source, _ in zip(sources, defaults))
    parameters = [default if value is None else value for value, default in zip(values, defaults)]
    return lambda x: function(x, *parameters)
