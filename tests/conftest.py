import os
import subprocess
import sys

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # Only oneDNN runs NCHW on a CPU, and not every CPU gets it by default.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def create_environment(directory, *requirements, base=sys.executable):
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--no-project", "--python", base, directory], check=True)
    subprocess.run([*uv, "pip", "install", "--python", directory, *requirements], check=True)
    return directory / "bin" / "python"


@pytest.fixture(scope="session")
def old_python(tmp_path_factory):
    """An environment with the tflite-runtime whose PReLU is wrong, on the last Python that it was built for."""
    if sys.platform != "linux":
        pytest.skip("tflite-runtime 2.14.0 has wheels only for Linux")
    return create_environment(tmp_path_factory.mktemp("old"), "tflite-runtime==2.14.0", "numpy<2", base="3.11")


@pytest.fixture(scope="session")
def litert_2_4(tmp_path_factory):
    return create_environment(tmp_path_factory.mktemp("litert"), "ai-edge-litert==2.4.1")
