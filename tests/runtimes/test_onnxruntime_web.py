"""The example driver, with onnxruntime-web installed from npm."""

import subprocess

import pytest

import refkern
from tests.support import ROOT
from tests.support.models import build_onnx_model

DRIVER = ROOT / "examples" / "onnxruntime_web_driver.py"


@pytest.fixture(scope="module")
def node_modules(tmp_path_factory):
    directory = tmp_path_factory.mktemp("web")
    options = ["--prefix", directory, "--no-audit", "--no-fund", "--no-package-lock", "--ignore-scripts"]
    subprocess.run(["npm", "install", *options, "onnxruntime-web"], check=True, capture_output=True)
    return directory / "node_modules"


def test_check_and_conform_verify_onnxruntime_web(node_modules, monkeypatch):
    monkeypatch.setenv("NODE_PATH", str(node_modules))
    model = build_onnx_model(
        "(float[4, 9] x) => (int64[4, 1] index, float16[4, 9] half) {"
        "p = Softmax(x) index = ArgMax<axis = 1>(p) half = Cast<to = 10>(p) }"
    )
    report = refkern.check(model, driver=DRIVER)
    assert report.exit_code == 0 and report.coverage.verified == 3 and "onnxruntime-web 1." in report.runtime
    report = refkern.conform(driver=DRIVER, op="Abs")
    assert [(row["op"], row["verdict"], row["refused"]) for row in report.ops] == [("Abs", "exact", 0)]
