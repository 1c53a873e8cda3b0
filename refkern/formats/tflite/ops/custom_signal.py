"""The custom ops for audio and for language models that come with LiteRT."""

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import read_integer
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.plugins import parse_custom_options
from refkern_kernels import audio
from refkern_kernels._arrays import Array
from refkern_kernels.hadamard import hadamard


@register("AudioSpectrogram", domain="custom", types="float32", kernel=audio.spectrogram)
def audio_spectrogram(op: OpContext, x: Array, *, custom_options: bytes) -> Array:
    """The magnitudes, or their squares, of the spectra of overlapping frames of each channel."""
    options = parse_custom_options(custom_options)
    size, stride = options["window_size"], options["stride"]
    limits.require_size([x.size // max(stride, 1), size, 2])
    return audio.spectrogram(x.T, size=size, stride=stride, squared=bool(options.get("magnitude_squared")))


@register("Mfcc", domain="custom", types="float32", kernel=(audio.cepstrum, audio.mel_filters))
def mfcc(op: OpContext, power: Array, rate: Array, *, custom_options: bytes) -> Array:
    """The mel-frequency cepstral coefficients of a power spectrogram. LiteRT truncates the limits to integer Hz."""
    options = {name: int(value) for name, value in parse_custom_options(custom_options).items()}
    low, high = options["lower_frequency_limit"], options["upper_frequency_limit"]
    bands = options["filterbank_channel_count"]
    limits.require_size([max(power.size, bands), bands])
    filters = audio.mel_filters(power.shape[-1], rate=read_integer(rate), low=low, high=high, bands=bands)
    return audio.cepstrum(power, filters, count=options["dct_coefficient_count"])


@register("aeq.hadamard_rotation", domain="custom", types="float32", kernel=hadamard)
def hadamard_rotation(op: OpContext, x: Array, *, custom_options: bytes) -> Array:
    """The orthonormal Walsh-Hadamard transform of each block of the last axis."""
    options = parse_custom_options(custom_options)
    if any(sign != 1 for sign in options.get("random_binary_vector", ())):
        raise NotImplementedError("a vector of random signs, which LiteRT ignores,")
    return hadamard(x, size=options["hadamard_size"])
