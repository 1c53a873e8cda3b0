"""Input files that are ambiguous or that declare more than they hold are refused, never misread."""

import io
import math
import zipfile

import numpy as np
import pytest

import refkern
from benchmarks.mutations import build_zip
from benchmarks.parser_samples import build_tflite_metadata
from refkern.formats.tflite.normalization import read_normalizations
from refkern.inputs.binding import bind_inputs
from refkern.io.tensor_files import read_arrays, read_stacked_arrays
from refkern.ir.graph import Graph, Tensor


def build_graph(shape, dtype=np.float32):
    return Graph("", [], {"x": Tensor("x", np.dtype(dtype), shape)}, ("x",), ())


def read_text(path, text, shape, dtype=np.float32):
    path.write_text(text, "utf-8")
    return bind_inputs(build_graph(shape, dtype), path).values["x"].tolist()


def build_npy_header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


@pytest.mark.parametrize(
    ("text", "shape", "expected"),
    [
        ("sep=;\n1,5\n2,25", ("n",), [1.5, 2.25]),
        ("PK,b\n1,2", ("n", 2), [[1, 2]]),
        ("Title\n\na,b\n1,2", ("n", 2), [[1, 2]]),
        ("0,1\n2,3", ("n", 2), [[0, 1], [2, 3]]),
        ("1,2\n3,4", (1, 4), [[1, 2, 3, 4]]),
        ("1,2\n3,4", ("n", 2, 1), [[[1], [2]], [[3], [4]]]),
    ],
)
def test_csv_is_read_as_written(text, shape, expected, tmp_path):
    assert read_text(tmp_path / "x.csv", text, shape) == expected


@pytest.mark.parametrize(("value", "dtype"), [(2**63 - 2, np.int64), (2**64 - 2, np.uint64)])
def test_csv_keeps_every_digit_of_an_integer(value, dtype, tmp_path):
    assert read_text(tmp_path / "x.csv", f"1,{value}", (2,), dtype) == [1, value]


@pytest.mark.parametrize(
    ("text", "shape", "message"),
    [
        ("1,5\n2,25", ("n", 1), r"shape \[2, 2\]"),  # One column with decimal commas.
        ("x\n1,5\n2,25", ("n", 2), "header has 1 cell"),
        ("1,2,3\n4,5,6", (3, 2), r"shape \[2, 3\]"),  # Transposed.
        ("id,a,b\n0,1,2\n1,3,4", ("n", 2), r"shape \[2, 3\]"),
        ("0,1\n0.5,2.5", ("n", 2), "header or data"),
        (",2.5\n3,4", ("n",), "row 1 has ''"),
        ("1,2\n#N/A,4", ("n", 2), "row 2 has '#N/A'"),
        ("n/a\n2", ("n",), "row 1 has 'n/a'"),
        ("x\nmissing\n2", ("n",), "row 1 has 'missing'"),
        ("\N{MINUS SIGN}1\n2", ("n",), "row 1 has"),
        ('1\n""\n2', ("n",), "row 2 has ''"),
        ('"1\n2\n3', ("n",), "quotation marks"),
        ("1_2,3", ("n",), "has '1_2'"),
        ("1.234;0,5", ("n",), "different separators"),
        ("1.234;5", ("n",), "thousands"),
    ],
)
def test_ambiguous_csv_is_refused(text, shape, message, tmp_path):
    with pytest.raises(refkern.RefkernError, match=message):
        read_text(tmp_path / "x.csv", text, shape)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"x": [1], "x": [2]}', "key 'x' twice"),
        ('[{"x": 1}, {"x": 2, "y": 3}]', "objects 0 and 1 has the key 'y'"),
        ("[[1, 2], [3]]", "differ in length"),
        ('[1, "n/a"]', "such as 'n/a'"),
        ("[1, 2,]", "invalid JSON.*line 1"),
    ],
)
def test_invalid_json_names_the_cause(text, message, tmp_path):
    with pytest.raises(refkern.RefkernError, match=message):
        read_text(tmp_path / "x.json", text, ("n",))


@pytest.mark.parametrize("read", [read_arrays, read_stacked_arrays])
@pytest.mark.parametrize("pack", [bytes, lambda content: build_zip({"x.npy": content})], ids=["npy", "npz"])
@pytest.mark.parametrize(("shape", "message"), [((2**40, 3), "header declares"), ((2**40, 0), "REFKERN_MAX_ELEMENTS")])
def test_declared_shape_is_validated_before_allocation(shape, message, pack, read, tmp_path):
    (path := tmp_path / "x").write_bytes(pack(build_npy_header(shape)))
    with pytest.raises(refkern.RefkernError, match=message):
        read(path)


@pytest.mark.parametrize("read", [read_arrays, read_stacked_arrays])
def test_compression_with_unbounded_expansion_is_refused(read, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "x.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", build_npy_header((1,)) + bytes(4))
    with pytest.raises(refkern.RefkernError, match="not deflated"):
        read(path)


def test_stacked_members_that_extract_to_one_path_stay_distinct(tmp_path):
    contents = [build_npy_header((1,)) + np.float32(value).tobytes() for value in (1, 2)]
    (path := tmp_path / "x.npz").write_bytes(build_zip(dict(zip(["a/x.npy", "a//x.npy"], contents))))
    assert [x.item() for x in read_stacked_arrays(path).values()] == [1, 2]


@pytest.mark.parametrize(
    ("mean", "std", "expected"), [([1], [2], ((1,), (2,))), ([1], [0], None), ([math.nan], [2], None), ([], [2], None)]
)
def test_only_valid_normalization_metadata_is_used(mean, std, expected):
    read_normalizations(build_tflite_metadata(mean, std), graph := build_graph((1, 8, 8, 3)))
    assert graph.tensors["x"].normalization == expected
