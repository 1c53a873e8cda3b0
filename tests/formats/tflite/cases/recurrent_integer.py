import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization, make_variable
from tests.formats.tflite.cases.recurrent import NO_TFLM, SEQUENCE_LSTM, make_gates
from tests.support import DataGenerator, make_case

data = DataGenerator()
BATCH, STEPS, SIZE = 3, 20, 9
TFLM_ONLY = dict.fromkeys(["litert-ref", "litert-builtin", "litert"], "only TFLM has this form")


def make_weights(scale, *shape, dtype=np.int8, limit=127):
    return make_constant(
        data.between(-limit, limit, *shape, dtype=dtype), make_quantization(scale * data.between(0.7, 1.3))
    )


def make_lstm_case(op, features, cell_bits=11, dtype=np.int8, units=19, **options):
    coupled, normalized, projected = (word in features for word in ("coupled", "norm", "projection"))
    narrow, outputs = dtype == np.int8, units
    source, state = (
        (make_quantization(0.02, -7), make_quantization(0.0071, 5))
        if narrow
        else (make_quantization(7e-5), make_quantization(3e-5))
    )
    x = data.quantized(
        *{"LSTM": [BATCH]}.get(op, [STEPS, BATCH] if options.get("time_major") else [BATCH, STEPS]), SIZE, dtype=dtype
    )
    operands = [
        make_input(x, source),
        *make_gates(lambda: make_weights(0.004, units, SIZE), coupled),
        *make_gates(lambda: make_weights(0.004, units, outputs), coupled),
        *make_gates(
            lambda: make_weights(3e-5, units, dtype=np.int16, limit=30000) if "peepholes" in features else None,
            coupled,
            3,
        ),
        *make_gates(lambda: make_weights(1e-4, units, dtype=np.int32 if narrow else np.int64, limit=9999), coupled),
        make_weights(0.003, outputs, units) if projected else None,
        make_weights(1e-4, outputs, dtype=np.int32, limit=9999) if projected else None,
        make_variable(dtype, (BATCH, outputs), state),
        make_variable(np.int16, (BATCH, units), make_quantization(2.0**-cell_bits)),
        *make_gates(lambda: make_weights(1e-3, units, dtype=np.int16, limit=2000) if normalized else None, coupled),
    ]
    inner = [make_output(np.int16, make_quantization(scale), (0,)) for scale in data.between(5e-4, 9e-4, 4)]
    inner.append(make_output(np.int8, make_quantization(0.006, -9) if projected else state, (0,)))
    without = TFLM_ONLY if not narrow else NO_TFLM if features or op == "LSTM" else {}
    return make_case(
        op,
        operands,
        [make_output(dtype, state)],
        intermediates=inner,
        fused_activation_function="TANH",
        without=without,
        **options,
    )


def make_basic_lstm_case(units=17):
    unit, cell = make_quantization(1 / 128, 128), make_quantization(2**-11)
    w = make_constant(data.quantized(4 * units, SIZE + units, dtype=np.uint8), make_quantization(0.008, 120))
    bias = make_constant(data.between(-9999, 9999, 4 * units, dtype=np.int32), make_quantization(0.008 / 128))
    h, c = (
        make_input(data.quantized(BATCH, units, dtype=np.uint8), unit),
        make_input(data.quantized(BATCH, units, dtype=np.int16) // 4, cell),
    )
    results = [
        make_output(np.uint8, unit),
        make_output(np.int16, cell),
        make_output(np.uint8, unit),
        make_output(np.int16, make_quantization(2**-12)),
    ]
    operands = [make_input(data.quantized(BATCH, SIZE, dtype=np.uint8), unit), h, w, bias, c]
    return make_case("LSTM", operands, results, kernel_type=1, fused_activation_function="TANH", without=NO_TFLM)


def make_svdf_case(rank, dtype=np.int16, bias_axes=(), rejected=None):
    narrow = dtype == np.int8
    memory = make_quantization(0.1, 3) if narrow else make_quantization(3e-4)
    filters = make_weights(0.005 if narrow else 1e-3, 60, 4, dtype=dtype, limit=127 if narrow else 999)
    bias = make_constant(
        data.between(-999, 999, 60 // rank, *bias_axes, dtype=np.int32),
        make_quantization(memory.scale * filters.quantization.scale),
    )
    operands = [
        make_input(data.quantized(BATCH, SIZE), make_quantization(0.02, -7)),
        make_weights(0.01, 60, SIZE),
        filters,
        bias,
    ]
    operands.append(make_variable(dtype, (BATCH, 240), memory))
    options = {"rank": rank, "fused_activation_function": "RELU", "without": TFLM_ONLY if narrow else {}}
    return make_case(
        "SVDF", operands, [make_output(np.int8, make_quantization(0.04, -100))], rejected=rejected, **options
    )


CASES = [
    *(make_lstm_case(SEQUENCE_LSTM, "", bits, time_major=bits % 2 == 0) for bits in range(9, 16)),
    make_lstm_case(SEQUENCE_LSTM, "", cell_clip=0.7),
    make_lstm_case(SEQUENCE_LSTM, "", dtype=np.int16),
    make_lstm_case(SEQUENCE_LSTM, "", 5, rejected="power of two"),
    make_lstm_case(SEQUENCE_LSTM, "coupled"),
    make_lstm_case(SEQUENCE_LSTM, "peepholes"),
    make_lstm_case(SEQUENCE_LSTM, "norm"),
    make_lstm_case(SEQUENCE_LSTM, "projection", proj_clip=0.5),
    make_lstm_case(SEQUENCE_LSTM, "coupled peepholes norm projection", units=32),
    make_lstm_case("LSTM", ""),
    make_lstm_case("LSTM", "peepholes norm projection"),
    make_basic_lstm_case(),
    make_svdf_case(1),
    make_svdf_case(3),
    make_svdf_case(2, np.int8),
    make_svdf_case(1, bias_axes=[1], rejected="non-broadcastable"),
]
