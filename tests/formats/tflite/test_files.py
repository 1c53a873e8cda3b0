"""Reading and writing .tflite files: unusual tensors, external weights, and corruption."""

import contextlib
import runpy
import struct
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as official

import refkern
from refkern.formats.tflite import flatbuffer, schema
from refkern.formats.tflite.builder import build_op_model, make_constant, make_input, make_output, make_quantization
from refkern.formats.tflite.format import FORMAT
from refkern.formats.tflite.metadata import get_tensor_metadata
from refkern.formats.tflite.writer import write
from refkern.inputs.generation import generate_inputs
from refkern.ir.graph import Node
from tests.support import ROOT, SHARED, DataGenerator, gather_cases, needs_shared
from tests.support.tflite_graphs import build_graph
from tests.support.tflite_runtimes import run_on_runtime

MODELS = sorted((SHARED / "models/tflite").glob("*.tflite"))
X, W = np.float32([1, 2, 3]), np.float32([10, 20, 30])
SUM = build_op_model("ADD", [make_input(X), make_constant(W)], [make_output(np.float32, shape=(3,))])[0]


def write_with_edit(graph, edit):
    """The graph's file, after `edit` has changed its tables."""
    model = flatbuffer.decode(memoryview(write(graph)))
    edit(model)
    return bytes(flatbuffer.encode(model, 1024))


@needs_shared
def test_every_op_of_litert_is_registered():
    assert set((SHARED / "litert_builtin_ops.txt").read_text().split()) <= {adapter.op for adapter in FORMAT.registry}


@needs_shared
@pytest.mark.parametrize("path", [path for path in MODELS if "person_detect" not in path.name], ids=lambda p: p.stem)
def test_rewritten_model_gives_equal_outputs_in_litert(path):
    graph = refkern.load(path).graph
    inputs = list(generate_inputs(graph).values())
    np.testing.assert_equal(
        run_on_runtime("litert", write(graph), inputs), run_on_runtime("litert", path.read_bytes(), inputs)
    )


def test_generated_schema_matches_the_installed_bindings():
    generator = runpy.run_path(str(ROOT / "tools" / "generate_tflite_schema.py"))
    assert generator["OUTPUT_PATH"].read_text() == generator["generate_source"]()


def test_options_have_the_fields_that_litert_has():
    for table in [
        name for union in ("Options", "Options2") for name in schema.UNIONS[union].values() if name != "NONE"
    ]:
        expected = {name.lower() for name in vars(getattr(official, f"{table}T")())}
        assert {field.name.replace("_", "") for field in schema.get_fields(table).values()} == expected, table


@pytest.mark.parametrize(
    ("values", "packed", "stored"),
    [
        (np.int8([1, -2, -8]), "int4", b"\xe1\x08"),
        (np.uint8([15, 1]), "uint4", b"\x1f"),
        (np.int8([1, -1, -2, 0, 1]), "int2", b"\x2d\x01"),
        (np.array([1.0, -2.0], ml_dtypes.bfloat16), None, b"\x80\x3f\x00\xc0"),
        (np.array([b"ab", b"", b"\0"], object), None, struct.pack("<5i", 3, 20, 22, 22, 23) + b"ab\0"),
    ],
)
def test_values_are_encoded_as_the_schema_specifies(values, packed, stored):
    content = write(build_op_model("DENSIFY", [make_constant(values, packed=packed)], [make_output(values.dtype)])[0])
    assert official.Model.GetRootAs(content).Buffers(1).DataAsNumpy().tobytes() == stored
    tensor = refkern.load(content).graph.tensors["x0"]
    assert (tensor.data.tolist(), tensor.dtype, get_tensor_metadata(tensor).packed_type) == (
        values.tolist(),
        values.dtype,
        packed,
    )


def test_blockwise_scales_survive_a_round_trip():
    blocks = make_quantization([[0.5, 2], [1, 4]], [[0, 1], [0, 0]], axis=1, block_size=2)
    graph = build_op_model(
        "DENSIFY", [make_constant(np.ones((2, 4), np.int8), blocks, packed="int4")], [make_output(np.int8)]
    )[0]
    tensor = refkern.load(write(graph)).graph.tensors["x0"]
    assert tensor.quantization.dequantize(tensor.data).tolist() == [[0.5, 0.5, 0, 0], [1, 1, 4, 4]]


def test_weights_past_the_flatbuffer_are_mapped(tmp_path):
    content = write(SUM, inline_limit=0)
    assert content.endswith(W.tobytes())
    np.testing.assert_equal(run_on_runtime("litert-ref", content, [X]), [X + W])
    (path := tmp_path / "model.tflite").write_bytes(content)
    model = refkern.load(path)
    assert not model.graph.tensors["x1"].data.flags.owndata
    np.testing.assert_equal(model.run(X), {"y0": X + W})
    with pytest.raises(refkern.RefkernError, match="truncated"):
        refkern.load(content[:-1])


def test_weights_may_lie_beyond_4_gb(tmp_path):
    buffer = {"offset": 5 << 30, "size": W.nbytes}
    with (tmp_path / "model.tflite").open("wb") as file:
        file.write(write_with_edit(SUM, lambda model: model.update(buffers=[{}, buffer])))
        file.seek(buffer["offset"])  # The gap is sparse on disk.
        file.write(W.tobytes())
    np.testing.assert_equal(refkern.load(tmp_path / "model.tflite").run(X), {"y0": X + W})


@pytest.mark.parametrize(
    ("name", "message"),
    [("weights.bin", None), ("lost.bin", "is missing"), ("../weights.bin", "outside the model's directory")],
)
def test_external_weights(tmp_path, name, message):
    def move_weights(model):
        model["external_buffer_groups"] = [{"name": name}]
        model["external_buffers"] = [{"id": 7, "offset": 3, "length": W.nbytes}]
        model["subgraphs"][0]["tensors"][1] |= {"buffer": 0, "external_buffer": 7}

    (tmp_path / "weights.bin").write_bytes(b"gap" + W.tobytes())
    (tmp_path / "model.tflite").write_bytes(write_with_edit(SUM, move_weights))
    with pytest.raises(refkern.RefkernError, match=message) if message else contextlib.nullcontext():
        np.testing.assert_equal(refkern.load(tmp_path / "model.tflite").run(X), {"y0": X + W})


def test_unknown_version_type_or_op_is_an_error_that_names_the_node():
    newer = replace(SUM, nodes=[replace(SUM.nodes[0], version=7)])
    with pytest.raises(refkern.RefkernError, match=r"op 0 ADD.*version 7 is not implemented"):
        refkern.load(write(newer)).run(X)
    with pytest.raises(refkern.RefkernError, match=r"op 0 ADD.*'x1' has type number 99"):
        refkern.load(write_with_edit(SUM, lambda model: model["subgraphs"][0]["tensors"][1].update(type=99))).run(X)
    with pytest.raises(refkern.RefkernError, match=r"op 0 BUILTIN_999.*not implemented"):
        refkern.load(write_with_edit(SUM, lambda model: model["operator_codes"][0].update(builtin_code=999))).run(X)


def test_infinite_recursion_of_subgraph_zero_is_an_error():
    graph = build_graph("x", [], "y", x=(bool, (1,)), y=(bool, (1,)))
    graph.nodes.append(Node(0, "IF", "y", ("x", "x"), ("y",), {"then_subgraph": graph, "else_subgraph": graph}))
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_NESTING"):
        refkern.load(write(graph)).run(np.array([True]))


def test_shared_tables_cannot_exceed_the_decoding_budget(monkeypatch):
    encode_table, written = flatbuffer._encode_table, {}

    def encode_table_once(builder, name, record):
        return written.get(id(record)) or written.setdefault(id(record), encode_table(builder, name, record))

    monkeypatch.setattr(flatbuffer, "_encode_table", encode_table_once)
    content = bytes(flatbuffer.encode({"subgraphs": [{"tensors": [{"type": 1}] * 9999}] * 9999}, 1024))
    with pytest.raises(refkern.RefkernError, match="more than it holds"):
        refkern.load(content)


@pytest.mark.parametrize("op", ["WHILE", "DENSIFY", "HASHTABLE_LOOKUP", "EMBEDDING_LOOKUP"])
def test_corrupted_file_loads_or_raises_refkern_error(op):
    case = [
        case for case in gather_cases("tests.formats.tflite.cases").values() if case.op == op and not case.rejected
    ][-1]
    content, data, error_count = write(build_op_model(op, *case.arguments, **case.options)[0]), DataGenerator(), 0
    for _ in range(300):
        corrupted = np.frombuffer(content, np.uint8).copy()
        corrupted[data.between(8, len(content) - 1, 3, dtype=int)] = data.quantized(3, dtype=np.uint8)
        try:
            refkern.load(corrupted.tobytes())
        except refkern.RefkernError:
            error_count += 1
    assert error_count > 30
