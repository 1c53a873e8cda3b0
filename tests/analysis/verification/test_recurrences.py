"""A bound that grew with every time step would let anything pass at the end of a long sequence."""

import numpy as np
import pytest

import refkern
from refkern.formats.onnx.builder import build_op_model
from tests.support import DataGenerator


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_late_fault_in_a_long_sequence_is_found(op, gates):
    data = DataGenerator()
    weights = [data.floats(2, gates * 32, size, scale=0.4) for size in (8, 32)]
    model, feed = build_op_model(op, [data.floats(150, 1, 8), *weights], hidden_size=32, direction="bidirectional")
    assert not refkern.check(model, feed, against="onnxruntime").errors
    tensors = refkern.load(model).run(feed)
    tensors["y0"][-1, 0] += np.float32(0.01)
    (error,) = refkern.check(model, feed, against=tensors).errors
    assert error.element.index[:2] == (149, 0)
