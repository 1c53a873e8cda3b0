"""`extract --format c`: gcc compiles the headers, and C kernels reproduce their expected outputs."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import refkern
from refkern.errors import RefkernError
from refkern.formats.onnx.builder import build_op_model
from tests.support.cli import run_cli
from tests.support.golden_vectors import VECTORS, get_model_path, read_arrays

KERNELS = Path(__file__).parent / "c"


def compile_and_run(directory, source):
    """The standard output of a C program that includes headers from `directory`."""
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{directory}", f"-I{KERNELS}"]
    command = ["gcc", *flags, "-x", "c", "-", "-o", directory / "program"]
    compilation = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compilation.returncode == 0, compilation.stderr
    return subprocess.run([directory / "program"], capture_output=True, check=True).stdout


def dump_bytes(directory, *expressions):
    writes = "".join(f"fwrite({expression}, sizeof {expression}, 1, stdout);" for expression in expressions)
    return compile_and_run(directory, f'#include <stdio.h>\n#include "op0.h"\nint main(void) {{ {writes} }}\n')


def extract_vector(name, output):
    return refkern.extract(get_model_path(name), read_arrays(name, "input"), op=0, output=output, format="c")


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        *((f"tflite/conv_2d_int8_{variant}", "conv.c") for variant in ("per_tensor", "relu", "relu6", "ties")),
        ("tflite/add_int8", "add.c"),
    ],
)
def test_a_c_kernel_reproduces_the_expected_output(name, kernel, tmp_path):
    extract_vector(name, tmp_path)
    expected = read_arrays(name, "expected")["y0"]
    assert compile_and_run(tmp_path, (KERNELS / kernel).read_text()) == b"0 of %d" % expected.size
    assert dump_bytes(tmp_path, "op0_output0") == expected.tobytes()


def test_onnx_multipliers_come_from_the_scale_operands(tmp_path):
    extract_vector("onnx/qlinearconv_int8_ties", tmp_path)
    actual = np.frombuffer(dump_bytes(tmp_path, "op0_multiplier", "op0_shift", "op0_padding_after"), np.int32)
    assert actual.tolist() == [2**30] * 10 + [-1, -2] * 5 + [1, 2]  # 1/4 and 1/8


def test_the_headers_of_all_golden_vectors_compile_together(tmp_path):
    refused = []
    for name in VECTORS:
        try:
            extract_vector(name, tmp_path / f"{name.replace('/', '_')}.h")
        except RefkernError as error:
            assert "A C header cannot hold" in str(error)
            refused.append(VECTORS[name]["family"])
    assert len(refused) < len(VECTORS) / 8 and not {"core", "layers", "ties"} & set(refused)
    includes = "".join(f'#include "{path.name}"\n' for path in tmp_path.glob("*.h"))
    compile_and_run(tmp_path, includes + "int main(void) { return 0; }\n")


@pytest.mark.parametrize(
    "x",
    [
        np.float32([np.nan, np.inf, -np.inf, -0.0, 1e-45, 3.4028235e38, 1e10, 1, 0.1]),
        np.float64([np.nan, -np.inf, -0.0, 5e-324, 1.7976931348623157e308, 1e22, 0.1]),
        np.int64([-(2**63), 2**63 - 1]),
        np.int32([-(2**31), 2**31 - 1]),
        np.uint64([2**64 - 1, 0]),
        np.array([True, False]),
        np.array(3, np.int8),
    ],
    ids=lambda x: x.dtype.name,
)
def test_extreme_values_keep_their_bits(x, tmp_path):
    refkern.extract(*build_op_model("Identity", [x]), op=0, output=tmp_path, format="c")
    assert dump_bytes(tmp_path, "op0_output0") == x.tobytes()


def test_an_empty_tensor_has_size_zero(tmp_path):
    refkern.extract(*build_op_model("Relu", [np.zeros((0, 3), np.float32)]), op=0, output=tmp_path, format="c")
    assert compile_and_run(tmp_path, '#include "op0.h"\nint main(void) { return OP0_OUTPUT0_SIZE; }\n') == b""


def test_names_from_the_model_stay_text(tmp_path):
    name = '*/ "; \n#error injected\n ??/ \\ %s é\x017 /*'
    model, feed = build_op_model("Neg", [np.float32([1])])
    model.graph.node[0].name = name
    model.graph.node[0].output[0] = model.graph.output[0].name = "y" * 5000
    refkern.extract(model, feed, op=0, output=tmp_path, format="c")
    assert dump_bytes(tmp_path, "OP0_NAME") == name.encode() + b"\0"


def test_only_an_unmodified_header_is_replaced(tmp_path):
    path = tmp_path / "layer.h"
    extract_vector("tflite/add_int8", path)
    extract_vector("tflite/mul_int8", path)
    generated = path.read_text()
    assert '#define LAYER_OP "MUL"' in generated
    for text in "int user_code;\n", "// Edited\n" + generated, generated + "// Edited\n":
        path.write_text(text)
        with pytest.raises(RefkernError, match="will not be overwritten"):
            extract_vector("tflite/add_int8", path)
        assert path.read_text() == text


def test_each_selected_op_gets_a_header(tmp_path):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { t = Neg(x) y = Relu(t) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    process = run_cli("extract", path, "--op", "0..1", "--format", "c", "-o", tmp_path / "headers", "--json")
    assert [Path(header).name for header in json.loads(process.stdout)["headers"]] == ["op0.h", "op1.h"]
    with pytest.raises(RefkernError, match="selects 2 ops"):
        refkern.extract(path, op="0..1", output=tmp_path / "one.h", format="c")
