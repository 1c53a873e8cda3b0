"""Reading and writing .onnx files."""

import contextlib

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model
from refkern.formats.onnx.writer import write, write_to
from refkern.io import model_files
from refkern.ir.source_location import SourceLocation
from tests.support import DataGenerator
from tests.support.onnx_runtimes import run_onnxruntime

WEIGHTS = DataGenerator().floats(40, 30)
TYPES = [bool, np.int64, np.float16, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
TYPES += [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e2m3fn]


def build_constant_model(values):
    return build_op_model("Identity", [Constant(values)], opset=25)[0]


def load_constant(source):
    return refkern.load(source).graph.constants["x0"]


def save_with_external_data(proto, path, location="weights.bin"):
    onnx.save(proto, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def set_external_location(path, location):
    proto = onnx.load(path, load_external_data=False)
    next(e for e in proto.graph.initializer[0].external_data if e.key == "location").value = location
    path.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_is_read_and_written(dtype, shape, tmp_path):
    values = DataGenerator().between(0, 3, *shape, dtype=np.int8).astype(np.float32).astype(dtype)
    (tmp_path / "embedded.onnx").write_bytes(build_constant_model(values).SerializeToString())
    for source in (
        build_constant_model(values),
        tmp_path / "embedded.onnx",
        save_with_external_data(build_constant_model(values), tmp_path / "external.onnx"),
    ):
        model = refkern.load(source)
        written = numpy_helper.to_array(onnx.load_from_string(write(model.file, model.graph)).graph.initializer[0])
        for actual in model.graph.constants["x0"], written:
            assert (actual.dtype, actual.shape, actual.tobytes()) == (values.dtype, shape, values.tobytes())


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("as_initializer", [True, False])
def test_sparse_tensors_become_dense(indices, as_initializer):
    proto, feed = build_op_model("Add", [np.zeros((2, 3), np.float32)] * 2)
    values = numpy_helper.from_array(np.float32([7, 8]), "x1")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    del proto.graph.input[1], feed["x1"]
    if as_initializer:
        proto.graph.sparse_initializer.append(sparse)
    else:
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["x1"], sparse_value=sparse))
    model = refkern.load(proto)
    for result in model.run(feed)["y0"], run_onnxruntime(write(model.file, model.graph), feed)[0]:
        np.testing.assert_array_equal(result, [[0, 7, 0], [0, 0, 8]])


def test_large_model_is_written_with_external_data_and_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "MIN_MAPPED_BYTES", 1000)
    model, path = refkern.load(build_constant_model(WEIGHTS)), tmp_path / "model.onnx"
    for _ in range(2):  # The second time, overwriting the file that the weights are mapped from.
        write_to(model.file, model.graph, path, max_bytes=1000)
        assert path.stat().st_size < 1000
        np.testing.assert_array_equal(run_onnxruntime(path, {})[0], WEIGHTS)
        model = refkern.load(path)
    base = model.graph.constants["x0"]
    while not isinstance(base, np.memmap):
        base = base.base
    assert base.filename.name == "model.onnx.data"


def test_a_hugging_face_snapshot_loads(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    save_with_external_data(build_constant_model(WEIGHTS), snapshot / "model.onnx")
    for blob, name in enumerate(["model.onnx", "weights.bin"]):
        (snapshot / name).rename(blobs / str(blob))
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    np.testing.assert_array_equal(load_constant(snapshot / "model.onnx"), WEIGHTS)


@pytest.mark.parametrize("location", ["../weights.bin", "{outside}", "link.bin"])
def test_external_data_outside_model_directory_is_rejected(location, tmp_path):
    (directory := tmp_path / "model").mkdir()
    path = save_with_external_data(build_constant_model(WEIGHTS), directory / "model.onnx")
    outside = (directory / "weights.bin").rename(tmp_path / "weights.bin")
    (directory / "link.bin").symlink_to(outside)
    set_external_location(path, location.format(outside=outside))
    with pytest.raises(refkern.RefkernError, match="outside the model's directory"):
        refkern.load(path)


def test_unusable_external_data_is_explained(tmp_path):
    path = save_with_external_data(build_constant_model(WEIGHTS), tmp_path / "model.onnx")
    with pytest.raises(refkern.RefkernError, match="Load the model by its path"):
        refkern.load(path.read_bytes())
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(refkern.RefkernError, match=r"'weights\.bin' is truncated"):
        refkern.load(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(refkern.RefkernError, match=r"'weights\.bin' is missing"):
        refkern.load(path)


def test_every_truncation_is_rejected():
    content = build_constant_model(WEIGHTS[0]).SerializeToString()
    for length in range(len(content)):
        with pytest.raises(refkern.RefkernError):
            refkern.load(content[:length])


@pytest.mark.parametrize("dims", [[-1, 30], [40, 31], [2**40, 2**40], [0, 2**40]])
def test_shape_that_mismatches_data_size_is_rejected(dims):
    proto = build_constant_model(WEIGHTS)
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(refkern.RefkernError):
        refkern.load(proto)


def test_bit_flip_gives_result_or_refkern_error():
    proto, feed = build_op_model("Conv", [WEIGHTS[None, :1, :6], Constant(WEIGHTS[None, :1, :2])], pads=[1, 1])
    content, success_count = proto.SerializeToString(), 0
    for offset in range(len(content)):
        for bit_mask in 0x01, 0x80:
            corrupted = bytearray(content)
            corrupted[offset] ^= bit_mask
            with contextlib.suppress(refkern.RefkernError):
                success_count += len(refkern.load(corrupted).run(feed))
    assert 0 < success_count < len(content)


def test_node_location_is_read_from_pytorch_metadata():
    proto = build_constant_model(WEIGHTS)
    assert refkern.load(proto).graph.nodes[0].location is None
    properties = {
        "pkg.torch.onnx.name_scopes": "['', 'blocks.0', 'blocks.0.mlp', 'clone']",
        "pkg.torch.onnx.stack_trace": 'File "model.py", line 42, in forward\n    return x.clone()',
    }
    helper.set_metadata_props(proto.graph.node[0], properties)
    assert refkern.load(proto).graph.nodes[0].location == SourceLocation("blocks.0.mlp", "model.py", 42)
