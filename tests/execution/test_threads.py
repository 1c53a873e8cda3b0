"""Several threads may run one model."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refkern
from refkern import limits
from refkern.formats.onnx.builder import Constant, build_op_model


@pytest.fixture
def threads():
    """A thread pool, with the shortest switch interval."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def test_each_thread_gets_the_padding_for_its_own_shape(threads):
    expected = {4: [3, 2], 5: [2, 3, 2]}  # Three ones per window, minus the SAME_UPPER padding.
    filters = Constant(np.ones((1, 1, 3)))
    model = refkern.load(build_op_model("Conv", [np.ones((1, 1, 4)), filters], auto_pad="SAME_UPPER", strides=[2])[0])
    model.graph.tensors["x0"].shape = None

    def is_correct_on_every_run(length):
        return all(model.run(np.ones((1, 1, length)))["y0"].ravel().tolist() == expected[length] for _ in range(3000))

    assert all(threads.map(is_correct_on_every_run, [4, 5, 4, 5]))


def test_no_bytes_stay_counted_after_threads_have_shared_tensors(threads):
    gc.collect()
    before, shared = limits._live_tensors.total, [np.empty(0)]

    def replace_and_track(size):
        for _ in range(20_000):
            shared[0] = np.empty(size)
            limits.track_allocation(shared[0])

    list(threads.map(replace_and_track, [10, 20, 30, 40]))
    shared.clear()
    assert limits._live_tensors.total == before
