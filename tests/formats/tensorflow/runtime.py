"""Run TensorFlow as the independent reference for the adapters."""

import tempfile
from pathlib import Path

from refkern.runtimes.allowances import get_allowances
from refkern.runtimes.drivers import tensorflow_driver
from tests.support import assert_model_matches


def run_tensorflow(content, feed, outputs):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.pb").write_bytes(content)
        return tensorflow_driver.run(f"{directory}/model.pb", feed, list(outputs), {"optimize": False})


def assert_each_op_matches(model, feed):
    """Verify every node against TensorFlow's tensors for the written model. Returns the number compared."""
    captured = run_tensorflow(model.format.write(model.file, model.graph), feed, model.graph.producers)
    assert set(model.graph.outputs) <= set(captured)
    return assert_model_matches(model, feed, captured, allowances=get_allowances("tensorflow"))
