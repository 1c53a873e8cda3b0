"""The import order of docs/architecture.md, and the other structural rules of the code base."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

# A package may import from itself and from the rows below it.
LAYERS = [
    {"__init__", "__main__", "cli", "onnx_backend"},
    {"commands", "page"},
    {"analysis.explanation", "analysis.conformance"},
    {"analysis.tuning"},
    {"analysis.verification"},
    {"analysis.equivalence"},
    {"analysis.nonfinite", "analysis.linter"},
    {"analysis.numerics", "analysis.__init__"},
    {"runtimes"},
    {"reporting"},
    {"model"},
    {"inputs"},
    {"formats"},
    {"execution"},
    {"io"},
    {"ir"},
    {"limits"},
    {"errors"},
    {"text"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
RUNTIME_PACKAGES = {
    "ai_edge_litert",
    "tflite_runtime",
    "tflite_micro",
    "onnxruntime",
    "openvino",
    "tensorflow",
    "keras",
}
SOURCES = sorted(ROOT.glob("refkern/**/*.py"))


def iter_imports(path):
    """The dotted names that a file imports at run time."""
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


def get_package(parts):
    return ".".join(parts[: 2 if parts[0] == "analysis" else 1])


def get_source_package(path):
    return get_package(path.relative_to(ROOT / "refkern").with_suffix("").parts)


@pytest.mark.parametrize("package", sorted({get_source_package(path) for path in SOURCES}))
def test_imports_follow_layer_order(package):
    violations = [
        (path.name, name)
        for path in SOURCES
        if get_source_package(path) == package
        for name in iter_imports(path)
        if name.startswith("refkern.")
        if (imported := get_package(name.split(".")[1:])) != package
        and DEPTH.get(imported, 0) < DEPTH[package] + (DEPTH[package] > 1)
    ]
    assert violations == []


def test_architecture_page_lists_the_layers_in_order():
    page = (ROOT / "docs" / "architecture.md").read_text()
    cells = re.findall(r"(?m)^\| (`[^|]+`) \|", page.partition("## Layers")[2].partition("\n## ")[0])
    names = [
        name.removesuffix(".py").strip("/").replace("/", ".") for cell in cells for name in re.findall("`(.+?)`", cell)
    ]
    depths = [DEPTH[name] for name in names]
    assert depths == sorted(depths)
    assert set(names) == {package for package in map(get_source_package, SOURCES) if "__" not in package}


def test_only_conformance_imports_a_concrete_format():
    violations = [
        (path.name, name)
        for path in ROOT.glob("refkern/analysis/**/*.py")
        if path.parent.name != "conformance"
        for name in iter_imports(path)
        if re.match(r"refkern\.formats\.(tflite|onnx|tensorflow)\b", name)
    ]
    assert violations == []


def test_kernels_import_no_format_and_no_runtime():
    imported = {name.split(".")[0] for path in ROOT.glob("kernels/**/*.py") for name in iter_imports(path)}
    assert not imported & {"refkern", "onnx", "tflite", "flatbuffers", "torch", *RUNTIME_PACKAGES}


def test_only_drivers_import_a_runtime():
    """The exception is TensorFlow, which is also needed to read Keras files."""
    for path in (path for path in SOURCES if path.parent.name != "drivers"):
        allowed = {"tensorflow", "keras"} if path.parent.name == "tensorflow" else set()
        assert not {name.split(".")[0] for name in iter_imports(path)} & (RUNTIME_PACKAGES - allowed), path
        assert not any(name.startswith("onnx.reference") for name in iter_imports(path)), path


def test_no_test_imports_another_test():
    violations = [
        (path.name, name)
        for path in ROOT.glob("tests/**/*.py")
        for name in iter_imports(path)
        if name.startswith("tests.") and ".test_" in name
    ]
    assert violations == []


def test_no_code_inspects_bytecode_or_stack_frames():
    pattern = re.compile(r"__code__|__closure__|f_locals|setprofile|settrace|_getframe|^import dis$", re.MULTILINE)
    assert [path.name for path in [*SOURCES, *ROOT.glob("kernels/**/*.py")] if pattern.search(path.read_text())] == []


def test_import_leaves_kernels_and_environment_unchanged():
    script = """
import os, tracemalloc, numpy as np, refkern_kernels
os.environ["REFKERN_MAX_ELEMENTS"] = "10"
environment = dict(os.environ)
tracemalloc.start()
import refkern.model, refkern.cli
assert tracemalloc.get_traced_memory()[1] < 16 << 20
assert dict(os.environ) == environment
assert refkern_kernels.dense(np.ones((2000, 1)), np.ones((1000, 1))).shape == (2000, 1000)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
