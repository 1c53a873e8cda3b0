"""Record a release's interface and files in a directory named after its version.

Run it as a script, with that release installed: python tests/stored/record.py VERSION
"""

import contextlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from scenarios import INT8_CONV, SCENARIOS, describe_callable, list_key_paths, prepare_directory

import refkern
from refkern.cli import commands

# Infrastructure that the kernel reference listed, and that is no part of the interface.
WITHDRAWN = re.compile(
    r"(arrays|blockwise|compiled|layers|parallel)\..*"
    r"|convolution\.depthwise_(pixels|sums)|products\.(Weights|multiply_in_runs|multiply_rows)"
)
PYTHON_NAMES = [
    *(f"refkern:{name}" for name in refkern.__all__ if name.islower()),
    "refkern:Model.run",
    "refkern:Model.reset",
    "refkern.page:write_page",
    *(f"refkern.onnx_backend:{name}" for name in ("prepare", "run_model", "run_node", "supports_device")),
]
OUTPUT_MODELS = {
    "tflite": INT8_CONV,
    "onnx": "failures/where_as_mul/healthy.onnx",
    "pb": "failures/where_as_mul/source.pb",
}


def describe_interface():
    reference = (Path(refkern.__file__).parents[1] / "docs" / "kernels.md").read_text()
    kernels = [name for name in re.findall(r"^### (\S+)$", reference, re.MULTILINE) if not WITHDRAWN.fullmatch(name)]
    paths = PYTHON_NAMES + [f"refkern_kernels.{name.replace('.', ':')}" for name in kernels]
    flags = {
        name: [flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")]
        for name, command in commands.commands.items()
    }
    return {"flags": flags, "callables": {path: describe_callable(path) for path in paths}}


def write_json_lines(path, mapping):
    path.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in mapping.items()) + "\n}\n")


def record_release(directory):
    directory.mkdir(exist_ok=True)
    (directory / "interface.json").write_text(json.dumps(describe_interface(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        prepare_directory(Path(working_directory))
        write_json_lines(directory / "reports.json", {name: run().to_json() for name, run in SCENARIOS.items()})
        shutil.copytree("wrong_op", directory / "reproducers" / "wrong_op", dirs_exist_ok=True)
        for suffix, model in OUTPUT_MODELS.items():
            refkern.extract(model, op="0" if suffix == "tflite" else "0..99", output=directory / "reproducers" / suffix)
        refkern.run(INT8_CONV, keep_all=True, output=directory / "conv_2d_int8.all.npz")
        manifest = json.loads(Path("golden/manifest.json").read_text())
        # One vector for each distinct set of keys.
        distinct = {frozenset(list_key_paths(vector | {"attributes": {}})): vector for vector in manifest["vectors"]}
        manifest["vectors"] = list(distinct.values())
        write_json_lines(directory / "golden_manifest.json", manifest)


if __name__ == "__main__":
    record_release(Path(__file__).resolve().parent / sys.argv[1])
