import numpy as np

from tests.support import DataGenerator, make_case

f = DataGenerator().floats
COMPLEX = f(4, 9) + 1j * f(4, 9)

CASES = [
    *(make_case(op, COMPLEX) for op in ("FFT", "FFT2D", "IFFT", "IFFT2D", "Conj")),
    *(make_case("IRFFT", COMPLEX, [length]) for length in (16, 17, 8)),
    make_case("Complex", f(2, 3), f(3)),
    make_case("RFFT", f(2, 20), [16]),
    make_case("RFFT2D", f(2, 8, 7), [8, 6]),
    *(make_case(op, COMPLEX) for op in ("Real", "Imag", "ComplexAbs")),
    make_case("RFFT", np.zeros((0, 4), np.float32), np.int32([2**31 - 2]), rejected="past the limit"),
    make_case("RFFT2D", f(2, 8, 7), np.int32([[8], [6]]), rejected="fft_length has shape"),
]
