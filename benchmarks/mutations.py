"""Seeded damage to a small file: to its bytes, to its fields, or to the operands and connectivity of a model."""

import contextlib
import copy
import io
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import onnx

import refkern
from refkern.formats.detection import detect_format
from refkern.formats.tensorflow.messages import GraphDef, SavedModel
from refkern.formats.tflite import flatbuffer, schema
from refkern.ir.graph import Graph

MAX_ELEMENTS = 2**22
INTEGERS = [-(2**63), -(2**31), -100_000, -129, -3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 9, 64, 255, 4096, 30_000]
INTEGERS += [10**6, 10**8, 2**31 - 1, 2**32, 2**40, 2**63 - 1]
REALS = [math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0, 0.5, 1e-45, 1e-20, 1e-4, 3e4, 1e9, 3e38]
TOKENS = [b"", b"null", b"true", b"NaN", b"1e999", b"[]", b"{}", b'"', b'"1"', b"1,2", b"9" * 5000, b"[" * 5000]
TYPES = ["?", "i1", "u1", "i2", "i4", "i8", "u4", "f2", "f4", "f8", "c8"]


@dataclass
class Sample:
    name: str
    content: bytes
    feed: dict[str, Any]
    is_directory: bool = False  # Then the content is a zip of it.
    file_name: str = "model"
    parse: Callable[[Path], Any] | None = None  # Replaces the commands that a model is put through.


def build_zip(members: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def mutate(sample: Sample, random: Random) -> Sample:
    """The sample with one to three faults. Its name says of which kinds."""
    weights = {_mutate_bytes: 2, _mutate_field: 5, _mutate_operands: 5, _mutate_connectivity: 1}
    if sample.parse:
        weights = {_mutate_file_member: 1} if sample.is_directory else {_mutate_file: 1, _mutate_file_member: 1}
    elif sample.content.startswith(b"PK"):
        weights = {_mutate_member: 1} if sample.is_directory else {_mutate_bytes: 1, _mutate_member: 12}
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        for mutate in random.choices(list(weights), list(weights.values()), k=20):
            with contextlib.suppress(Exception), np.errstate(all="ignore"):  # Not every fault can be written down.
                changed = mutate(sample, random)
                if changed.content != sample.content or changed.feed is not sample.feed:
                    sample = replace(changed, name=f"{sample.name} {mutate.__name__[1:]}")
                    break
    return sample


def _mutate_bytes(sample: Sample, random: Random) -> Sample:
    return replace(sample, content=_corrupt_bytes(sample.content, random))


def _corrupt_bytes(content: bytes, random: Random) -> bytes:
    at, other, length = random.randrange(len(content)), random.randrange(len(content)), random.randint(1, 16)
    start, end, patch = random.choice(
        [
            (at, at + 1, bytes([content[at] ^ 1 << random.randrange(8)])),
            (at, at + 1, random.randbytes(1)),
            (at & ~3, (at & ~3) + 4, (random.choice(INTEGERS) % 2**32).to_bytes(4, "little")),
            (at, at + length, content[other : other + length]),
            (at, random.choice([at, at + length, len(content)]), random.randbytes(random.randrange(3))),
        ]
    )
    return content[:start] + patch + content[end:]


def _mutate_file(sample: Sample, random: Random) -> Sample:
    return replace(sample, content=_corrupt_file(sample.content, random))


def _mutate_file_member(sample: Sample, random: Random) -> Sample:
    """One member of a zip archive or a directory is damaged. The archive's checksums stay valid."""
    members = _read_members(sample.content)
    name = random.choice(sorted(members))
    return replace(sample, content=build_zip(members | {name: _corrupt_file(members[name], random)}))


def _corrupt_file(content: bytes, random: Random) -> bytes:
    """Damage to any bytes, or to a number in text, such as a size in the header of a .npy."""
    if (numbers := list(re.finditer(rb"\d+", content))) and random.random() < 0.4:
        start, end = random.choice(numbers).span()
        token = random.choice(TOKENS) if random.random() < 0.4 else b"%d" % random.choice(INTEGERS)
        if content.startswith(b"\x93NUMPY"):  # Its header has a stored length, and ends in padding.
            return (content[:start] + token + content[end:]).replace(
                b" " * (len(token) - end + start) + b"\n", b"\n", 1
            )
        return content[:start] + token + content[end:]
    return _corrupt_bytes(content, random)


def _read_members(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _mutate_field(sample: Sample, random: Random) -> Sample:
    """Any field of the file gets another value: a shape, an attribute, an index, a type, a name."""
    if (format := detect_format(sample.content)) == "tflite":
        return replace(sample, content=_corrupt_flatbuffer(sample.content, random))
    proto = (onnx.ModelProto if format == "onnx" else GraphDef).FromString(sample.content)
    return replace(sample, content=_corrupt_protobuf(proto, random))


def _mutate_member(sample: Sample, random: Random) -> Sample:
    """One file of a SavedModel or a .keras archive is damaged or lost. The archive's checksums stay valid."""
    members = _read_members(sample.content)
    name, chance = random.choice(sorted(members)), random.random()
    if chance < 0.02:
        del members[name]
    elif chance < 0.5:
        members[name] = _corrupt_bytes(members[name], random)
    elif "config.json" in members:
        members["config.json"] = _corrupt_json(members["config.json"], random)
    else:
        members["saved_model.pb"] = _corrupt_protobuf(SavedModel.FromString(members["saved_model.pb"]), random)
    return replace(sample, content=build_zip(members))


def decode_flatbuffer(content: bytes) -> dict[str, Any]:
    model = copy.deepcopy(flatbuffer.decode(memoryview(content)))
    for operator in model["subgraphs"][0]["operators"]:  # A file leaves out the options that have their default.
        if table := schema.UNIONS["Options"].get(operator.get("options_type")):
            defaults = {field.name: field.default for field in schema.get_fields(table).values() if not field.is_vector}
            operator["options"] = defaults | operator.get("options", {})
    return model


def _corrupt_flatbuffer(content: bytes, random: Random) -> bytes:
    model = decode_flatbuffer(content)
    _change_record(model, "options", random)
    return bytes(flatbuffer.encode(model, 1024))


def _corrupt_json(content: bytes, random: Random) -> bytes:
    config = json.loads(content)
    _change_record(config, "layers.config", random)
    return json.dumps(config).encode()


def _change_record(root: dict[str, Any], favoured: str, random: Random) -> None:
    locations = list(iter_record_fields(root))
    options = [place for place in locations if favoured in place[2]]
    record, key, _ = random.choice(options if options and random.random() < 0.5 else locations)
    record[key] = _corrupt_value(record[key], [holder[k] for holder, k, _ in locations if k == key], random)


def _corrupt_protobuf(proto: Any, random: Random) -> bytes:
    locations = list(iter_message_fields(proto))
    attributes = [place for place in locations if ".attr" in place[2] and place[1] not in ("name", "type")]
    message, key, _ = random.choice(attributes if attributes and random.random() < 0.6 else locations)
    value, peers = getattr(message, key), [getattr(holder, k) for holder, k, _ in locations if k == key]
    if hasattr(value, "extend"):
        items = _corrupt_value([copy.copy(item) for item in value], [item for peer in peers for item in peer], random)
        message.ClearField(key)
        getattr(message, key).extend(items)
    else:
        setattr(message, key, _corrupt_value(value, peers, random))
    return proto.SerializeToString(deterministic=True)


def iter_record_fields(record: dict[str, Any], path: str = "") -> Iterator[tuple[Any, str, str]]:
    for key, value in record.items():
        if not isinstance(value, dict):
            yield record, key, path
        for inner in value if isinstance(value, list) else [value] if isinstance(value, dict) else ():
            if isinstance(inner, dict):
                yield from iter_record_fields(inner, f"{path}.{key}")


def iter_message_fields(message: Any, path: str = "") -> Iterator[tuple[Any, str, str]]:
    for field, value in message.ListFields():
        if hasattr(value, "extend") or not field.message_type:
            yield message, field.name, path
        if field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            items = [value[key] for key in sorted(value)] if is_map else value if hasattr(value, "extend") else [value]
            for inner in (item for item in items if hasattr(item, "ListFields")):
                yield from iter_message_fields(inner, f"{path}.{field.name}")


def _corrupt_value(value: Any, peers: list[Any], random: Random) -> Any:
    """An extreme, a neighbour, or what another field of the same name holds."""
    if isinstance(value, np.ndarray):
        return np.array(_corrupt_value(value.tolist(), [], random)).astype(value.dtype)
    if isinstance(value, list):
        at = random.randrange(len(value))
        item = _corrupt_value(value[at], peers or value, random)
        one = [*value[:at], item, *value[at + 1 :]]
        return random.choice([one, one, one, [item] * len(value), value[:at] + value[at + 1 :], [*value, item], []])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return random.choice([*random.choices(INTEGERS, k=3), value + 1, value - 1, random.randrange(24)])
    if isinstance(value, float):
        return random.choice(REALS)
    if isinstance(value, str | bytes):
        return random.choice([value[:0], value[1:], value * 2, *random.choices(peers, k=3)])
    return value


def _mutate_operands(sample: Sample, random: Random) -> Sample:
    """Inputs or constants get other values, types or shapes, and the file declares them as they now are."""
    model, feed = refkern.load(sample.content), dict(sample.feed)
    graph = model.graph
    arrays = {name: x for name, x in (graph.constants | feed).items() if isinstance(x, np.ndarray)}
    change = random.choice(["one", "one", "all", "type", "axis", "axis", "rank", "needle", "stretch"])
    operand_count = 2 if change in ("needle", "stretch") else random.choice([1, 1, 2])
    for name in random.sample(list(arrays), min(len(arrays), operand_count)):
        replace_operand(graph, feed, name, _corrupt_array(arrays[name], change, random))
    return Sample(sample.name, model.format.write(model.file, graph), feed)


def replace_operand(graph: Graph, feed: dict[str, Any], name: str, x: np.ndarray) -> None:
    graph.tensors[name] = replace(graph.tensors[name], dtype=x.dtype, shape=x.shape, data=None if name in feed else x)
    feed |= {name: x} if name in feed else {}


def _corrupt_array(x: np.ndarray, change: str, random: Random) -> np.ndarray:
    if change in ("one", "all"):
        x, value = x.copy(), random.choice(INTEGERS if x.dtype.kind in "iub" else REALS)
        x.reshape(-1)[random.randrange(x.size) if change == "one" else ...] = np.array(value).astype(x.dtype)
        return x
    if change == "type":
        return x.astype(random.choice(TYPES))
    shape = list(x.shape)
    if change == "rank":
        shape = random.choice([[], shape[1:], shape[:-1], [1, *shape], [*shape, 1], shape[::-1]])
    elif change == "axis":
        shape[random.randrange(x.ndim)] = random.choice([0, 0, 1, 2, 3, 17, 300])
    elif change == "stretch":  # The other axes stay valid, so the op gets past its checks of shapes.
        shape[random.randrange(x.ndim)] = 30_000 if x.size <= 256 else 3000
    else:  # Two long, thin operands can have a huge product.
        shape = [1] * max(x.ndim, 2)
        shape[random.randrange(len(shape))] = 30_000
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"an operand of shape {shape} would exceed the size limit by itself")
    return np.resize(x, shape)


def _mutate_connectivity(sample: Sample, random: Random) -> Sample:
    """A node reads another tensor, or calls another subgraph."""
    model = refkern.load(sample.content)
    graphs = list(model.graph.walk())
    graph = random.choice(graphs)
    node = random.choice(graph.nodes)
    if node.subgraphs and model.format.name == "tflite" and random.random() < 0.5:
        key = random.choice([key for key, value in node.attributes.items() if value in graphs])
        node.attributes[key] = random.choice(graphs)
    else:
        at, name = random.randrange(len(node.inputs)), random.choice(["", *graph.tensors, *graph.producers])
        node.inputs = (*node.inputs[:at], name, *node.inputs[at + 1 :])
    return replace(sample, content=model.format.write(model.file, model.graph))
