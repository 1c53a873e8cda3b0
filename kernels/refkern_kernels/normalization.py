"""Normalization: shift and scale a tensor by statistics, stored or measured."""

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size, widen
from refkern_kernels._backend.tiling import per_element, per_slice
from refkern_kernels.bounded import slack, value_of

Axes = int | tuple[int, ...]


def moments(x: Array, *, axes: Axes) -> tuple[Array, Array]:
    """The mean and the biased variance over `axes`, which are kept with size 1.

    >>> moments(np.array([1.0, 3.0]), axes=0)
    (array([2.]), array([1.]))
    """
    x = widen(x)
    mean = x.mean(axis=axes, keepdims=True)
    variance = _compute_variance(x, mean, axis=axes)
    # Many runtimes take mean(x^2) - mean^2 in one pass, which cancels when the mean is large.
    return mean, slack(variance, lambda: (6 * (x.size / max(mean.size, 1)) ** 0.5 + 12) * value_of(mean) ** 2)


@per_slice
def _compute_variance(x: Array, mean: Array, *, axis: Axes) -> Array:
    return np.square(x - mean).mean(axis=axis, keepdims=True)


@per_element
def batch_norm(
    x: Array, scale: Array | float, offset: Array | float, mean: Array, variance: Array, *, epsilon: float
) -> Array:
    """Standardize each channel with the statistics stored in training, then give it a learned scale and offset.

        y[..., c] = (x[..., c] - mean[c]) * scale[c] / sqrt(variance[c] + epsilon) + offset[c]

    The four parameters broadcast against x, so for channels-last x they are [C]. In a channel with mean 3 and
    variance 4, the values 1 and 5 lie one standard deviation either side of the mean, so they become offset ± scale:

    >>> x, mean, variance = np.array([1.0, 5.0]), np.array([3.0]), np.array([4.0])
    >>> batch_norm(x, 10.0, 100.0, mean, variance, epsilon=0.0)
    array([ 90., 110.])

    Only x varies, so the op is an affine function, x * gain + (offset - mean * gain). That is how converters
    can fold it into the weights and the bias of a convolution:

    >>> gain = 10.0 / np.sqrt(variance)
    >>> x * gain + (100.0 - mean * gain)
    array([ 90., 110.])

    Epsilon goes inside the root. It matters where a channel hardly varied in training: with a variance of zero,
    the channel is multiplied by 1 / sqrt(epsilon), and the wrong epsilon gives a very different result.

    >>> [round(batch_norm(np.ones(1), 1.0, 0.0, np.zeros(1), np.zeros(1), epsilon=e).item()) for e in (1e-3, 1e-5)]
    [32, 316]

    The default epsilon is 1e-5 in ONNX, 1e-4 in TensorFlow and 1e-3 in Keras. TFLite has no such op:
    its converter folds the formula into the convolution before it, or into a MUL and an ADD.
    """
    gain = scale / np.sqrt(widen(variance) + epsilon)
    y = (widen(x) - mean) * gain + offset
    # Runtimes fold this into x * gain + (offset - mean * gain), whose two terms can cancel.
    return slack(y, lambda: 4 * np.abs(value_of(mean * gain)) + 2 * np.abs(value_of(offset)))


def batch_norm_training(x: Array, scale: Array, offset: Array, *, epsilon: float) -> tuple[Array, Array, Array]:
    """Batch norm as in training: the statistics are those of this very input, over all axes but the last.

    Returns y, the mean [C] and the biased variance [C]. An example's output now depends on the rest of the
    batch, which is why a model must not be shipped this way.

    ONNX blends the biased variance into its running one; TensorFlow blends in the unbiased one.

    >>> batch_norm_training(np.array([[1.0], [5.0]]), np.ones(1), np.zeros(1), epsilon=0.0)[0].ravel()
    array([-1.,  1.])
    """
    mean, variance = moments(x, axes=tuple(range(x.ndim - 1)))
    return batch_norm(x, scale, offset, mean, variance, epsilon=epsilon), mean.reshape(-1), variance.reshape(-1)


def layer_norm(x: Array, scale: Array | float, offset: Array | float, *, axes: Axes, epsilon: float) -> Array:
    """Standardize each example by its own mean and variance over `axes`, then scale and offset it.

    Instance norm and group norm are the same formula over other axes.

    >>> layer_norm(np.array([[1.0, 3.0], [0.0, 10.0]]), 1.0, 0.0, axes=1, epsilon=0.0)
    array([[-1.,  1.],
           [-1.,  1.]])
    """
    return batch_norm(x, scale, offset, *moments(x, axes=axes), epsilon=epsilon)


def rms_norm(x: Array, scale: Array | float, *, axes: Axes, epsilon: float) -> Array:
    """Divide by the root mean square over `axes`: layer norm without the centring.

        y = x / sqrt(mean(x^2) + epsilon) * scale

    >>> rms_norm(np.array([1.0, 7.0]), 1.0, axes=0, epsilon=0.0)
    array([0.2, 1.4])
    """
    x = widen(x)
    return x / np.sqrt(np.square(x).mean(axis=axes, keepdims=True) + epsilon) * scale


def local_response_norm(x: Array, *, before: int, after: int, bias: float, alpha: float, beta: float) -> Array:
    """Normalize each channel by the sum of squares of its neighbours along the last axis.

        y[..., c] = x[..., c] / (bias + alpha * sum of x[..., c - before : c + after + 1]^2) ^ beta

    ONNX divides alpha by the number of neighbours; TFLite and TensorFlow do not.

    >>> local_response_norm(np.array([3.0, 4.0]), before=1, after=1, bias=0.0, alpha=1.0, beta=0.5)
    array([0.6, 0.8])
    """
    x = widen(x)
    before, after = min(before, x.shape[-1]), min(after, x.shape[-1])
    check_allocation_size((*x.shape, (before + after) // 64))  # Overlapping windows take no memory, but they take time.
    squares = np.pad(np.square(x), [(0, 0)] * (x.ndim - 1) + [(before, after)])
    square_sums = np.lib.stride_tricks.sliding_window_view(squares, before + after + 1, axis=-1).sum(axis=-1)
    denominator = bias + alpha * square_sums
    # Runtimes slide one running sum along the channels, which accumulates the earlier rounding errors.
    return x / slack(denominator, lambda: 4 * np.sqrt(np.cumsum(value_of(denominator) ** 2, axis=-1))) ** beta
