"""The ONNX standard's own node cases, and the reason for each one that refkern does not pass."""

import functools
import warnings

import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

EXPECTED_FAILURES = {
    **{
        f"test_logsoftmax_small_log_probability_{dtype}_{axis}_expanded{version}": (
            "The graph rounds 1 + tiny to 1 before its Log, yet the case expects the unexpanded op's result."
        )
        for dtype in ("float16", "float32", "float64")
        for axis in ("axis_0", "axis_1", "axis_-1")
        for version in ("", "_ver18")
    },
    **{
        f"test_bernoulli{variant}{form}": "It expects one draw of NumPy's generator; the standard names no generator."
        for variant in ("", "_double", "_seed")
        for form in ("", "_expanded")
    },
    **dict.fromkeys(
        ["test_dft_inverse", "test_dft_inverse_opset19"],
        "It expects 1.9e-7, the noise of a float32 FFT, where the true value is 0.",
    ),
    "test_attention_4d_causal_fp16_expanded": "Two of its 192 expected values carry other float16 rounding, by 2 ULP.",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the cells that ceil_mode adds as padding, which ONNX Runtime does not."
    ),
    "test_loop16_seq_none": "The result is correct, but the suite's comparison raises on a scalar in a sequence.",
}


@functools.cache
def load_node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow on purpose while they compute their expected values.
        return {case.name: case for case in load_model_tests(kind="node")}


def get_case_inputs(case):
    values = (numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0])
    return dict(zip((declared.name for declared in case.model.graph.input), values))
