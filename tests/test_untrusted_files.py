"""Files as users have them, and untrusted files."""

import contextlib
import gc
import io
import os
import shutil
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import refkern
from benchmarks.mutations import build_zip
from refkern import limits
from refkern.formats.onnx.builder import Constant, build_op_model
from refkern.formats.tensorflow import builder as tensorflow_builder
from refkern.formats.tensorflow.messages import GraphDef
from refkern.formats.tflite import builder, flatbuffer
from refkern.formats.tflite.writer import write
from refkern.io.atomic import open_atomic
from tests.support import FAILURES
from tests.support.cli import INPUT, MODEL, run_cli

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SAVED_MODEL = FAILURES / "where_as_mul" / "saved_model"
PLACEHOLDERS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 24\n",
    "web page": b"\xef\xbb\xbf\n<!DOCTYPE html>\n<html><title>Sign in</title></html>",
}


def write_model_with_external_data(path):
    """Write x0 + X, with X in a file beside the model, and return that file."""
    data = path.with_name("weights.bin")
    data.write_bytes(X.tobytes())
    if path.suffix == ".onnx":
        proto, _ = build_op_model("Add", [X, Constant(X)])
        onnx.external_data_helper.set_external_data(proto.graph.initializer[0], data.name)
        proto.graph.initializer[0].ClearField("raw_data")
        path.write_bytes(proto.SerializeToString())
    else:
        graph, _ = builder.build_op_model(
            "ADD", [builder.make_input(X), builder.make_constant(X)], [builder.make_output(np.float32)]
        )
        model = flatbuffer.decode(memoryview(write(graph)))
        model["external_buffer_groups"] = [{"name": data.name}]
        model["external_buffers"] = [{"id": 1, "length": X.nbytes}]
        model["subgraphs"][0]["tensors"][1] |= {"buffer": 0, "external_buffer": 1}
        path.write_bytes(flatbuffer.encode(model, 1024))
    np.testing.assert_equal(refkern.load(path).run(X), {"y0": 2 * X})
    return data


@pytest.fixture(params=["model.onnx", "model.tflite"])
def external_data_paths(request, tmp_path):
    (tmp_path / "directory").mkdir()
    return (model := tmp_path / "directory" / request.param), write_model_with_external_data(model)


@pytest.mark.parametrize("description", PLACEHOLDERS)
def test_download_placeholder_is_identified_in_every_file_role(description, external_data_paths):
    model, data = external_data_paths
    data.write_bytes(PLACEHOLDERS[description])
    for attempt in (
        lambda: refkern.load(model),
        lambda: refkern.load(data),
        lambda: refkern.run(MODEL, data),
        lambda: refkern.check(MODEL, INPUT, against=data),
    ):
        with pytest.raises(refkern.RefkernError, match=f"weights.bin'? is a {description}"):
            attempt()


@pytest.mark.parametrize("name", ["variables.index", "variables.data-00000-of-00001"])
def test_saved_model_variables_are_validated_as_external_data(name, tmp_path):
    directory = shutil.copytree(SAVED_MODEL, tmp_path / "saved")
    (file := directory / "variables" / name).write_bytes(PLACEHOLDERS["Git LFS pointer"])
    with pytest.raises(refkern.RefkernError, match="Git LFS pointer"):
        refkern.load(directory)
    file.unlink()
    with pytest.raises(refkern.RefkernError, match=f"{name}' is missing"):
        refkern.load(directory)
    file.symlink_to(SAVED_MODEL / "variables" / name)
    with pytest.raises(refkern.RefkernError, match="outside the model's directory"):
        refkern.load(directory)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("page", ["<!--\nsaved from -->", "<script>é</script>", "<HTML lang=de>"])
def test_html_placeholder_is_detected_in_any_encoding(page, encoding):
    with pytest.raises(refkern.RefkernError, match="web page"):
        refkern.load(page.encode(encoding))


@pytest.mark.parametrize(
    ("names", "padding", "model"),
    [
        (["a/fingerprint.pb", "a/saved_model.pb"], 0, "a/saved_model.pb"),
        (["config.json", "metadata.json", "model.onnx"], 0, "model.onnx"),
        (["hand.tflite"], 2, "hand.tflite"),
        (["detector"], 0, "the model in it"),
    ],
)
def test_archive_is_identified_by_its_members(names, padding, model):
    with pytest.raises(refkern.RefkernError, match=f"Unpack it and give {model}"):
        refkern.load(bytes(padding) + build_zip(dict.fromkeys(names, b"")))


def test_output_in_saved_model_directory_can_be_replaced(tmp_path):
    directory = shutil.copytree(SAVED_MODEL, tmp_path / "saved")
    (directory / "out.npz").touch()
    assert list(refkern.run(directory, output=directory / "out.npz").outputs) == list(np.load(directory / "out.npz"))


@pytest.mark.parametrize(
    "text", ["Entry not found", "Fichier non trouvé", '{"error": "Invalid credentials"}', '\nnode {\n  name: "x"\n}']
)
def test_text_is_quoted(text):
    with pytest.raises(refkern.RefkernError, match=f"is text.*{text.split()[-1]}"):
        refkern.load(text.encode())


def test_graph_with_pickle_like_header_loads():
    proto = GraphDef()
    node = proto.node.add(name="x", op="Placeholder")
    node.attr["dtype"].type = 1
    while node.ByteSize() < 256:
        node.name += "x"
    assert proto.SerializeToString().startswith(b"\n\x80\x02")
    assert refkern.load(proto).format.name == "tensorflow"


@pytest.mark.parametrize("suffix", [".tflite", ".onnx", ".pb"])
def test_truncated_model_is_reported(suffix):
    content = MODEL.with_suffix(suffix).read_bytes()
    for length in *range(1, 40), *range(40, len(content) - 40, 37):
        if suffix == ".pb" and length in find_node_end_offsets(content):
            continue  # That is a whole graph with fewer nodes.
        with pytest.raises(refkern.RefkernError, match="truncated"):
            refkern.load(content[:length])


def find_node_end_offsets(content):
    return np.cumsum([GraphDef(node=[node]).ByteSize() for node in GraphDef.FromString(content).node])


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_truncated_input_is_reported(save, tmp_path):
    save(file := io.BytesIO(), X)
    model = refkern.load(build_op_model("Neg", [X])[0])
    for length in range(1, file.tell()):
        (tmp_path / "x").write_bytes(file.getvalue()[:length])
        with pytest.raises(refkern.RefkernError, match="truncated"):
            model.run(tmp_path / "x")


def test_zip_archive_is_rejected_as_input(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.write(INPUT, "input.npz")
    with pytest.raises(refkern.RefkernError, match="Unpack it"):
        refkern.run(MODEL, tmp_path / "x.npz")


def test_npz_decompression_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("REFKERN_MAX_ELEMENTS", "100000")
    np.savez_compressed(tmp_path / "x.npz", *[np.zeros(90_000, np.float32)] * 3)
    with pytest.raises(refkern.RefkernError, match=r"unpacks to.*REFKERN_MAX_ELEMENTS"):
        refkern.run(MODEL, tmp_path / "x.npz")


def test_symlink_cannot_escape_model_directory(external_data_paths, tmp_path):
    model, data = external_data_paths
    data.symlink_to(data.rename(tmp_path / "private"))
    with pytest.raises(refkern.RefkernError, match="outside the model's directory"):
        refkern.load(model)


def test_no_output_replaces_external_data(external_data_paths):
    model, data = external_data_paths
    with pytest.raises(refkern.RefkernError, match="not be overwritten"):
        refkern.run(model, output=data)
    assert "not be overwritten" in run_cli("run", model, "--html", data).stderr
    assert data.read_bytes() == X.tobytes()


def test_no_output_directory_replaces_an_input(tmp_path):
    for source, name in (MODEL, "model.tflite"), (INPUT, "input.npz"):
        shutil.copy(source, tmp_path / name)
    for model, inputs in (tmp_path / "model.tflite", INPUT), (MODEL, tmp_path / "input.npz"):
        with pytest.raises(refkern.RefkernError, match="not be overwritten"):
            refkern.extract(model, inputs, op=0, output=tmp_path)
    tensors = refkern.load(MODEL).run(INPUT, keep_all=True)
    np.savez(capture := tmp_path / "expected.npz", **{name: x + 1 for name, x in tensors.items()})
    with pytest.raises(refkern.RefkernError, match="not be overwritten"):
        refkern.check(MODEL, INPUT, against=capture, repro=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["expected.npz", "input.npz", "model.tflite"]


@pytest.mark.parametrize("given", ["", "saved_model.pb"])
def test_no_output_replaces_part_of_a_saved_model(given, tmp_path):
    directory = shutil.copytree(SAVED_MODEL, tmp_path / "saved")
    with pytest.raises(refkern.RefkernError, match="not be overwritten"):
        refkern.run(directory / given, output=directory / "variables" / "variables.index")


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "out.npz").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_bytes()) == (["out.npz"], b"old")


def test_an_output_does_not_replace_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(refkern.RefkernError, match="device"):
        refkern.run(MODEL, output=tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("op", ["Add", "Max", "Less", "MatMul"])
def test_oversized_result_of_small_operands_is_refused(op):
    column = np.ones((1 << 18, 1), np.float32)
    proto, feed = build_op_model(op, [column, column.T])
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ELEMENTS"):
        refkern.load(proto).run(feed)


@pytest.mark.parametrize("heads", [1, 1 << 10])
def test_oversized_attention_scores_are_refused(heads):
    x = np.ones((1, heads, (1 << 21) // heads, 1), np.float32)
    proto, feed = build_op_model("Attention", [x, x, x], opset=23)
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ELEMENTS"):
        refkern.load(proto).run(feed)


def test_scales_cannot_broadcast_a_product():
    one, zero, scales = np.ones((1, 1), np.uint8), np.zeros((), np.uint8), np.ones(1 << 18, np.float32)
    proto, feed = build_op_model("QLinearMatMul", [one, scales, zero, one, scales, zero, scales[:1], zero])
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ELEMENTS"):
        refkern.load(proto).run(feed)


def test_oversized_linear_attention_state_is_refused():
    x = np.ones((1, 1, 1 << 18), np.float32)
    options = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}
    proto, feed = build_op_model("LinearAttention", [x, x, x], opset=29, results=2, **options)
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ELEMENTS"):
        refkern.load(proto).run(feed)


def test_roi_requires_five_values():
    operands = [np.ones((1, 1, 2, 2), np.float32), np.zeros((1, 5, 3), np.float32)]
    proto, feed = build_op_model("MaxRoiPool", operands, pooled_shape=[1, 1])
    with pytest.raises(refkern.RefkernError, match=r"rois of shape \[R, 5\]"):
        refkern.load(proto).run(feed)


def test_error_omits_contents_of_invalid_paddings():
    operands = np.ones((1, 2, 2, 1), np.float32), np.int32([1, 1]), np.zeros((1000, 3), np.int32)
    graph, feed = builder.build_op_model(
        "SPACE_TO_BATCH_ND", list(map(builder.make_input, operands)), [builder.make_output(np.float32)]
    )
    with pytest.raises(refkern.RefkernError, match=r"int32\[1000, 3\], do not fit"):
        refkern.load(write(graph)).run(feed)


def test_string_seed_is_rejected():
    graph, feed = tensorflow_builder.build_op_model("StatelessRandomNormal", [np.int32([2]), np.int32([1, 2])])
    (shape, sizes), (seed, _) = feed.items()
    model = refkern.load(graph)
    model.graph.tensors[seed].dtype = np.dtype(object)
    with pytest.raises(refkern.RefkernError, match="at most 16 integers"):
        model.run({shape: sizes, seed: np.array([b"a", b"b"], object)})


def test_sparse_lookup_does_not_broadcast_weights_over_ids():
    ids, weights = np.zeros(1 << 20, np.int32), np.ones((1 << 20, 1), np.float32)
    operands = ids, np.zeros((1 << 20, 2), np.int32), np.int32([1, 1]), weights, np.ones((1, 6), np.float32)
    graph, feed = builder.build_op_model(
        "EMBEDDING_LOOKUP_SPARSE", list(map(builder.make_input, operands)), [builder.make_output(np.float32)]
    )
    with pytest.raises(refkern.RefkernError, match="one weight per id"):
        refkern.load(write(graph)).run(feed)


def test_size_limit_applies_on_later_runs():
    row = np.ones((1, 1 << 20), np.float32)
    model = refkern.load(build_op_model("Add", [row, row])[0])
    model.graph.tensors["x0"].shape = None
    model.run([row, row])
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ELEMENTS"):
        model.run([row.T, row])


def test_non_broadcasting_op_accepts_broadcastable_operands(monkeypatch):
    monkeypatch.setenv("REFKERN_MAX_ELEMENTS", str(1 << 21))
    proto, feed = build_op_model("Conv", [np.ones((1, 64, 64, 64), np.float32), np.ones((64, 64, 1, 1), np.float32)])
    np.testing.assert_equal(refkern.load(proto).run(feed)["y0"], np.full((1, 64, 64, 64), 64))


def test_a_tensor_that_doubles_is_stopped(monkeypatch):
    monkeypatch.setenv("REFKERN_MAX_ELEMENTS", str(1 << 21))
    proto, feed = build_op_model("Identity", [X])
    proto.graph.node.extend(helper.make_node("Concat", [f"y{i}"] * 2, [f"y{i + 1}"], axis=0) for i in range(24))
    proto.graph.output[0].name = "y24"
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ELEMENTS"):
        refkern.load(proto).run(feed)


@pytest.mark.parametrize("op", ["Neg", "Expand", "Identity"])
def test_many_large_tensors_are_refused_but_views_and_dead_ones_do_not_count(op, monkeypatch):
    gc.collect()
    monkeypatch.setenv("REFKERN_MAX_BYTES", str(limits._live_tensors.total + 10_000_000))
    x, names = np.ones(250_000, np.float32), [f"y{i}" for i in range(40)]
    proto, feed = build_op_model(op, [x[:1].copy(), np.array(x.shape)] if op == "Expand" else [x])
    proto.graph.node.extend(helper.make_node(op, proto.graph.node[0].input, [name]) for name in names[1:])
    refkern.load(proto).run(feed)
    proto.graph.output.extend(map(helper.make_empty_tensor_value_info, names[1:]))
    refusal = pytest.raises(refkern.RefkernError, match="REFKERN_MAX_BYTES")
    with contextlib.nullcontext() if op == "Identity" else refusal:
        refkern.load(proto).run(feed)


def test_many_sparse_constants_count_at_their_dense_size(monkeypatch):
    gc.collect()
    monkeypatch.setenv("REFKERN_MAX_BYTES", str(limits._live_tensors.total + 10_000_000))
    proto, _ = build_op_model("Identity", [X])
    place = helper.make_tensor("", TensorProto.INT64, [1], [0])
    for i in range(40):
        value = helper.make_tensor(f"w{i}", TensorProto.FLOAT, [1], [1.0])
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(value, place, [250_000]))
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_BYTES"):
        refkern.load(proto)


def test_unknown_activation_is_refused_before_oversized_broadcast():
    column, row = (builder.make_input(np.zeros(shape, np.float32)) for shape in ((1 << 20, 1), (1, 1 << 20)))
    graph, feed = builder.build_op_model(
        "ADD", [column, row], [builder.make_output(np.float32)], fused_activation_function="TANH"
    )
    with pytest.raises(refkern.RefkernError, match="fused activation TANH is not implemented"):
        refkern.load(write(graph)).run(feed)


def test_string_operand_is_refused_before_oversized_broadcast():
    column, row = np.zeros((1 << 20, 1), np.float32), np.zeros((1, 1 << 20), np.float32)
    content, _ = tensorflow_builder.build_op_model("Maximum", [column, row])
    graph = GraphDef.FromString(content)
    graph.node[1].attr["dtype"].type = 7  # DT_STRING
    with pytest.raises(refkern.RefkernError, match="not supported between"):
        refkern.load(graph.SerializeToString()).run([column, np.full(row.shape, "a", object)])


@pytest.mark.parametrize(("stacked", "limit"), [([], "ITERATIONS"), (["x"], "ELEMENTS")])
def test_an_endless_loop_with_an_empty_body_is_stopped(stacked, limit, monkeypatch):
    monkeypatch.setenv("REFKERN_MAX_ELEMENTS", str(1 << 21))
    monkeypatch.setenv("REFKERN_MAX_ITERATIONS", "1000")
    inputs, outputs = ([*map(helper.make_empty_tensor_value_info, names)] for names in ("icx", ["c", "x", *stacked]))
    body = helper.make_graph([], "body", inputs, outputs)
    proto, feed = build_op_model("Loop", [None, np.array(True), np.ones(10_000)], body=body, results=1 + len(stacked))
    with pytest.raises(refkern.RefkernError, match=f"REFKERN_MAX_{limit}"):
        refkern.load(proto).run(feed)


def test_functions_that_each_call_the_next_twice_are_stopped(monkeypatch):
    monkeypatch.setenv("REFKERN_MAX_ITERATIONS", "100")
    proto, feed = build_op_model("f0", [X], domain="own", opset=1)
    for level in range(30):
        op, domain = (f"f{level + 1}", "own") if level < 29 else ("Neg", "")
        body = [helper.make_node(op, [x], [y], domain=domain) for x, y in ("xt", "ty")]
        proto.functions.append(helper.make_function("own", f"f{level}", ["x"], ["y"], body, proto.opset_import))
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ITERATIONS"):
        refkern.run(proto, feed)


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max", "Min"])
def test_incompatible_shapes_are_refused_before_first_pair_is_combined(op):
    model, feed = build_op_model(op, [np.zeros(shape, np.float32) for shape in [(300_000, 1), (1, 300_000), (3,)]])
    with pytest.raises(refkern.RefkernError, match="cannot be broadcast"):
        refkern.load(model).run(feed)
