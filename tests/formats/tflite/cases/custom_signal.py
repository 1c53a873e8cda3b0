import numpy as np
from flatbuffers import flexbuffers

from refkern.formats.tflite.builder import make_constant, make_input, make_output
from tests.support import DataGenerator, make_case

data = DataGenerator()
MFCC = {"lower_frequency_limit": 20.0, "filterbank_channel_count": 40, "dct_coefficient_count": 13}
SPECTRA = [make_input(data.between(0, 9, 2, 3, 257)), make_constant([16000])]


def make_custom_case(op, operands, rejected=None, **options):
    without = dict.fromkeys(["tflm", "litert-ref"] if "hadamard" in op else ["tflm"], "it lacks the op")
    stored = {"custom_options": bytes(flexbuffers.Dumps(options)), "without": without}
    return make_case(op, operands, [make_output(np.float32)], domain="custom", rejected=rejected, **stored)


CASES = [
    make_custom_case(
        "AudioSpectrogram", [make_input(data.floats(900, 2))], window_size=480, stride=160, magnitude_squared=True
    ),
    make_custom_case(
        "AudioSpectrogram", [make_input(data.floats(70, 1))], window_size=16, stride=21, magnitude_squared=False
    ),
    *(make_custom_case("Mfcc", SPECTRA, upper_frequency_limit=high, **MFCC) for high in (4000.0, 7611.5)),
    make_custom_case("Mfcc", SPECTRA, upper_frequency_limit=9000.0, **MFCC, rejected="got 40 bands from 20 to 9000 Hz"),
    *(
        make_custom_case(
            "aeq.hadamard_rotation",
            [make_input(data.floats(2, 3, 256))],
            hadamard_size=size,
            random_binary_vector=[1] * size,
        )
        for size in (8, 128)
    ),
]
