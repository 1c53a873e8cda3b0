"""Several samples and several steps, through `run`."""

import json
import tracemalloc

import numpy as np
import onnx.parser
import pytest

import refkern
from refkern.formats.onnx.builder import build_op_model
from tests.support.cli import run_cli

LOG = build_op_model("Log", [np.ones((1, 3), np.float32)])[0]
SAMPLES = np.array([[[1, 2, 3]], [[1, -1, 1]], [[4, 5, 6]], [[-2, 1, 1]]], np.float32)


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "samples").mkdir()
    for index, x in enumerate(SAMPLES):
        np.save(directory / f"x{5 * index}.npy", x)
    (directory / ".DS_Store").write_bytes(b"\0")
    return directory


def test_fault_is_reported_once_with_its_sample_and_count(directory):
    report = refkern.run(LOG, samples=directory).to_json()
    (finding,) = report["findings"]
    assert (finding["kind"], finding["sample"], finding["sample_count"]) == ("nan", "x5.npy", 2)
    assert report["sample_count"] == 4


@pytest.mark.parametrize("form", ["npy", "npz", "csv", "dicts", "iterator", "arguments"])
def test_every_form_gives_the_same_samples(form, tmp_path):
    np.save(tmp_path / "npy.npy", SAMPLES)
    np.savez(tmp_path / "npz.npz", x0=SAMPLES)
    np.savetxt(tmp_path / "csv.csv", SAMPLES[:, 0], delimiter=",")
    dicts = [{"x0": x} for x in SAMPLES]
    keywords = {"dicts": {"samples": dicts}, "iterator": {"samples": iter(dicts)}, "arguments": {"inputs": dicts}}
    keywords = keywords.get(form, {"samples": tmp_path / f"{form}.{form}"})
    report = refkern.run(LOG, output=tmp_path / "out.npz", **keywords)
    assert report.to_json()["findings"][0]["sample"] == 1
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y0[2]"], np.log(SAMPLES[2]), rtol=1e-6)


def test_unreadable_sample_is_named_and_the_others_are_kept(directory, tmp_path):
    (directory / "x7.npy").write_bytes(b"\x93NUMPY")
    findings = refkern.run(LOG, samples=directory, output=tmp_path / "out.npz").to_json()["findings"]
    assert [(finding["kind"], finding["sample"]) for finding in findings] == [
        ("nan", "x5.npy"),
        ("unreadable-sample", "x7.npy"),
    ]
    assert list(np.load(tmp_path / "out.npz")) == [f"y0[x{index}.npy]" for index in (0, 5, 10, 15)]


@pytest.mark.parametrize("samples", [[], [{"other": SAMPLES[0]}]])
def test_no_usable_sample_is_an_error_and_writes_nothing(samples, tmp_path):
    with pytest.raises(refkern.RefkernError, match="No sample could be used"):
        refkern.run(LOG, samples=samples, output=tmp_path / "out.npz")
    assert not list(tmp_path.iterdir())


def test_output_does_not_replace_a_sample(directory):
    np.savez(directory / "x20.npz", x0=SAMPLES[0])
    with pytest.raises(refkern.RefkernError, match="is an input of this command"):
        refkern.run(LOG, samples=directory, output=directory / "x20.npz")


def test_memory_does_not_grow_with_the_sample_count():
    model = refkern.load(build_op_model("Neg", [x := np.ones((1, 50_000), np.float32)])[0])

    def measure_peak(sample_count):
        tracemalloc.start()
        refkern.run(model, samples=({"x0": x + index} for index in range(sample_count)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak(4) + 10 * x.nbytes > measure_peak(100)


def test_steps_feed_the_state_back_and_a_finding_names_its_step():
    text = """model (float[1] x, float[1] state) => (float[1] y, float[1] state_out) {
        state_out = Sub(state, x) y = Sqrt(state_out)
    }"""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    report = refkern.run(model, {"x": np.float32([2]), "state": np.float32([5])}, steps=4)
    assert report.outputs["state_out"].tolist() == [5 - 4 * 2]
    assert report.to_json()["findings"][0]["step"] == 3


def test_command_line_takes_several_files_as_samples(directory, tmp_path):
    (tmp_path / "log.onnx").write_bytes(LOG.SerializeToString())
    process = run_cli("run", tmp_path / "log.onnx", directory / "x0.npy", directory / "x5.npy", "--json")
    assert (process.returncode, json.loads(process.stdout)["findings"][0]["sample"]) == (1, str(directory / "x5.npy"))
