"""Images, audio, raw buffers and tables, as users save them."""

import json
import wave

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import refkern
from refkern.inputs.binding import bind_inputs
from refkern.inputs.options import InputOptions
from refkern.ir.graph import Graph, Tensor
from refkern.ir.quantization import Quantization
from tests.support import SHARED, needs_shared

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
TABLE = np.array([[1.5, -2.25, 3], [4, 0.125, 6e-3]], np.float32)


def decode(path, dtype, shape, options=None, **fields):
    graph = Graph("", [], {"x": Tensor("x", np.dtype(dtype), shape, **fields)}, ("x",), ())
    feed = bind_inputs(graph, path, InputOptions(**options or {}))
    return feed.values["x"], " ".join(feed.notes)


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.PNG", "PNG")
    return tmp_path / "photo.PNG"


def test_uint8_input_takes_the_pixels_unchanged(photo):
    np.testing.assert_array_equal(decode(photo, np.uint8, (1, 6, 8, 3))[0], PIXELS[None])


def test_int8_input_takes_the_pixels_minus_128(photo):
    x, _ = decode(photo, np.int8, (1, 6, 8, 3), quantization=Quantization(np.array([1 / 255]), np.array([-128])))
    np.testing.assert_array_equal(x, PIXELS[None].astype(int) - 128)


@pytest.mark.parametrize(
    ("options", "expected", "note"),
    [
        ({}, PIXELS / 255, "range 0 to 1, mean 0, std 1 by default"),
        ({"image_range": (-1, 1)}, PIXELS / 127.5 - 1, "range -1 to 1"),
        ({"mean": (0.5, 0.4, 0.3), "std": 0.2}, (PIXELS / 255 - (0.5, 0.4, 0.3)) / 0.2, "mean 0.5,0.4,0.3, std 0.2"),
        ({"mean": 127.5, "std": 127.5}, PIXELS / 127.5 - 1, "range 0 to 255"),
    ],
)
def test_float_input_is_normalized_and_the_note_says_how(photo, options, expected, note):
    x, notes = decode(photo, np.float32, ("n", 3, 6, 8), options)
    np.testing.assert_allclose(x, expected.transpose(2, 0, 1)[None], atol=1e-6)
    assert note in notes


def test_metadata_normalization_is_the_default(photo):
    x, notes = decode(photo, np.float32, (1, 6, 8, 3), normalization=((127.5,), (127.5,)))
    np.testing.assert_allclose(x[0], PIXELS / 127.5 - 1, atol=1e-6)
    assert "from the metadata" in notes


@needs_shared
def test_normalization_is_read_from_tflite_metadata():
    graph = refkern.load(SHARED / "models" / "tflite" / "mobilenet_v1_025_128_uint8.tflite").graph
    assert graph.required_inputs[0].normalization == ((127.5,), (127.5,))


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The stored image must be rotated clockwise by 90 degrees.
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "rotated.png", exif=exif)
    np.testing.assert_array_equal(decode(tmp_path / "rotated.png", np.uint8, (None, None, 3))[0], PIXELS)


@pytest.mark.parametrize(
    "stored", [np.full((5, 5), 100, np.uint8), np.full((5, 5), 100 * 257, np.uint16), np.full((5, 5, 4), 100, np.uint8)]
)
@pytest.mark.parametrize("shape", [(1, 9, 7, 3), (1, 1, 9, 7), (1, 9, 7)])
def test_grayscale_and_alpha_images_are_converted_and_resized(stored, shape, tmp_path):
    Image.fromarray(stored).save(tmp_path / "image.png")
    np.testing.assert_array_equal(decode(tmp_path / "image.png", np.uint8, shape)[0], np.full(shape, 100), strict=False)


def test_image_for_a_non_image_input_is_refused(photo):
    with pytest.raises(refkern.RefkernError, match="is an image, but input 'x' is float32"):
        decode(photo, np.float32, (1, 10))


def test_truncated_image_is_named(photo):
    photo.write_bytes(photo.read_bytes()[:60])
    with pytest.raises(refkern.RefkernError, match=r"photo\.PNG is truncated"):
        decode(photo, np.uint8, (1, 6, 8, 3))


@pytest.mark.parametrize(
    ("dtype", "shape", "expected"),
    [
        (np.float32, (1, "n"), [[0.25, -0.25, 0.5]]),
        (np.float32, (5,), [0.25, -0.25, 0.5, 0, 0]),
        (np.int16, (1, 2, "n"), [[[16384, -16384, 16384], [0, 0, 16384]]]),
    ],
)
def test_wav_is_scaled_mixed_and_padded(dtype, shape, expected, tmp_path):
    with wave.open(str(tmp_path / "sound.wav"), "wb") as file:
        file.setparams((2, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.array([[16384, 0], [-16384, 0], [16384, 16384]], "<i2").tobytes())
    x, notes = decode(tmp_path / "sound.wav", dtype, shape)
    assert (x.tolist(), x.dtype) == (expected, dtype)
    assert "16,000 Hz" in notes


@pytest.mark.parametrize("shape", [(2, 3), ("n", 3)])
def test_raw_buffer_takes_dtype_and_shape_from_the_model(shape, tmp_path):
    TABLE.tofile(tmp_path / "x.bin")
    np.testing.assert_array_equal(decode(tmp_path / "x.bin", np.float32, shape)[0], TABLE, strict=True)


def test_raw_buffer_of_a_wrong_size_gives_both_sizes(tmp_path):
    TABLE.astype(np.float64).tofile(tmp_path / "x.raw")
    with pytest.raises(refkern.RefkernError, match="has 48 bytes, expected 24"):
        decode(tmp_path / "x.raw", np.float32, (2, 3))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2.25,3\n4,0.125,6e-3",
        "größe,b,c\r\n1.5,-2.25,3\r\n4,0.125,6E-03\r\n,,\r\n",
        "sep=;\r\n1,5;-2,25;3\r\n4;0,125;0,006\r\n",
        '"1,5","-2,25","3"\n"4","0,125","0,006"\n',
        "1.5\t-2.25\t3\t\n4\t0.125\t0.006\t\n",
        ",0,1,2\n0,1.5,-2.25,3\n1,4,0.125,0.006\n",
        "# x\n1.5 -2.25 3\n4 0.125 0.006\n",
        "1.5\n-2.25\n3\n4\n0.125\n0.006\n",
    ],
)
def test_csv_dialects_give_the_same_array(text, encoding, tmp_path):
    (tmp_path / "x.csv").write_bytes(text.encode(encoding))
    np.testing.assert_array_equal(decode(tmp_path / "x.csv", np.float32, (1, 2, 3))[0], TABLE[None])


@pytest.mark.parametrize(
    ("text", "message"),
    [("1,2,3\n4,5", "row 2 has 2 values"), ("1,2,3\n4,n/a,6", "row 2 has 'n/a'"), ('"1,234",2,3', "thousands")],
)
def test_invalid_csv_names_the_cause(text, message, tmp_path):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(refkern.RefkernError, match=message):
        decode(tmp_path / "x.csv", np.float32, ("n", 3))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [TABLE.tolist(), {"x": TABLE.tolist()}])
def test_json_holds_nested_lists_or_an_object_of_them(content, encoding, tmp_path):
    (tmp_path / "x.json").write_text(json.dumps(content), encoding)
    np.testing.assert_array_equal(decode(tmp_path / "x.json", np.float32, (2, 3))[0], TABLE)


def test_safetensors_is_read_by_name(tmp_path):
    safetensors.numpy.save_file({"x": TABLE}, tmp_path / "x.safetensors")
    np.testing.assert_array_equal(decode(tmp_path / "x.safetensors", np.float32, (2, 3))[0], TABLE)
