import numpy as np

from refkern.formats.onnx.builder import Constant
from tests.support import DataGenerator, make_case

data = DataGenerator()
STEPS, BATCH, INPUTS, UNITS = 6, 3, 4, 5


def make_recurrent_case(op, *, lengths=None, complete=True, **attributes):
    gates, count = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * UNITS, 1 + (attributes.get("direction") == "bidirectional")
    w, r = (Constant(data.floats(count, gates, size, scale=0.5)) for size in (INPUTS, UNITS))
    optional = [data.floats(count, 2 * gates), lengths and np.int32(lengths), data.floats(count, BATCH, UNITS)]
    if op == "LSTM":
        optional += [data.floats(count, BATCH, UNITS), data.floats(count, 3 * UNITS)]
    operands = [data.floats(STEPS, BATCH, INPUTS), w, r, *(optional if complete else [])]
    return make_case(op, operands, results=2 + (op == "LSTM"), hidden_size=UNITS, **attributes)


CASES = [
    make_recurrent_case("GRU", linear_before_reset=1, direction="bidirectional"),
    make_recurrent_case(
        "GRU", activations=["HardSigmoid", "LeakyRelu"], activation_alpha=[0.3, 0.1], activation_beta=[0.4]
    ),
    make_recurrent_case("GRU", activations=["Sigmoid", "ScaledTanh"], activation_alpha=[1.5], activation_beta=[0.7]),
    make_recurrent_case("LSTM", input_forget=1),
    make_recurrent_case("LSTM", activations=["Sigmoid", "Softsign", "Elu"], activation_alpha=[0.5]),
    make_recurrent_case(
        "LSTM", activations=["Sigmoid", "Softplus", "Affine"], activation_alpha=[0.5], activation_beta=[0.1]
    ),
    make_recurrent_case("RNN", activations=["Relu", "Tanh"], direction="bidirectional"),
    make_recurrent_case("RNN", activations=["ThresholdedRelu"], activation_alpha=[0.5]),
    make_recurrent_case("RNN", direction="sideways", rejected="direction sideways"),
    make_recurrent_case("RNN", lengths=[7, 1, 1], rejected="lengths"),
    # Batch first: h = relu(x + 2 h) over x = 1, 1 gives 1, 3.
    make_case(
        "RNN",
        [np.ones((1, 2, 1), np.float32), np.float32([[[1]]]), np.float32([[[2]]])],
        layout=1,
        activations=["Relu"],
        hidden_size=1,
        results=2,
        expected=[np.float32([[[[1]], [[3]]]]), np.float32([[[3]]])],
    ),
]
for op in "RNN", "GRU", "LSTM":
    CASES += [
        make_recurrent_case(op, complete=False, opset=7),
        make_recurrent_case(op, direction="reverse", clip=0.8, opset=14),
        make_recurrent_case(op, direction="bidirectional", lengths=[6, 0, 3], opset=22),
    ]
