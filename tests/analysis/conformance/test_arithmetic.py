"""`conform` on a runtime that multiplies in TF32."""

import refkern

DRIVER = """
import numpy as np, onnx
from onnx import numpy_helper

FORMATS = ["onnx"]

def version():
    return "tf32"

def run(model_path, inputs, outputs, options):
    graph = onnx.load(model_path).graph
    values = {x.name: numpy_helper.to_array(x) for x in graph.initializer} | inputs
    a, b = (values[name] for name in graph.node[0].input)
    if a.dtype != np.float32:
        raise ValueError("float32 only")
    a, b = (((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for x in (a, b))  # 10 mantissa bits.
    return {outputs[0]: np.asarray(a @ b)}
"""


def test_tf32_products_pass_only_if_declared(tmp_path):
    (driver := tmp_path / "tf32.py").write_text(DRIVER)
    assert refkern.conform(driver=driver, op="MatMul").exit_code == 1
    assert refkern.conform(driver=driver, op="MatMul", arithmetic="tf32").exit_code == 0
