"""A small valid file for each parser of inputs, containers and captures, and the call that parses it."""

import functools
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

import refkern
from benchmarks.mutations import Sample, build_zip
from refkern.formats.tflite.normalization import read_normalizations
from refkern.inputs.binding import bind_inputs
from refkern.inputs.samples import open_samples
from refkern.ir.graph import Graph, Shape, Tensor
from refkern.runtimes.pytorch.archive import is_pt2_file, read_pt2_file

MODEL = Path(__file__).parent.parent / "tests" / "failures" / "missing_input" / "healthy.tflite"
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3) / 8


def build_parser_samples() -> list[Sample]:
    import onnx
    import safetensors.numpy
    import soundfile
    from PIL import Image

    tables = {
        "x.csv": b"a,b,c\r\n1.5,-2,3e-1\r\n4,5,6\r\n",
        "x.tsv": ',0,1,2\n0,"1,5",2,3\n1,4,5,6\n'.encode("utf-16"),
        "x.json": json.dumps({"x": TABLE.tolist()}).encode(),
        "x.npy": _capture_bytes(lambda file: np.save(file, TABLE)),
        "x.npz": _capture_bytes(lambda file: np.savez_compressed(file, x=TABLE)),
        "x.safetensors": safetensors.numpy.save({"x": TABLE}),
        "x.pb": onnx.numpy_helper.from_array(TABLE, "x").SerializeToString(),
    }
    image = Image.fromarray(np.arange(144, dtype=np.uint8).reshape(6, 8, 3))
    images = {f"x.{kind}": _capture_bytes(image.save, kind) for kind in ("png", "jpeg", "bmp", "webp")}
    audio = _capture_bytes(lambda file: soundfile.write(file, TABLE[:, :2] / 2, 16_000, format="WAV"))
    model = MODEL.read_bytes()
    containers = {
        "model.cc": b"// A model\nconst char model[] = {%s};\n" % b", ".join(b"0x%02x" % byte for byte in model),
        "model.task": build_zip({"inner.task": build_zip({"a.tflite": model}), "labels.txt": b"yes"}),
    }
    groups: list[tuple[str, Callable[[Path], Any], dict[str, bytes]]] = [
        ("input", functools.partial(_read_input, ("n", 3)), tables | {"x.bin": TABLE.tobytes()}),
        ("input", functools.partial(_read_input, (1, "height", "width", 3)), images),
        ("input", functools.partial(_read_input, (1, "time")), {"x.wav": audio}),
        ("stacked", _read_stacked_samples, tables),
        ("container", refkern.load, containers),
        ("pt2", _read_pt2, {"model.pt2": _build_pt2_archive()}),
        ("metadata", _read_metadata, {"metadata.bin": build_tflite_metadata([127.5], [127.5])}),
        ("hdf5", _validate_hdf5, {"model.h5": _capture_bytes(_write_hdf5)}),
    ]
    samples = [
        Sample(f"{group} {name}", content, {}, file_name=name, parse=parse)
        for group, parse, files in groups
        for name, content in files.items()
    ]
    return [*samples, Sample("capture", _build_capture(), {}, True, file_name="capture", parse=_check_capture)]


def _capture_bytes(write: Callable[..., Any], *arguments: Any) -> bytes:
    write(file := io.BytesIO(), *arguments)
    return file.getvalue()


def _build_graph(shape: Shape) -> Graph:
    return Graph("", [], {"x": Tensor("x", np.dtype(np.float32), shape)}, ("x",), ())


def _read_input(shape: Shape, path: Path) -> None:
    bind_inputs(_build_graph(shape), path)


def _read_stacked_samples(path: Path) -> None:
    list(open_samples(_build_graph((1, 3)), None, None, path))


def _read_pt2(path: Path) -> None:
    is_pt2_file(renamed := path.rename(path.with_suffix(".zip")))
    for parameter in read_pt2_file(renamed).parameters.values():
        parameter.value.copy()


def _read_metadata(path: Path) -> None:
    read_normalizations(path.read_bytes(), _build_graph((1, 8, 8, 3)))


def _validate_hdf5(path: Path) -> None:
    """The step of `refkern.load` that precedes Keras, with its conversion of errors."""
    from refkern.formats.tensorflow.keras_hdf5 import read_hdf5_config

    try:
        read_hdf5_config(path.read_bytes())
    except Exception as error:
        raise refkern.RefkernError("The file is damaged.") from error


def _check_capture(path: Path) -> None:
    report = refkern.check(MODEL, against=path)
    json.dumps([str(report), report.to_json()], allow_nan=False)


def _build_capture() -> bytes:
    """Every tensor of one run, as .npy files and raw buffers in turn."""
    model, members = refkern.load(MODEL), {}
    for position, (name, x) in enumerate(model.run(keep_all=True).items()):
        stem = f"tensor_{model.graph.tensors[name].index}"
        members |= {f"{stem}.bin": x.tobytes()} if position % 2 else {f"{stem}.npy": _capture_bytes(np.save, x)}
    return build_zip(members)


def _build_pt2_archive() -> bytes:
    def serialize_integers(*values: int) -> list[dict[str, int]]:
        return [{"as_int": value} for value in values]

    metadata = {"dtype": 7, "sizes": serialize_integers(4, 3), "strides": serialize_integers(3, 1)}
    weight = {"path_name": "w", "use_pickle": False, "tensor_meta": metadata | {"storage_offset": {"as_int": 0}}}
    argument = {"arg": {"as_tensor": {"name": "x"}}}
    signature = {
        "input_specs": [{"parameter": {"arg": {"name": "p_w"}, "parameter_name": "w"}}, {"user_input": argument}],
        "output_specs": [{"user_output": argument}],
    }
    module = {"graph": {"tensor_values": {"x": metadata}}, "signature": signature}
    documents = {
        "models/model.json": {"schema_version": {"major": 8}, "graph_module": module},
        "data/weights/model_weights_config.json": {"config": {"w": weight}},
        "data/constants/model_constants_config.json": {"config": {}},
    }
    members = {f"model/{name}": json.dumps(document).encode() for name, document in documents.items()}
    return build_zip(members | {"model/data/weights/w": TABLE.tobytes()})


def build_tflite_metadata(mean: list[float], std: list[float]) -> bytes:
    """A ModelMetadata flatbuffer whose first input has these NormalizationOptions."""
    builder = flatbuffers.Builder()

    def add_table(offsets: dict[int, int], union_type: int = 0) -> int:
        builder.StartObject(max(offsets) + 1)
        builder.PrependUint8Slot(0, union_type, 0)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        return builder.EndObject()

    vectors = [builder.CreateNumpyVector(np.array(values, np.float32)) for values in (mean, std)]
    table = add_table({1: add_table(dict(enumerate(vectors)))}, union_type=1)
    for field in 4, 2, 3:  # process_units, input_tensor_metadata, subgraph_metadata
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(table)
        table = add_table({field: builder.EndVector()})
    builder.Finish(table)
    return bytes(builder.Output())


def _write_hdf5(file: io.BytesIO) -> None:
    import h5py

    with h5py.File(file, "w") as root:
        root.attrs.update(model_config='{"class_name": "Sequential"}', keras_version="2.15.0", backend="tensorflow")
        layer = root.create_group("model_weights/dense")
        layer.attrs["weight_names"] = ["kernel:0"]
        layer["kernel:0"] = TABLE
