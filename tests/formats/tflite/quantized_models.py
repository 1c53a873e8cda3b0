"""Random one-op quantized models. Most have round scales, since only those make ties common."""

import os

import numpy as np

from refkern.formats.tflite.builder import make_input, make_output, make_quantization
from tests.support import DataGenerator, make_case

I8, U8, I16 = np.int8, np.uint8, np.int16
ACTIVATIONS = ["NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"]


class CaseSampler(DataGenerator):
    """Samples the parameters of one model of one dtype."""

    def __init__(self, seed, dtype):
        super().__init__(seed)
        self.dtype, self.style = dtype, ["any", "decimal", "binary"][seed % 3]

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def sample_size(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def sample_scale(self, value):
        value = value * 2 ** self.random.uniform(-1, 1)
        return {"any": value, "decimal": float(f"{value:.0e}"), "binary": 2 ** round(np.log2(value))}[self.style]

    def sample_quantization(self, span, dtype=None):
        """A quantization whose range is about `span` wide."""
        info = np.iinfo(dtype or self.dtype)
        zero_point = 0 if info.bits > 8 else self.sample_size(info.min + 20, info.max - 20)
        return make_quantization(self.sample_scale(span / 2 ** min(info.bits, 16)), zero_point)

    def sample_input(self, span, *shape):
        return make_input(self.quantized(*shape, dtype=self.dtype), self.sample_quantization(span))

    def sweep_input(self, span, *, positive=False):
        """Every 8-bit value or every seventh 16-bit one, and a few more for a SIMD tail."""
        info, encoding = np.iinfo(self.dtype), self.sample_quantization(span)
        values = np.arange(encoding.zero_point[0] if positive else info.min, info.max + 1, 1 if info.bits == 8 else 7)
        return make_input(np.append(values, self.random.choice(values, 15)).astype(self.dtype), encoding)

    def sample_output(self, span, dtype=None):
        return [make_output(dtype or self.dtype, self.sample_quantization(span, dtype))]

    def make_fixed_output(self, span, int8_zero_point, dtype=None):
        """The encoding that an op prescribes. int16 values span [-1, 1)."""
        dtype = dtype or self.dtype
        pair = (2**-15, 0) if dtype == I16 else (span / 256, int8_zero_point + 128 * (dtype == U8))
        return [make_output(dtype, make_quantization(*pair))]

    def sample_activation(self):
        return {"fused_activation_function": self.choose(*ACTIVATIONS)}

    def sample_operand_shapes(self):
        rows, channels = self.sample_size(20, 60), self.sample_size(17, 70)
        full = (2, rows, channels)
        shapes = [full, self.choose(full, full, (channels,), (2, 1, channels), (2, rows, 1), (1,))]
        return shapes[:: self.choose(1, -1)]


def build_family(op, make, *dtypes, without=None, tflm_dtypes=None):
    """One case generator per dtype. `make(sampler)` returns operands, results and attributes.

    `micro` lists the types that TFLite Micro runs, if they are not all but uint8.
    """

    def build(seed, dtype):
        operands, results, attributes = make(CaseSampler(seed, dtype))
        runs_on_tflm = dtype != U8 if tflm_dtypes is None else dtype in tflm_dtypes
        reasons = ({} if runs_on_tflm else {"tflm": "it has no kernel for these types"}) | (without or {})
        return make_case(op, operands, results, without=reasons, **attributes)

    return [(op, build, dtype) for dtype in dtypes]


def generate_cases(families):
    """Three cases per generator, one in each style of scale. REFKERN_SEEDS asks for more."""
    seeds = range(int(os.environ.get("REFKERN_SEEDS", 3)))
    return [build(1000 * index + seed, dtype) for index, (_, build, dtype) in enumerate(families) for seed in seeds]


def exclude_litert(reason):
    return dict.fromkeys(["litert-ref", "litert-builtin", "litert"], reason)
