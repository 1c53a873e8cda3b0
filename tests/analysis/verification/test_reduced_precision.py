"""`check` on simulated GPUs: a reduced precision is one warning, and a fault under it is still found at its op."""

from dataclasses import replace

import numpy as np
import pytest

import refkern
from tests.support.gpu_simulation import CONVERSIONS, PRODUCT_INDICES, Device, build_network, build_operands
from tests.support.models import build_onnx_model, get_problems

OPERANDS = build_operands()
DEVICES = {
    "tf32": ("tf32", Device("tf32")),
    "tf32 truncated": ("tf32", Device("tf32 truncated")),
    "tf32 convolutions only": ("tf32", Device("tf32", float32_layers=("conv1", "dense1", "dense2"))),
    "tf32 winograd": ("tf32", Device("tf32", winograd_tile_size=4)),
    "bfloat16 factors": ("bfloat16", Device("bfloat16")),
    "bfloat16 truncated factors": ("bfloat16", Device("bfloat16 truncated")),
    "bfloat16": ("bfloat16", Device("bfloat16", "bfloat16")),
    "bfloat16 accumulation": ("bfloat16", Device("bfloat16", "bfloat16", "bfloat16")),
    "float16": ("float16", Device("float16", "float16")),
    "float16 accumulation": ("float16", Device("float16", "float16", "float16")),
    "float16 winograd": ("float16", Device("float16", "float16", winograd_tile_size=4)),
}


@pytest.fixture(scope="module")
def network():
    return build_network(OPERANDS)


def get_wrong_indices(report):
    return [op["index"] for op in report.ops if op["verdict"] == "wrong"]


def get_detected(report):
    return [finding.to_json()["arithmetic"] for finding in report.findings if finding.kind == "reduced-precision"]


def scale_channel(y, gain=1.01):
    """The channel with the most variation."""
    y = y.copy()
    y[:, np.moveaxis(y, 1, 0).reshape(y.shape[1], -1).std(axis=1).argmax()] *= np.float32(gain)
    return y


@pytest.mark.parametrize("name", DEVICES)
def test_reduced_precision_is_one_warning(network, name):
    arithmetic, device = DEVICES[name]
    report = refkern.check(network, against=device.run_network(OPERANDS))
    assert not report.errors
    assert get_detected(report) == [arithmetic]
    assert f"--arithmetic {arithmetic}" in report.findings[0].message
    assert report.coverage.verified == 10


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("captured", [None, ("x", "relu2", "tanh", "softmax"), ("x", "softmax")])
def test_declared_arithmetic_gives_no_finding(network, name, captured):
    arithmetic, device = DEVICES[name]
    tensors = device.run_network(OPERANDS)
    report = refkern.check(network, against={key: tensors[key] for key in captured or tensors}, arithmetic=arithmetic)
    assert not get_problems(report)
    assert report.ops[-1]["verdict"] == "rounding"


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        (name, layer)
        for name, (_, device) in DEVICES.items()
        for layer in PRODUCT_INDICES
        if name != "bfloat16 accumulation"
        # A column of two stored values is too little evidence against narrow accumulation or bfloat16's own rounding.
        and (layer.startswith("conv") or name not in ("bfloat16", "float16 accumulation"))
    ],
)
def test_one_percent_channel_fault_is_found_at_its_op(network, name, layer):
    arithmetic, device = DEVICES[name]
    report = refkern.check(network, against=device.run_network(OPERANDS, layer, scale_channel))
    assert get_wrong_indices(report) == [PRODUCT_INDICES[layer]]
    assert get_detected(report) == [arithmetic]


@pytest.mark.parametrize("name", ["tf32", "tf32 winograd", "bfloat16", "float16"])
def test_gain_on_a_whole_tensor_is_found(network, name):
    tensors = DEVICES[name][1].run_network(OPERANDS, "conv2", lambda y: y * np.float32(1.02))
    assert get_wrong_indices(refkern.check(network, against=tensors)) == [2]


@pytest.mark.parametrize("name", ["tf32", "bfloat16 factors"])
def test_other_ops_are_still_held_to_float32(network, name):
    tensors = DEVICES[name][1].run_network(OPERANDS, "tanh", lambda y: y * np.float32(1.0001))
    assert get_wrong_indices(refkern.check(network, against=tensors)) == [7]


@pytest.mark.parametrize("factor_type", ["tf32", "bfloat16"])
def test_one_op_in_low_precision_is_an_error(network, factor_type):
    device = Device(factor_type, float32_layers=("conv1", "conv3", "dense1", "dense2"))
    report = refkern.check(network, against=device.run_network(OPERANDS))
    assert get_wrong_indices(report) == [2]
    assert not get_detected(report)
    assert f"--arithmetic {factor_type}" in report.errors[0].message


def test_float16_weights_in_every_layer_are_errors(network):
    rounded = {name: CONVERSIONS["float16"](x) if name.endswith("weight") else x for name, x in OPERANDS.items()}
    report = refkern.check(network, against=Device().run_network(rounded))
    assert get_wrong_indices(report) == list(PRODUCT_INDICES.values())
    assert not get_detected(report)


def test_declared_float32_turns_detection_off(network):
    report = refkern.check(network, against=Device("tf32").run_network(OPERANDS), arithmetic="float32")
    assert get_wrong_indices(report) == list(PRODUCT_INDICES.values())


def test_bfloat16_is_wrong_under_declared_tf32(network):
    """Also in the 3x3 convolution, whose errors a Winograd kernel in TF32 could reach."""
    report = refkern.check(network, against=Device("bfloat16").run_network(OPERANDS), arithmetic="tf32")
    assert get_wrong_indices(report) == list(PRODUCT_INDICES.values())


@pytest.mark.parametrize("name", ["tf32", "bfloat16 factors", "float16"])
def test_partial_capture_is_detected_and_verified(network, name):
    arithmetic, device = DEVICES[name]
    captured = "x", "relu1", "relu2", "flat", "tanh", "softmax"
    tensors = device.run_network(OPERANDS)
    report = refkern.check(network, against={key: tensors[key] for key in captured})
    assert (get_detected(report), report.errors, report.outputs_agree) == ([arithmetic], [], True)

    tensors = device.run_network(OPERANDS, "conv3", lambda y: scale_channel(y, 1.5))
    assert get_wrong_indices(refkern.check(network, against={key: tensors[key] for key in captured})) == [5]


def test_float16_factors_are_told_from_tf32_by_subnormal_weights():
    operands = OPERANDS | {"conv2_weight": OPERANDS["conv2_weight"] / 256}
    for factor_type in "tf32", "float16":
        report = refkern.check(build_network(operands), against=Device(factor_type).run_network(operands))
        assert (get_detected(report), report.errors) == ([factor_type], [])


@pytest.mark.parametrize("tile_size", [2, 4, 6])
@pytest.mark.parametrize("factor_type", ["float32", "tf32"])
def test_winograd_error_beside_a_large_pixel_is_rounding(tile_size, factor_type):
    x, w = OPERANDS["spiky"], OPERANDS["conv2_weight"]
    model = build_onnx_model("(float[2,32,8,8] x) => (float[2,32,8,8] y) { y = Conv <pads = [1,1,1,1]> (x, w) }", w=w)
    device = Device(factor_type, winograd_tile_size=tile_size)
    y = device.convolve(x, w)
    np.testing.assert_allclose(y, replace(device, winograd_tile_size=0).convolve(x, w), atol=0.02 * np.abs(y).max())
    assert not refkern.check(model, against={"x": x, "y": y}, arithmetic=factor_type).errors
    assert refkern.check(model, against={"x": x, "y": scale_channel(y, 1.05)}, arithmetic=factor_type).errors


@pytest.mark.parametrize("arithmetic", ["bfloat16", "float16"])
def test_pytorch_cpu_kernels_are_detected(network, arithmetic):
    import torch
    from torch.nn import functional

    t = {name: torch.from_numpy(x).to(getattr(torch, arithmetic)) for name, x in OPERANDS.items()}
    t["conv1"] = functional.conv2d(t["x"], t["conv1_weight"], t["conv1_bias"], stride=2, padding=1)
    t["relu1"] = t["conv1"].relu()
    t["conv2"] = functional.conv2d(t["relu1"], t["conv2_weight"], t["conv2_bias"], padding=1)
    t["relu2"] = t["conv2"].relu()
    t["conv3"] = functional.conv2d(t["relu2"], t["conv3_weight"], t["conv3_bias"])
    t["flat"] = t["conv3"].flatten(1)
    t["dense1"] = functional.linear(t["flat"], t["dense1_weight"], t["dense1_bias"])
    t["tanh"] = t["dense1"].tanh()
    t["dense2"] = functional.linear(t["tanh"], t["dense2_weight"], t["dense2_bias"])
    t["softmax"] = t["dense2"].softmax(-1)
    tensors = {name: y.float().numpy() for name, y in t.items() if name not in OPERANDS}
    report = refkern.check(network, {"x": OPERANDS["x"]}, against=tensors)
    assert (get_detected(report), report.errors, report.coverage.verified) == ([arithmetic], [], 10)


def test_invalid_arithmetic_is_refused(network):
    with pytest.raises(refkern.RefkernError, match="expected one of float32, tf32"):
        refkern.check(network, against={}, arithmetic="fp8")
    with pytest.raises(refkern.RefkernError, match="--float16 contradicts --arithmetic tf32"):
        refkern.check(network, against={}, arithmetic="tf32", float16=True)
