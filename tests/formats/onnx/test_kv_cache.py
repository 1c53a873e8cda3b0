"""Attention ops whose cache a table of cases cannot cover."""

import numpy as np
import onnx
import onnxruntime
import pytest

import refkern
from refkern.formats.onnx.builder import build_op_model
from tests.support import DataGenerator, assert_model_matches
from tests.support.onnx_runtimes import run_onnxruntime

# The two layouts of 4 x 4 blocks in the op's documentation.
ROW_STARTS = np.int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
COLUMNS = np.int32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])


def run_with_shared_cache(proto, feed):
    """ONNX Runtime runs SparseAttention only if each present cache is bound to the buffer of its past one."""
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return dict(zip(["y0", "y1", "y2"], binding.copy_outputs_to_cpu()))


@pytest.mark.parametrize(
    ("query_length", "lengths", "is_packed", "do_rotary"),
    [(60, [60, 60], False, 0), (60, [60], True, 1), (1, [52, 52], False, 1), (20, [55, 55], True, 0)],
)
def test_sparse_attention_matches_onnxruntime(query_length, lengths, is_packed, do_rotary):
    floats, shape = DataGenerator().floats, (len(lengths), query_length)
    qkv = [floats(*shape, 128), None, None] if is_packed else [floats(*shape, size) for size in (64, 32, 32)]
    tables = [np.cos(angles := floats(64, 8)), np.sin(angles)] if do_rotary else []
    caches = floats(2, len(lengths), 2, 64, 16)
    operands = [*qkv, *caches, ROW_STARTS, COLUMNS, np.int32(max(lengths)), np.int32(lengths), *tables]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "do_rotary": do_rotary}
    proto, feed = build_op_model("SparseAttention", operands, domain="com.microsoft", results=3, **attributes)
    assert assert_model_matches(refkern.load(proto), feed, run_with_shared_cache(proto, feed)) == 1


@pytest.mark.parametrize(("position", "is_resident"), [(3, True), (4, False), (5, False)])
@pytest.mark.parametrize("has_uncaptured_operand", [False, True])
def test_only_resident_positions_of_a_windowed_cache_are_verified(position, is_resident, has_uncaptured_operand):
    """The 7th token overflows a cache of 6, which keeps the window of 4."""
    floats = DataGenerator().floats
    operands = [*floats(3, 1, 1, 16), *floats(2, 1, 1, 6, 16), np.int32([6]), np.int32(7)]
    attributes = {"num_heads": 1, "kv_num_heads": 1, "local_window_size": 4, "sliding_window_cache": 1}
    proto, feed = build_op_model("GroupQueryAttention", operands, domain="com.microsoft", results=3, **attributes)
    if has_uncaptured_operand:
        proto.graph.node[0].input[0] = "query"
        proto.graph.node.insert(0, onnx.helper.make_node("Tanh", ["x0"], ["query"]))
    actual = dict(zip(["y0", "y1", "y2"], run_onnxruntime(proto.SerializeToString(), feed)))
    actual["y1"][0, 0, position] = 100
    assert bool(refkern.check(proto, feed, against=actual).errors) == is_resident
