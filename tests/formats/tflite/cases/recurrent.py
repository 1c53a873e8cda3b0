import itertools

import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization, make_variable
from tests.support import DataGenerator, make_case

data = DataGenerator()
FLOAT, BATCH, STEPS, SIZE, UNITS = make_output(np.float32), 2, 4, 5, 6
NO_TFLM = {"tflm": "it lacks the op or this form of it"}
FORMS = [(False, {}), (True, {}), (True, {"asymmetric_quantize_inputs": True})]


def make_weights(hybrid, *shape):
    if not hybrid:
        return make_constant(data.floats(*shape, scale=0.4))
    return make_constant(data.between(-127, 127, *shape, dtype=np.int8), make_quantization(data.between(0.003, 0.006)))


def make_sequence(time_major, size=SIZE):
    return make_input(data.floats(*((STEPS, BATCH) if time_major else (BATCH, STEPS)), size))


def make_gates(make, coupled, count=4):
    return [None if coupled and not gate else make() for gate in range(count)]


def make_lstm_operands(hybrid, features):
    """An LSTM's weights, and its variables."""
    coupled, outputs = "coupled" in features, 3 if "projection" in features else UNITS
    diagonal = "diagonal" in features
    operands = [
        *make_gates(lambda: make_weights(hybrid, UNITS, SIZE), coupled),
        *make_gates(lambda: make_weights(False, UNITS) if diagonal else make_weights(hybrid, UNITS, outputs), coupled),
        *make_gates(lambda: make_weights(hybrid, UNITS) if "peepholes" in features else None, coupled, 3),
        *make_gates(lambda: make_weights(False, UNITS), coupled),
        *(
            [make_weights(hybrid, outputs, UNITS), make_weights(False, outputs)]
            if "projection" in features
            else [None, None]
        ),
    ]
    return operands, [make_variable(np.float32, (BATCH, outputs)), make_variable(np.float32, (BATCH, UNITS))]


def make_lstm_case(op, x, hybrid, features, **options):
    gains = make_gates(lambda: make_weights(False, UNITS) if "norm" in features else None, "coupled" in features)
    operands = [x, *itertools.chain(*make_lstm_operands(hybrid, features)), *gains]
    in_tflm = op != "LSTM" and not hybrid and not features
    return make_case(
        op, operands, [FLOAT], **{"fused_activation_function": "TANH", **options}, without={} if in_tflm else NO_TFLM
    )


def make_bidirectional_lstm_case(hybrid, features, second, merge, time_major, **options):
    (forward, forward_state), (backward, backward_state) = (
        make_lstm_operands(hybrid, features),
        make_lstm_operands(hybrid, features),
    )
    auxiliary = [
        make_gates(lambda: make_weights(hybrid, UNITS, SIZE) if second == "weighted" else None, "coupled" in features)
        for _ in "fb"
    ]
    operands = [make_sequence(time_major), *forward, *backward, *forward_state, *backward_state]
    operands += [second and make_sequence(time_major), *itertools.chain(*auxiliary)]
    options |= {"merge_outputs": merge, "time_major": time_major, "fused_activation_function": "TANH"}
    return make_case("BIDIRECTIONAL_SEQUENCE_LSTM", operands, [FLOAT] * (2 - merge), **options, without=NO_TFLM)


def make_rnn_operands(hybrid):
    matrices = [make_weights(hybrid, UNITS, SIZE), make_weights(hybrid, UNITS, UNITS)]
    return [*matrices, make_weights(False, UNITS), make_variable(np.float32, (BATCH, UNITS))]


def make_bidirectional_rnn_case(hybrid, second, merge, time_major, **options):
    auxiliary = [make_weights(hybrid, UNITS, SIZE) if second == "weighted" else None for _ in "fb"]
    operands = [
        make_sequence(time_major),
        *make_rnn_operands(hybrid),
        *make_rnn_operands(hybrid),
        second and make_sequence(time_major),
        *auxiliary,
    ]
    options |= {"merge_outputs": merge, "time_major": time_major, "fused_activation_function": "TANH"}
    return make_case("BIDIRECTIONAL_SEQUENCE_RNN", operands, [FLOAT] * (2 - merge), **options, without=NO_TFLM)


def make_svdf_case(hybrid, rank, **options):
    operands = [
        make_input(data.floats(BATCH, SIZE)),
        make_weights(hybrid, 6, SIZE),
        make_weights(hybrid, 6, 3),
        make_weights(False, 6 // rank),
    ]
    operands.append(make_variable(np.float32, (BATCH, 18)))
    return make_case("SVDF", operands, [FLOAT], rank=rank, **options, without=NO_TFLM if hybrid else {})


def make_basic_lstm_case():
    h, c = (make_variable(np.float32, (BATCH, UNITS)) for _ in "hc")
    operands = [
        make_input(data.floats(BATCH, SIZE)),
        h,
        make_weights(False, 4 * UNITS, SIZE + UNITS),
        make_weights(False, 4 * UNITS),
        c,
    ]
    return make_case("LSTM", operands, [FLOAT] * 4, kernel_type=1, fused_activation_function="TANH", without=NO_TFLM)


SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
# LiteRT gets three bidirectional forms wrong, so they are left out: a batch-major LSTM with merged outputs, a
# batch-major stacked RNN, and a time-major hybrid RNN.
CASES = [
    make_basic_lstm_case(),
    make_bidirectional_rnn_case(False, "stacked", False, True),
    make_svdf_case(False, 4, rejected="expected .units . 4, time"),
    make_lstm_case(
        SEQUENCE_LSTM, make_sequence(True), False, "", fused_activation_function="SIGN_BIT", rejected="SIGN_BIT"
    ),
    make_lstm_case(
        SEQUENCE_LSTM, make_sequence(True), False, "diagonal", time_major=True, diagonal_recurrent_tensors=True
    ),
]
for hybrid, form in FORMS:
    CASES += [
        make_lstm_case(SEQUENCE_LSTM, make_sequence(False), hybrid, "", cell_clip=0.5, **form),
        make_lstm_case(SEQUENCE_LSTM, make_sequence(True), hybrid, "coupled peepholes", time_major=True, **form),
        make_lstm_case(SEQUENCE_LSTM, make_sequence(False), hybrid, "peepholes projection norm", proj_clip=0.3, **form),
        make_lstm_case(
            "LSTM",
            make_input(data.floats(BATCH, SIZE)),
            hybrid,
            "coupled norm",
            fused_activation_function="RELU6",
            **form,
        ),
        make_bidirectional_lstm_case(hybrid, "projection", None, False, True, **form),
        make_bidirectional_lstm_case(hybrid, "coupled peepholes", "weighted", True, True, **form),
        make_bidirectional_lstm_case(hybrid, "", "stacked", False, False, **form),
        make_case(
            "RNN",
            [make_input(data.floats(BATCH, SIZE)), *make_rnn_operands(hybrid)],
            [FLOAT],
            fused_activation_function="RELU",
            **form,
            without=NO_TFLM,
        ),
        *(
            make_case(
                "UNIDIRECTIONAL_SEQUENCE_RNN",
                [make_sequence(first), *make_rnn_operands(hybrid)],
                [FLOAT],
                time_major=first,
                **form,
                without=NO_TFLM,
            )
            for first in (False, True)
        ),
        make_bidirectional_rnn_case(hybrid, None, True, False, **form),
        make_bidirectional_rnn_case(hybrid, "weighted", False, False, **form),
        make_svdf_case(hybrid, 1, **form),
        make_svdf_case(hybrid, 2, fused_activation_function="RELU", **form),
    ]
