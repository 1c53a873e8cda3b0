"""Regenerate the golden vectors. From the repository's root: python -m golden.regenerate"""

import importlib.metadata
import json
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import helper

import refkern
from golden import core, layers
from refkern.analysis.numerics.quantized import (
    DOUBLE_ROUNDING_ERROR,
    compute_quantized_bound,
    compute_unrounded_outputs,
    iter_known_rules,
)
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.execution.executor import NodeExecutor
from refkern.formats.onnx import builder as onnx_builder
from refkern.formats.tflite import builder as tflite_builder
from refkern.formats.tflite.metadata import get_tensor_metadata
from refkern.formats.tflite.writer import write
from refkern.io.tensor_files import flatten_values, write_arrays
from refkern.ir.graph import Graph, is_float_or_complex
from refkern.ir.traits import LINEAR
from refkern.runtimes.allowances import get_allowances
from refkern_kernels.bounded import Bounded
from tests.support import assert_model_matches
from tests.support.onnx_runtimes import run_onnxruntime
from tests.support.tflite_runtimes import run_on_runtime

FORMAT_VERSION = 1
DIRECTORY = Path(__file__).parent
SOURCE_RUNTIMES = {"tflite": "litert-ref", "onnx": "onnxruntime"}
# The profiles of each format's reference implementations, whose rounding a vector of ties requires.
REFERENCE_PROFILES = {"tflite": ("litert-ref", "tflm"), "onnx": ("onnxruntime", "float64")}
QUANTIZATION_KEYS = ("scale", "zero_point", "axis", "block_size")


@dataclass
class Vector:
    content: bytes
    feed: dict
    expected: dict
    source: str


def build_tflite_vector(case):
    graph, feed = tflite_builder.build_op_model(case.op, *case.arguments, **case.options)
    outputs = run_on_runtime("litert-ref", write(graph), list(feed.values()))
    for name, y in zip(graph.outputs, outputs, strict=True):
        graph.tensors[name].shape = y.shape
    return Vector(write(graph), feed, dict(zip(graph.outputs, outputs)), "litert-ref")


def build_onnx_vector(case):
    proto, feed = onnx_builder.build_op_model(case.op, *case.arguments, **case.options)
    outputs = case.expected or run_onnxruntime(proto.SerializeToString(), feed)
    for output, y in zip(proto.graph.output, outputs, strict=True):
        output.CopyFrom(helper.make_tensor_value_info(output.name, helper.np_dtype_to_tensor_dtype(y.dtype), y.shape))
    expected = {output.name: y for output, y in zip(proto.graph.output, outputs)}
    return Vector(proto.SerializeToString(), feed, expected, "specification" if case.expected else "onnxruntime")


def rerun_stored_vector(format, name):
    """The stored model and inputs, with the outputs that the source runtime gives now."""
    content = (DIRECTORY / f"{name}.{format}").read_bytes()
    graph = refkern.load(content).graph
    with np.load(DIRECTORY / f"{name}.input.npz") as file:
        feed = {name: x.astype(object) if x.dtype.kind in "SU" else x for name, x in file.items()}
    if format == "onnx":
        outputs = run_onnxruntime(content, feed)
    else:
        outputs = run_on_runtime("litert-ref", content, [feed[name] for name in graph.inputs])
    return Vector(content, feed, dict(zip(graph.outputs, outputs, strict=True)), SOURCE_RUNTIMES[format])


def compute_rules(model, vector, profile_names):
    """The op's outputs under each of these profiles."""
    policies = [TolerancePolicy(model.format, name) for name in profile_names]
    return [next(iter_known_rules(policy, *bind_operands(model, vector, policy))) for policy in policies]


def bind_operands(model, vector, policy):
    node = model.graph.nodes[0]
    operands = [vector.feed.get(name, model.graph.get_tensor(name).data) for name in node.inputs]
    return NodeExecutor(node, model.graph, policy.create_context()), operands


def compute_largest_difference(y, others):
    return np.fmax.reduce([np.abs(other.astype(float) - y) for other in others])


def compute_quantized_tolerance(executor, y, unrounded, known):
    """Per element, the distance from `y` to the farthest integer that a valid rounding rule may give."""
    limit = max(y.dtype != bool, compute_largest_difference(y, known).max())
    if unrounded is None or y.dtype == bool:
        return limit
    # A lookup table's error may occur at any element, but a layer's is that of its rounding rule.
    is_layer = executor.node.category in LINEAR
    bound = DOUBLE_ROUNDING_ERROR + 0.01 if is_layer else compute_quantized_bound(executor, unrounded, known)
    accepted = [*known, np.ceil(unrounded - bound), np.floor(unrounded + bound)]
    return np.minimum(compute_largest_difference(y, accepted), limit)


def compute_tolerances(model, vector, required_rules):
    """How far from the stored outputs a correct kernel may be: its own error, plus that of the stored ones."""
    policy, names = TolerancePolicy(model.format, SOURCE_RUNTIMES[model.format.name]), model.graph.nodes[0].outputs
    executor, operands = bind_operands(model, vector, policy)
    expected, errors = [vector.expected.get(name) for name in names], {}
    if required_rules:
        for name, y, *known in zip(names, expected, *(rule.outputs for rule in required_rules)):
            errors[name] = compute_largest_difference(y, known)
    elif executor.adapter.kind == "quantized" and not any(map(is_float_or_complex, expected)):
        known_outputs = [rule.outputs for rule in iter_known_rules(policy, executor, operands)]
        unrounded_outputs = compute_unrounded_outputs(policy, executor, operands, expected)
        for name, y, unrounded, *known in zip(names, expected, unrounded_outputs, *known_outputs):
            errors[name] = compute_quantized_tolerance(executor, y, unrounded, known)
    elif executor.adapter.kind in ("rounded", "native", "quantized"):
        for name, y, bound in zip(names, expected, policy.compute_bounds(executor, operands, expected)):
            if name and isinstance(bound, Bounded):
                errors[name] = np.where(np.isfinite(y), bound.error + np.abs(y - bound.value), 0)
    return {name: np.full(y.shape, errors.get(name, 0), float) for name, y in flatten_values(vector.expected)}


def describe_tensor(tensor, role):
    container = "" if tensor.container == "optional" else tensor.container  # An optional is stored as its tensor.
    entry = {"name": tensor.name, "in": role, "type": container or tensor.type_name.removeprefix("q")}
    entry["shape"] = tensor.shape
    if packed_type := get_tensor_metadata(tensor).packed_type:
        entry["packed"] = packed_type
    if tensor.quantization:
        entry["quantization"] = {key: getattr(tensor.quantization, key) for key in QUANTIZATION_KEYS}
    return entry


def get_attributes(executor):
    """The attributes with their defaults, so that a reader needs no schema."""
    defaults = {name: value for name, value in (executor.adapter.function.__kwdefaults__ or {}).items() if value != b""}
    return {name: value for name, value in (defaults | executor.node.attributes).items() if value is not None}


def to_json_value(value):
    if isinstance(value, Graph):
        return "a subgraph; see the model"
    return list(value) if isinstance(value, bytes) else value.tolist()


def write_vector(format, family, stem, vector):
    """Write the vector's files, and return its entry in the manifest."""
    model = refkern.load(vector.content)
    # A disagreement between refkern and the source must fail here, and not widen the tolerance.
    assert_model_matches(
        model.clone(), vector.feed, vector.expected, allowances=get_allowances(SOURCE_RUNTIMES[format])
    )
    graph, node = model.graph, model.graph.nodes[0]
    weights = {name: x for name, x in graph.constants.items() if name in node.inputs}
    rules = compute_rules(model, vector, REFERENCE_PROFILES[format]) if family == "ties" else []
    allowed = {f"{name}.allowed": error for name, error in compute_tolerances(model, vector, rules).items()}
    (DIRECTORY / f"{stem}.{format}").write_bytes(vector.content)
    for kind, arrays in {"input": vector.feed, "weights": weights, "expected": vector.expected | allowed}.items():
        if arrays or kind == "input":
            write_arrays(DIRECTORY / f"{stem}.{kind}.npz", arrays)
    roles = dict.fromkeys(vector.feed, "input") | dict.fromkeys(weights, "weights")
    return {
        "name": stem,
        "family": family,
        "op": node.op,
        "domain": node.domain,
        "version": node.version,
        "source": vector.source,
        **({"rounding": {rule.like: rule.description for rule in rules}} if rules else {}),
        "attributes": get_attributes(NodeExecutor(node, graph, model.get_context())),
        "operands": [describe_tensor(graph.get_tensor(x), roles.get(x, "state")) if x else None for x in node.inputs],
        "results": [describe_tensor(graph.get_tensor(y), "expected") if y else None for y in node.outputs],
    }


def iter_entries(format, build_vector, core_cases, layer_cases):
    """Write the vectors that are defined in code, and then those that only their stored files define."""
    families = dict.fromkeys(core_cases, "core")
    families |= {name: "ties" if name.endswith("_ties") else "layers" for name in layer_cases}
    for name, case in (core_cases | layer_cases).items():
        yield write_vector(format, families[name], f"{format}/{name}", build_vector(case))
    for path in sorted(DIRECTORY.glob(f"{format}/*-*.{format}")):
        stem = f"{format}/{path.stem}"
        yield write_vector(format, path.stem.partition("-")[0], stem, rerun_stored_vector(format, stem))


def describe_cpu():
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    model = re.search(r"model name\s*: (.*)", info)
    features = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "asimd") if flag in info.split()]
    return ", ".join([model[1] if model else platform.processor(), platform.machine(), *features])


def main():
    with np.errstate(all="ignore"):
        vectors = [
            *iter_entries("tflite", build_tflite_vector, core.build_tflite_cases(), layers.build_tflite_cases()),
            *iter_entries("onnx", build_onnx_vector, core.build_onnx_cases(), layers.build_onnx_cases()),
        ]
    sources = {
        "litert-ref": f"ai-edge-litert {importlib.metadata.version('ai-edge-litert')}, OpResolverType.BUILTIN_REF",
        "onnxruntime": f"onnxruntime {importlib.metadata.version('onnxruntime')}, CPU, ORT_DISABLE_ALL",
        "specification": "the specification's formula, in NumPy",
    }
    head = json.dumps({"format_version": FORMAT_VERSION, "cpu": describe_cpu(), "sources": sources}, indent=1)
    lines = ",\n".join(f"  {json.dumps(vector, default=to_json_value, allow_nan=False)}" for vector in vectors)
    (DIRECTORY / "manifest.json").write_text(f'{head[:-2]},\n "vectors": [\n{lines}\n ]\n}}\n')
    print(f"Wrote {len(vectors)} vectors.")


if __name__ == "__main__":
    main()
