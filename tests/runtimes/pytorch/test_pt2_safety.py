"""A `.pt2` file cannot run code. Each payload would only create a marker file in the test's directory."""

import contextlib
import io
import json
import pickle
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from refkern.analysis.equivalence.pytorch_source import load_pytorch_source
from refkern.errors import RefkernError
from refkern.runtimes.drivers import pytorch_driver
from refkern.runtimes.pytorch.archive import read_pt2_file

X = np.float32([[1, 2]])
EXPECTED = [[11.0]]
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


class MarkerPayload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.fixture(scope="module")
def saved_archive():
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[3.0, 4.0]])
    torch.export.save(torch.export.export(model, (torch.from_numpy(X),)), file := io.BytesIO())
    return zipfile.ZipFile(file)


@pytest.fixture
def members(saved_archive):
    """The archive's members by name, with the JSON ones parsed."""
    contents = {name.partition("/")[2]: saved_archive.read(name) for name in saved_archive.namelist()}
    return {name: json.loads(content) if name.endswith(".json") else content for name, content in contents.items()}


@pytest.fixture
def marker(tmp_path):
    yield (path := tmp_path / "marker")
    assert not path.exists()


def write_archive(directory, members):
    with zipfile.ZipFile(path := directory / "model.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(f"model/{name}", content if isinstance(content, bytes) else json.dumps(content))
    return path


def get_graph(members):
    return members[GRAPH]["graph_module"]["graph"]


def serialize_payload(marker):
    torch.save(MarkerPayload(marker), file := io.BytesIO())
    return file.getvalue()


def build_call(target, **arguments):
    inputs = [{"name": name, "arg": argument, "kind": 1} for name, argument in arguments.items()]
    return {"target": target, "inputs": inputs, "outputs": [], "metadata": {}, "name": "payload"}


def run_driver(directory, members):
    """Call the worker's entry point in this process, which saves importing PyTorch again for each test."""
    model = read_pt2_file(write_archive(directory, members))
    (graph_path := directory / "graph.json").write_text(json.dumps(model.serialized_graph))
    values = {name: parameter.value for name, parameter in model.parameters.items()} | {model.interface.inputs[0]: X}
    options = {"input_names": model.interface.inputs, "max_iterations": 10}
    options["graph_outputs"] = list(model.output_values.values())
    return pytorch_driver.run(str(graph_path), values, ["recording"], options)["recording"]


def test_payload_is_live_under_torch_export_load(tmp_path, members):
    members["data/sample_inputs/model.pt"] = serialize_payload(tmp_path / "control")
    with contextlib.suppress(Exception):  # The payload returns no sample inputs.
        torch.export.load(write_archive(tmp_path, members))
    assert (tmp_path / "control").exists()


def test_code_in_unneeded_parts_is_not_run(tmp_path, members, marker, monkeypatch):
    code = f"open({str(marker)!r}, 'w').close()"
    (tmp_path / "payload_module.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    program, graph = members[GRAPH], get_graph(members)
    members["data/sample_inputs/model.pt"] = serialize_payload(marker)
    members["data/weights/model.pt"] = serialize_payload(marker)
    members["data/aotinductor/model/model.so"] = b"not a library"
    members["data/constants/opaque_obj_0"] = pickle.dumps(MarkerPayload(marker))
    unused_object = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    members["data/constants/model_constants_config.json"]["config"]["unused"] = unused_object
    program["guards_code"] = [code]
    graph["tensor_values"]["input"]["sizes"][0] = {"as_expr": {"expr_str": code, "hint": None}}
    graph["nodes"][0]["name"] = f"x = {code}; y"
    context = {"default_factory_module": "payload_module", "default_factory_name": "open", "dict_context": []}
    tree_spec = [1, {"type": "collections.defaultdict", "context": context, "children_spec": []}]
    signature = program["graph_module"]["module_call_graph"][0]["signature"]
    signature |= {"out_spec": json.dumps(tree_spec), "forward_arg_names": [f"x={code}"]}
    np.testing.assert_array_equal(run_driver(tmp_path, members)["nodes"][0]["results"]["linear"], EXPECTED)


def test_pickled_weight_is_refused(tmp_path, members, marker):
    members[WEIGHTS]["config"]["weight"]["use_pickle"] = True
    members["data/weights/weight_0"] = serialize_payload(marker)
    with pytest.raises(RefkernError, match="stores 'weight' as a pickle"):
        load_pytorch_source(write_archive(tmp_path, members))


def test_custom_object_is_refused(tmp_path, members, marker):
    members["data/constants/custom_obj_0"] = pickle.dumps(MarkerPayload(marker))
    spec = {"custom_obj": {"arg": {"name": "object", "class_fqn": "Payload"}, "custom_obj_name": "object"}}
    members[GRAPH]["graph_module"]["signature"]["input_specs"].append(spec)
    with pytest.raises(RefkernError, match="input of kind 'custom_obj'"):
        load_pytorch_source(write_archive(tmp_path, members))


@pytest.mark.parametrize("missing", [GRAPH, WEIGHTS])
def test_compiled_package_or_legacy_archive_is_refused(tmp_path, members, marker, missing):
    del members[missing]
    members["data/weights/model.pt"] = serialize_payload(marker)
    with pytest.raises(RefkernError, match=f"has no member {missing}"):
        load_pytorch_source(write_archive(tmp_path, members))


@pytest.mark.parametrize("stride", [2, -1, 2**62])
def test_weight_outside_its_storage_is_refused(tmp_path, members, stride):
    members[WEIGHTS]["config"]["weight"]["tensor_meta"]["strides"][1] = {"as_int": stride}
    with pytest.raises(RefkernError, match="lies outside its storage of 8 bytes"):
        load_pytorch_source(write_archive(tmp_path, members))


def test_truncated_file_is_refused(tmp_path, members):
    path = write_archive(tmp_path, members)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(RefkernError, match="truncated"):
        load_pytorch_source(path)


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("torch.save", "is not a tensor op"),
        ("torch.os.mkdir", "is not a tensor op"),
        ("_operator.call", "is not a tensor op"),
        ("torch.ops.load_library", "is not a tensor op"),
        ("torch.ops.higher_order.aoti_call_delegate", "is not a tensor op"),
        ("torch.ops.aten.save.default", "is not a tensor op of PyTorch"),
        ("torch.ops.aten._dir.clear", "is not a tensor op of PyTorch"),
        ("torch.ops.debugprims.load_tensor.default", "is a custom op"),
        ("torch.ops.aten.from_file.default", "takes the string argument 'filename'"),
    ],
)
def test_call_that_could_access_a_file_is_refused(tmp_path, members, marker, target, reason):
    call = build_call(target, filename={"as_string": str(marker)}, shared={"as_bool": True}, size={"as_int": 1})
    get_graph(members)["nodes"].insert(0, call)
    assert reason in run_driver(tmp_path, members)["failure"]["reason"]


def test_worker_refuses_a_call_inside_a_subgraph(tmp_path, members, marker):
    arguments = {"filename": {"as_string": str(marker)}, "shared": {"as_bool": True}, "size": {"as_int": 1}}
    nodes = [build_call("torch.ops.aten.from_file.default", **arguments)]
    body = {"as_graph": {"name": "body", "graph": {"inputs": [], "outputs": [], "nodes": nodes, "tensor_values": {}}}}
    block = build_call("torch.ops.higher_order.wrap_with_set_grad_enabled", enabled={"as_bool": False}, body=body)
    get_graph(members)["nodes"].insert(0, block)
    with pytest.raises(RefkernError, match=r"aten\.from_file 'payload'.*could name a file"):
        load_pytorch_source(write_archive(tmp_path, members)).record({"input": X})


def test_environment_without_pytorch_is_named(tmp_path, members):
    venv.create(tmp_path / "environment")
    source = load_pytorch_source(write_archive(tmp_path, members), python=str(tmp_path / "environment/bin/python"))
    with pytest.raises(RefkernError, match=r"Cannot start PyTorch.*pip install torch"):
        source.record({"input": X})
