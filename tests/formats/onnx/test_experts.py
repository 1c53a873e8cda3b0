"""`check` on a mixture of experts: a tie may go either way, and any other wrong expert is found."""

import numpy as np
import pytest

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model
from tests.support import DataGenerator
from tests.support.onnx_runtimes import run_onnxruntime

TOKENS, EXPERTS, SIZE = 8, 8, 128  # ONNX Runtime uses a lookup table for 2-bit layers only at such a size.
KINDS = ["float", "int4", "int4 with int8 activations", "int8", "int2"]


def build_model(kind, logits, **attributes):
    data, weights = DataGenerator(), []
    bits = {"int8": 8, "int2": 2}.get(kind, 4)
    for rows in 2 * SIZE, SIZE:
        if kind == "float":
            weights += [Constant(data.floats(EXPERTS, rows, SIZE, scale=0.15)), None]
        else:
            packed = data.quantized(EXPERTS, rows, SIZE * bits // 8, dtype=np.uint8)
            weights += [Constant(packed), Constant(data.between(0.3, 0.6, EXPERTS, rows, SIZE // 32) / 2**bits), None]
    if kind != "float":
        attributes |= {"expert_weight_bits": bits, "block_size": 32, "accuracy_level": 4 * ("activations" in kind)}
    attributes = {"k": 3, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1} | attributes
    operands = [data.floats(TOKENS, SIZE), logits, *weights]
    return build_op_model("MoE" if kind == "float" else "QMoE", operands, domain="com.microsoft", **attributes)


def check_with_routing(kind, logits, runtime_logits):
    """Check the output that ONNX Runtime computes when it routes by `runtime_logits`."""
    proto, feed = build_model(kind, logits)
    (actual,) = run_onnxruntime(proto.SerializeToString(), feed | {"x1": runtime_logits})
    return refkern.check(proto, feed, against={"y0": actual})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tied_count", [2, EXPERTS])
def test_any_resolution_of_a_tie_is_verified(kind, tied_count):
    logits = np.zeros((TOKENS, EXPERTS), np.float32)
    if tied_count == 2:
        logits[:] = [-1] * (EXPERTS - 4) + [0, 0, 0.25, 0.5]
    report = check_with_routing(kind, logits, logits + DataGenerator(1).floats(TOKENS, EXPERTS, scale=1e-9))
    assert not report.errors
    assert report.to_json()["coverage"] == {"verified": 1, "total": 1}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("runner_up", [-1e-3, 0.0])
def test_one_wrong_expert_for_one_token_is_found(kind, runner_up):
    """The third expert has the logit 0. A tie with the fourth does not excuse selecting the fifth."""
    logits = np.float32([[0.5, 0.25, 0, runner_up, -2e-3] + [-1] * (EXPERTS - 5)] * TOKENS)
    swapped = logits.copy()
    swapped[7, [2, 3, 4]] = -1, -1, 0
    assert not check_with_routing(kind, logits, logits).errors
    assert check_with_routing(kind, logits, swapped).errors


def test_qmoe_follows_normalize_routing_weights_where_onnxruntime_ignores_it():
    """Equal logits give each of 3 experts a weight of 1/8, or 1/3 if normalized."""
    proto, feed = build_model("int4", np.zeros((TOKENS, EXPERTS), np.float32), normalize_routing_weights=0)
    (normalized,) = run_onnxruntime(proto.SerializeToString(), feed)
    np.testing.assert_allclose(refkern.load(proto).run(feed)["y0"], normalized * 3 / EXPERTS, atol=1e-5)
