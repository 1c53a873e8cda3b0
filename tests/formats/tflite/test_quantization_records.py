"""The writer reproduces every quantization record that the reader accepts, whether or not refkern can compute it."""

import numpy as np
import pytest

import refkern
from refkern.formats.tflite.builder import build_op_model, make_constant, make_input, make_output
from refkern.formats.tflite.flatbuffer import decode, encode
from refkern.formats.tflite.writer import write

SCALES, ZERO_POINTS, DYNAMIC_SCALES = 3, 4, 0  # Tensor indices.
BLOCKS = {"scales": SCALES, "zero_points": -1}
# Each record, and the reason for which the op is rejected.
RECORDS = {
    "affine": ({"scale": [0.5], "zero_point": [3]}, None),
    "per_channel_with_invalid_axis": ({"scale": [1, 2], "quantized_dimension": 3}, "scales along axis 3 of 2"),
    "custom": ({"details_type": 1, "details": {"custom": [1, 2, 3]}}, "custom quantization"),
    "block_size": ({"details_type": 2, "details": BLOCKS | {"block_size": 4}}, None),
    "block_shape": ({"details_type": 2, "details": BLOCKS | {"block_shape": [1, 4]}}, None),
    "zero_points": ({"details_type": 2, "details": BLOCKS | {"zero_points": ZERO_POINTS, "block_shape": [1, 4]}}, None),
    "block_shape_rank": ({"details_type": 2, "details": BLOCKS | {"block_shape": [4]}}, r"block_shape \[4\]"),
    "dynamic": ({"details_type": 2, "details": BLOCKS | {"scales": DYNAMIC_SCALES, "block_size": 4}}, "not constant"),
    "multi_axis": ({"details_type": 3, "details": BLOCKS | {"quantized_dimensions": [0, 1]}}, r"axes \[0, 1\]"),
}


def build_model(weight_fields):
    operands = [make_input(np.ones((1, 8), np.float32)), make_constant(np.ones((2, 8), np.int8)), None]
    model = decode(memoryview(write(build_op_model("FULLY_CONNECTED", operands, [make_output(np.float32)])[0])))
    tensors = model["subgraphs"][0]["tensors"]
    for name, values in ("scales", np.float32([1, 2, 3, 4.1])), ("zero_points", np.zeros(4, np.float32)):
        tensors.append({"name": name, "shape": [2, 2], "buffer": len(model["buffers"])})
        model["buffers"].append({"data": values.view(np.uint8)})
    tensors[1] |= weight_fields
    return bytes(encode(model, 1024))


def decode_weights(content):
    """The weights' record, with buffer and tensor indices replaced by what they refer to."""
    model = decode(memoryview(content))
    tensors = model["subgraphs"][0]["tensors"]

    def resolve(tensor):
        data = model["buffers"][tensor.get("buffer", 0)].get("data")
        return {"name": tensor["name"], "type": tensor.get("type", 0), "shape": tensor["shape"], "data": data}

    record = tensors[1].get("quantization", {})
    if record.get("details_type", 0) > 1:
        for field in "scales", "zero_points":
            index = record["details"].get(field, 0)
            record["details"][field] = resolve(tensors[index]) if index >= 0 else None
    return resolve(tensors[1]), record


@pytest.mark.parametrize("name", RECORDS)
def test_quantization_record_round_trips(name):
    content = build_model({"quantization": RECORDS[name][0]})
    np.testing.assert_equal(decode_weights(write(refkern.load(content).graph)), decode_weights(content))


def test_out_of_range_axis_of_a_single_scale_is_repaired():
    content = build_model({"quantization": {"scale": [0.5], "zero_point": [0], "quantized_dimension": 3}})
    np.testing.assert_equal(decode_weights(write(refkern.load(content).graph))[1], {"scale": [0.5], "zero_point": [0]})


def test_unknown_tensor_type_round_trips():
    content = build_model({"type": 99})
    np.testing.assert_equal(decode_weights(write(refkern.load(content).graph)), decode_weights(content))


@pytest.mark.parametrize("name", [name for name, (_, reason) in RECORDS.items() if reason])
def test_error_names_the_unsupported_quantization(name):
    record, reason = RECORDS[name]
    with pytest.raises(refkern.RefkernError, match=f"op 0 FULLY_CONNECTED.*tensor 'x1' has .*{reason}"):
        refkern.load(build_model({"quantization": record})).run(np.ones((1, 8), np.float32))
