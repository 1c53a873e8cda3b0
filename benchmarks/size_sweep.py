"""Every way to make one thing large in a small model: a field of the file, an operand's values, or operand axes.

Random mutation rarely combines an op with the one value that sizes its allocation. This enumerates them.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from flatbuffers import flexbuffers

import refkern
from benchmarks.mutations import (
    MAX_ELEMENTS,
    Sample,
    decode_flatbuffer,
    iter_message_fields,
    iter_record_fields,
    replace_operand,
)
from refkern.formats.detection import detect_format
from refkern.formats.onnx.builder import build_op_model
from refkern.formats.tensorflow.messages import GraphDef
from refkern.formats.tensorflow.tensors import encode_dtype
from refkern.formats.tflite import flatbuffer

Mutation = Callable[[], Sample]
Shapes = dict[str, tuple[int, ...]]

# The first integer is within the size limit, so it finds a guard that omits a factor. The tiny float is a divisor.
ELEMENT_VALUES = {int: (MAX_ELEMENTS // 4, 2**31 - 1, -(2**30)), float: (1e9, 1e-9)}
AXIS_LENGTH = 2**14  # The product of two such axes exceeds the sweep's cap on memory as float32.
MAX_VECTOR_LENGTH = 8  # A longer vector holds data, not sizes.
MAX_PAIRED_OPERANDS = 4
MAX_OPERAND_ELEMENTS = MAX_ELEMENTS // 8
# Parts of the path of a field that may size an allocation, and the fields under them that do not.
SIZE_PATHS = ("attr", "options", "dim", "shape", "sparsity")
IGNORED_FIELDS = ("type", "data_type", "dtype", "elem_type", "options_type")


def select_distinct_samples(samples: list[Sample]) -> list[Sample]:
    """The samples that are the first to give an op some attribute, mode, optional operand or quantized operand."""
    selected, covered = [], set[tuple[Any, ...]]()
    for sample in samples:
        model, features = refkern.load(sample.content), set[tuple[Any, ...]]()
        for node in model.graph.nodes:
            operands = (
                (i, bool(model.graph.get_tensor(name).quantization)) for i, name in enumerate(node.inputs) if name
            )
            modes = (
                (key, value if isinstance(value, str) else isinstance(value, int) and value != 0)
                for key, value in node.attributes.items()
            )
            features.update((model.format.name, node.op, feature) for feature in (None, *operands, *modes))
        if not features <= covered:
            selected.append(sample)
            covered |= features
    return selected


def build_compressed_samples() -> list[Sample]:
    """Constants that a reader expands and that no op's case has: ONNX's sparse tensor and TensorFlow's splat."""
    values, indices = onnx.numpy_helper.from_array(np.float32([1]), "w"), onnx.numpy_helper.from_array(np.int64([0]))
    sparse = onnx.helper.make_sparse_tensor(values, indices, [2, 3])
    attribute_model, _ = build_op_model("Constant", [], sparse_value=sparse)
    initializer_model, feed = build_op_model("Neg", [np.float32([1])])
    initializer_model.graph.sparse_initializer.append(sparse)
    splat_model = GraphDef()
    node = splat_model.node.add(name="w", op="Const")
    tensor = node.attr["value"].tensor
    node.attr["dtype"].type = tensor.dtype = encode_dtype(np.dtype(np.float32))
    tensor.float_val.append(1)
    for size in 2, 3:
        tensor.tensor_shape.dim.add(size=size)
    splat_model.node.add(name="y", op="Neg", input=["w"]).attr["T"].type = tensor.dtype
    return [
        Sample("onnx sparse attribute", attribute_model.SerializeToString(), {}),
        Sample("onnx sparse initializer", initializer_model.SerializeToString(), feed),
        Sample("tensorflow splat", splat_model.SerializeToString(), {}),
    ]


def iter_field_mutations(sample: Sample) -> Iterator[Mutation]:
    for field_index, (path, value, _) in enumerate(_decode_fields(sample.content)[0]):
        for label, changed in _iter_large_values(value):
            yield partial(_set_field, sample, field_index, changed, f"{path}{label}")


def iter_value_mutations(sample: Sample) -> Iterator[Mutation]:
    for name, x in _get_operands(refkern.load(sample.content), sample).items():
        if x.dtype.name in ("int32", "int64", "uint32", "uint64", "float32", "float64"):
            for label, changed in _iter_large_values(x.ravel().tolist()):
                yield partial(_set_values, sample, name, changed, f"{name}{label}")


def iter_shape_mutations(sample: Sample) -> Iterator[Mutation]:
    original = {name: x.shape for name, x in _get_operands(refkern.load(sample.content), sample).items()}
    for shapes in {frozenset(shapes.items()): shapes for shapes in _iter_large_shapes(original)}.values():
        if max(map(math.prod, shapes.values())) <= MAX_OPERAND_ELEMENTS:
            yield partial(_set_shapes, sample, shapes)


def list_mutations(samples: list[Sample]) -> list[Mutation]:
    kinds = iter_field_mutations, iter_value_mutations, iter_shape_mutations
    return [mutation for sample in samples for iter_mutations in kinds for mutation in iter_mutations(sample)]


def build_sweep_mutant(mutations: list[Mutation], number: int) -> Sample | None:
    try:
        return mutations[number]()
    except Exception:  # The format cannot store it, as with 2**20 in a field of one byte.
        return None


def _iter_large_values(value: Any) -> Iterator[tuple[str, Any]]:
    """A label and a replacement, for a number or a short list of numbers."""
    if not isinstance(value, list):
        yield from ((f" = {large}", large) for large in ELEMENT_VALUES.get(type(value), ()))
    elif 0 < len(value) <= MAX_VECTOR_LENGTH and type(value[0]) in ELEMENT_VALUES:
        for index, element in enumerate(value):
            for label, large in _iter_large_values(element):
                yield f"[{index}]{label}", [*value[:index], large, *value[index + 1 :]]
        yield f"[:] = {AXIS_LENGTH}", [type(value[0])(AXIS_LENGTH)] * len(value)


def _iter_large_shapes(shapes: Shapes) -> Iterator[Shapes]:
    """New shapes for some of the operands."""

    def stretch_axes(*axes: tuple[str, int]) -> Shapes:
        return {
            name: tuple(AXIS_LENGTH if (name, axis) in axes else size for axis, size in enumerate(shapes[name]))
            for name, _ in axes
        }

    sizes = {(name, axis): size for name, shape in shapes.items() for axis, size in enumerate(shape)}
    # Axes of equal size often have to stay equal for the op to get past its validation.
    groups = [[axis for axis in sizes if sizes[axis] == size] for size in sorted({*sizes.values()})]
    yield from (stretch_axes(axis) for axis in sizes)
    yield from (stretch_axes(*group) for group in groups)
    yield from (stretch_axes(*first, *second) for first, second in itertools.combinations(groups, 2))
    for first, second in itertools.combinations(list(shapes)[:MAX_PAIRED_OPERANDS], 2):
        for first_axis, second_axis in itertools.product(range(len(shapes[first])), range(len(shapes[second]))):
            yield stretch_axes((first, first_axis), (second, second_axis))
        yield {first: (AXIS_LENGTH, 1), second: (AXIS_LENGTH,)}  # These broadcast to an outer product.
        yield {first: (AXIS_LENGTH,), second: (AXIS_LENGTH, 1)}
    # An operand with an extra leading axis, such as a bias or a scale, broadcasts against the whole result.
    rank = max(map(len, shapes.values()), default=0)
    for first, second in itertools.product(list(shapes)[:1], list(shapes)[1:]):
        for axes in [(first, 0)], *(group for group in groups if (first, 0) in group):
            yield stretch_axes(*axes) | {second: (AXIS_LENGTH, *[1] * rank)}


def _decode_fields(content: bytes) -> tuple[list[tuple[str, Any, Callable[[Any], None]]], Callable[[], bytes]]:
    """The path, value and setter of each attribute and declared dimension, and a function that encodes the file."""
    format = detect_format(content)
    fields, encode = _decode_records(content) if format == "tflite" else _decode_messages(content, format)
    return [
        (f"{path}.{key}"[1:], value, partial(set_value, key))
        for path, key, value, set_value in fields
        if key not in IGNORED_FIELDS and any(part in f"{path}.{key}" for part in SIZE_PATHS)
    ], encode


def _decode_records(content: bytes) -> tuple[list[Any], Callable[[], bytes]]:
    model = decode_flatbuffer(content)
    custom_operators = [op for op in model["subgraphs"][0]["operators"] if _has_option_map(op)]
    for operator in custom_operators:
        operator["custom_options"] = flexbuffers.Loads(bytes(operator["custom_options"]))

    def encode() -> bytes:
        for operator in custom_operators:
            operator["custom_options"] = np.frombuffer(flexbuffers.Dumps(operator["custom_options"]), np.uint8)
        return bytes(flatbuffer.encode(model, 1024))

    return [
        (path, key, record[key].tolist() if isinstance(record[key], np.ndarray) else record[key], record.__setitem__)
        for record, key, path in iter_record_fields(model)
    ], encode


def _has_option_map(operator: dict[str, Any]) -> bool:
    try:
        return isinstance(flexbuffers.Loads(bytes(operator["custom_options"])), dict)
    except Exception:  # It has no custom options, or they are a C struct.
        return False


def _decode_messages(content: bytes, format: str) -> tuple[list[Any], Callable[[], bytes]]:
    proto = (onnx.ModelProto if format == "onnx" else GraphDef).FromString(content)

    def set_value(message: Any, key: str, value: Any) -> None:
        if isinstance(value, list):
            getattr(message, key)[:] = value
        else:
            setattr(message, key, value)

    fields = []
    for message, key, path in iter_message_fields(proto):
        value = getattr(message, key)
        fields.append((path, key, list(value) if hasattr(value, "extend") else value, partial(set_value, message)))
    return fields, partial(proto.SerializeToString, deterministic=True)


def _set_field(sample: Sample, field_index: int, value: Any, label: str) -> Sample:
    fields, encode = _decode_fields(sample.content)
    fields[field_index][2](value)
    return replace(sample, name=f"{sample.name} {label}", content=encode())


def _get_operands(model: refkern.Model, sample: Sample) -> dict[str, np.ndarray]:
    arrays = sample.feed | model.graph.constants
    names = (name for node in model.graph.nodes for name in node.inputs)
    return {name: x for name in names if isinstance(x := arrays.get(name), np.ndarray)}


def _set_values(sample: Sample, name: str, values: list[Any], label: str) -> Sample:
    return _replace_operands(sample, [name], lambda _, x: np.array(values).astype(x.dtype).reshape(x.shape), label)


def _set_shapes(sample: Sample, shapes: Shapes) -> Sample:
    return _replace_operands(sample, list(shapes), lambda name, x: np.resize(x, shapes[name]), f"shapes {shapes}")


def _replace_operands(
    sample: Sample, names: list[str], transform: Callable[[str, np.ndarray], np.ndarray], label: str
) -> Sample:
    model, feed = refkern.load(sample.content), dict(sample.feed)
    operands = _get_operands(model, sample)
    for name in names:
        replace_operand(model.graph, feed, name, transform(name, operands[name]))
    return Sample(f"{sample.name} {label}", model.format.write(model.file, model.graph), feed)
