"""Replay the golden vectors, and show that faulty kernels fail them. No runtime is needed."""

import re
import subprocess
import sys

import numpy as np
import pytest

import refkern
from refkern.io.tensor_files import flatten_values
from tests.support import ROOT
from tests.support import integer_kernels as kernels
from tests.support.golden_vectors import GOLDEN, VECTORS, get_model_path, read_arrays, run_layer

LAYERS = [name for name, vector in VECTORS.items() if vector["family"] == "layers"]
TIES = [name for name, vector in VECTORS.items() if vector["family"] == "ties"]
CORE_CONVOLUTIONS = [
    *(f"tflite/conv_2d_{dtype}" for dtype in ("int8", "uint8", "int16")),
    *(f"onnx/qlinearconv_{dtype}" for dtype in ("int8", "uint8")),
]
ROUNDING_RULES = [
    kernels.round_twice,
    kernels.round_twice_with_ties_up,
    kernels.round_once_with_ties_up,
    kernels.round_half_to_even,
]


def replay_vector(name):
    return dict(flatten_values(refkern.load(get_model_path(name)).run(read_arrays(name, "input"))))


def is_accepted(name, **faults):
    """The procedure in golden/README.md."""
    expected = read_arrays(name, "expected")
    return np.all(np.abs(run_layer(name, **faults).astype(float) - expected["y0"]) <= expected["y0.allowed"])


def select_layers(pattern):
    names = [name for name in LAYERS if re.search(pattern, name)]
    assert names
    return names


@pytest.mark.parametrize("name", VECTORS)
def test_refkern_gives_the_expected_outputs(name):
    outputs, arrays = replay_vector(name), read_arrays(name, "expected")
    assert {*outputs, *(f"{key}.allowed" for key in outputs)} == set(arrays)
    for key, actual in outputs.items():
        expected = arrays[key]
        assert actual.shape == expected.shape and actual.dtype in (expected.dtype, object)
        if actual.dtype.kind in "fc":
            differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
            assert np.all(np.abs(actual[differs] - expected[differs]) <= arrays[f"{key}.allowed"][differs])
        else:
            assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("name", CORE_CONVOLUTIONS + LAYERS + TIES)
def test_a_correct_kernel_passes_and_a_truncating_one_fails(name):
    assert is_accepted(name)
    assert not is_accepted(name, rounding=kernels.truncate_by_shift)
    assert not is_accepted(name, rounding=kernels.truncate_by_cast)


@pytest.mark.parametrize("name", CORE_CONVOLUTIONS + LAYERS)
def test_every_valid_rounding_rule_passes_outside_the_tie_vectors(name):
    assert all(is_accepted(name, rounding=rule) for rule in ROUNDING_RULES)


@pytest.mark.parametrize("name", TIES)
def test_a_tie_vector_accepts_only_its_own_rounding_rule(name):
    if name.startswith("onnx/"):
        expected = kernels.round_half_to_even
    else:
        expected = kernels.round_once_with_ties_up if "int16" in name else kernels.round_twice
    assert [rule for rule in ROUNDING_RULES if is_accepted(name, rounding=rule)] == [expected]


@pytest.mark.parametrize("name", [*select_layers("conv.*int8"), "tflite/conv_2d_int8"])
def test_padding_with_zero_fails(name):
    assert not is_accepted(name, pads_with_zero=True)


@pytest.mark.parametrize("name", select_layers("per_channel|relu"))
def test_one_multiplier_for_all_channels_fails(name):
    assert not any(is_accepted(name, multiplier_index=index) for index in (0, -1))


@pytest.mark.parametrize("name", LAYERS)
def test_a_missing_clamp_fails(name):
    assert not is_accepted(name, clamps=False)
    assert is_accepted(name, applies_activation=False) == ("relu" not in name)


def test_the_manifest_describes_the_arrays():
    for name, vector in VECTORS.items():
        for tensor in filter(None, vector["operands"] + vector["results"]):
            if tensor["in"] != "state" and tensor["type"] != "sequence":
                array = read_arrays(name, tensor["in"])[tensor["name"]]
                assert list(array.shape) == tensor["shape"]
                assert tensor["type"] == ("string" if array.dtype.kind in "SU" else array.dtype.name)


def test_replaying_imports_no_runtime():
    blocked = ["ai_edge_litert", "tflite_micro", "onnxruntime", "openvino", "tensorflow", "onnx.reference"]
    script = f"import sys; sys.modules |= dict.fromkeys({blocked}); from tests.test_golden import *"
    subprocess.run([sys.executable, "-c", f"{script}; [*map(replay_vector, VECTORS)]"], cwd=ROOT, check=True)


def test_the_example_in_the_readme_passes():
    example = re.search(r"```python\n(.*?)```", (GOLDEN / "README.md").read_text(), re.DOTALL)[1]
    subprocess.run([sys.executable, "-c", example], cwd=ROOT, check=True)


def test_total_size_is_limited():
    assert sum(file.stat().st_size for file in GOLDEN.rglob("*")) < 5e6
