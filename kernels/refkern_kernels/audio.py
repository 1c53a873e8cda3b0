"""Input features of speech models: spectrograms and mel-frequency cepstral coefficients."""

import numpy as np

from refkern_kernels._arrays import Array, widen
from refkern_kernels.fourier import dft


def spectrogram(x: Array, *, size: int, stride: int, squared: bool) -> Array:
    """The magnitudes of the spectra of x [..., samples], as [..., frames, frequencies].

    A frame is `size` samples under a periodic Hann window, padded with zeros to a power of two.

    >>> spectrogram(np.ones(5), size=4, stride=2, squared=True).round(6)
    array([[4., 1., 0.]])
    """
    if size < 2 or stride < 1:
        raise ValueError(f"size is {size} and stride {stride}, expected size >= 2 and stride >= 1")
    taps = np.arange(size)
    frames = widen(x)[..., np.arange(0, x.shape[-1] - size + 1, stride)[:, None] + taps]
    frames = frames * np.sin(np.pi * taps / size) ** 2
    magnitudes = np.hypot(*dft(frames, axes=[-1], lengths=[1 << (size - 1).bit_length()], onesided=True))
    return np.square(magnitudes) if squared else magnitudes


def mel_filters(bins: int, *, rate: float, low: float, high: float, bands: int) -> Array:
    """Triangular filters [bins, bands] over 0 to rate / 2 Hz, evenly spaced in mels from `low` to `high` Hz.

    As in TensorFlow, bins up to half a bin above `low` are excluded.

    >>> mel_filters(5, rate=8, low=0, high=4, bands=1).round(2).ravel()
    array([0. , 0.5, 1. , 0.5, 0. ])
    """
    if bins < 2 or bands < 1 or not 0 <= low < high or int(high / (spacing := rate / 2 / (bins - 1))) >= bins:
        raise ValueError(
            f"got {bands} bands from {low} to {high} Hz for {bins} bins at a sample rate of {rate}, "
            "expected bands >= 1, bins >= 2 and 0 <= low < high <= rate / 2"
        )
    mels = np.log1p(np.arange(bins) * spacing / 700)
    edges = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2)
    filters = np.maximum(1 - np.abs(mels[:, None] - edges[1:-1]) / (edges[1] - edges[0]), 0)
    filters[: int(1.5 + low / spacing)] = 0
    return filters


def cepstrum(power: Array, filters: Array, *, count: int) -> Array:
    """The first `count` terms of the cosine transform of the log of each band's magnitude.

        y[k] = sqrt(2 / bands) * sum over b of cos(pi k (b + 1/2) / bands) * log(max((sqrt(power) @ filters)[b], 1e-12))

    >>> cepstrum(np.exp([[2.0, 2.0]]), np.eye(2), count=1)
    array([[2.]])
    """
    bands = filters.shape[1]
    if not 0 < count <= bands:
        raise ValueError(f"count is {count}, expected 1 to {bands} (the number of bands)")
    cosines = np.sqrt(2 / bands) * np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(count)))
    return np.log(np.maximum(np.sqrt(widen(power)) @ filters, 1e-12)) @ cosines
