"""Write docs/kernels.md and docs/support.md from the code. Run `python docs/generate.py` after changing an op."""

import ast
import importlib
import pkgutil
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType

import onnx

import refkern_kernels
from refkern.analysis.explanation.catalog import FORMAT_TITLES, Entry, list_entries
from refkern.analysis.explanation.error_bounds import BOUND_BY_KIND, describe_kernel_bound
from refkern.formats.onnx.schemas import OPSETS
from refkern.formats.tflite.versions import MAX_VERSIONS

CORE_KERNELS = [
    "convolution.conv",
    "normalization.batch_norm",
    "activation.prelu",
    "elementwise.add",
    "probability.softmax",
]
NOTICE = "<!-- Written by docs/generate.py from the code. Change that, and not this page. -->"
VERIFICATION_BY_KIND = {
    "rounded": "bound",
    "native": "bound",
    "exact": "exact",
    "quantized": "rule",
    "random": "random",
}


def build_pages() -> dict[str, str]:
    entries = list_entries()
    parts = {"kernels.md": build_kernel_reference(entries), "support.md": build_support_page(entries)}
    return {name: "\n\n".join([NOTICE, *paragraphs]) + "\n" for name, paragraphs in parts.items()}


def build_kernel_reference(entries: list[Entry]) -> Iterator[str]:
    entries_by_kernel: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        for kernel in entry.all_kernels:
            entries_by_kernel[kernel.name].append(entry)
    names = [module.name for module in pkgutil.iter_modules(refkern_kernels.__path__) if module.name[0] != "_"]
    modules = {name: importlib.import_module(f"refkern_kernels.{name}") for name in names}
    sections = {name: dict(iter_sections(name, module, entries_by_kernel)) for name, module in modules.items()}

    yield "# Kernel reference"
    yield (
        "Every public function of `refkern_kernels`, with its docstring. The examples run as tests. "
        "[kernels/README.md](../kernels/README.md) gives a reading order, and `refkern explain OP` adds the source. "
        "In an error bound, r is the result and the unit is u, which is 2^-24 for float32."
    )
    yield "## Core ops"
    yield "Convolution, batch norm, PReLU, add and softmax. All other kernels follow [by module](#modules)."
    for kernel_name in CORE_KERNELS:
        yield sections[kernel_name.partition(".")[0]][kernel_name]
    yield "## Modules"
    rows = [(f"[{name}](#{name})", (module.__doc__ or "").partition("\n")[0]) for name, module in modules.items()]
    yield format_table(["Module", "Subject"], rows)
    for name, module in modules.items():
        yield f"## {name}"
        yield from format_docstring((module.__doc__ or "").strip())
        yield f"Source: [{name}.py](../kernels/refkern_kernels/{name}.py)"
        for kernel_name in CORE_KERNELS:
            if sections[name].pop(kernel_name, None):
                yield f"[{kernel_name}](#{kernel_name.replace('.', '')}) is among the core ops."
        yield from sections[name].values()


def iter_sections(
    module_name: str, module: ModuleType, entries_by_kernel: dict[str, list[Entry]]
) -> Iterator[tuple[str, str]]:
    """The qualified name and the section of each public function and class that a module defines."""
    for node in ast.parse(Path(module.__file__ or "").read_text(encoding="utf-8")).body:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
            continue
        name = f"{module_name}.{node.name}"
        paragraphs = [f"### {name}"]
        if isinstance(node, ast.FunctionDef):
            for parameter in ast.walk(node.args):
                if isinstance(parameter, ast.arg):
                    parameter.annotation = None
            paragraphs.append(f"`{node.name}({ast.unparse(node.args)})`")
        paragraphs += format_docstring(ast.get_docstring(node))
        if hasattr(kernel := getattr(module, node.name), "bound"):
            bound = describe_kernel_bound(kernel).partition(" (kernels/")[0].rstrip(".")
            paragraphs.append(f"Error bound for {escape_markdown(bound)}.")
        ops_by_format: dict[str, dict[str, None]] = defaultdict(dict)
        for entry in entries_by_kernel.get(name, ()):
            ops_by_format[FORMAT_TITLES[entry.format]][entry.adapter.op] = None
        if usages := [f"{title} {', '.join(ops)}" for title, ops in ops_by_format.items()]:
            paragraphs.append(f"Used by {'; '.join(usages)}.")
        yield name, "\n\n".join(paragraphs)


def format_docstring(docstring: str | None) -> Iterator[str]:
    for paragraph in filter(None, (docstring or "").split("\n\n")):
        if paragraph.startswith((" ", ">>>")):
            yield f"```{'text' if paragraph.startswith(' ') else 'pycon'}\n{textwrap.dedent(paragraph)}\n```"
        else:
            yield escape_markdown(paragraph)


def escape_markdown(text: str) -> str:
    """Keep the stars and angle brackets of formulas from being read as markup."""
    parts = text.split("`")
    parts[::2] = [part.replace("*", r"\*").replace("<", r"\<") for part in parts[::2]]
    return "`".join(parts)


def build_support_page(entries: list[Entry]) -> Iterator[str]:
    by_format = {name: [entry for entry in entries if entry.format == name] for name in FORMAT_TITLES}
    counts = [
        f"[{FORMAT_TITLES[name]}](#{name}) {len({e.adapter.op for e in group})}" for name, group in by_format.items()
    ]
    yield "# Supported ops"
    yield f"Ops by format: {', '.join(counts)}. An op, version, type or attribute that is not implemented is an error."
    yield "The Verification column says how `refkern check` verifies a runtime. `refkern explain OP` gives the details."
    yield format_table(
        ["Verification", "Meaning"],
        {VERIFICATION_BY_KIND.get(kind, kind): text for kind, text in BOUND_BY_KIND.items()}.items(),
    )

    yield "## TFLite"
    yield (
        "Types are those of the operand that selects the kernel: the weights of a convolution or matrix product, and "
        "mostly the first otherwise. A q marks a quantized type. A Flex op runs if its TensorFlow op is listed below."
    )
    yield format_ops_table(by_format["tflite"], ["Versions", "Types"], lambda e: [format_versions(e), format_types(e)])
    yield "## ONNX"
    yield (
        "An op takes the types that its schema allows at the model's opset. "
        "It has several rows where its semantics changed."
    )
    schema_versions: dict[tuple[str, str], list[int]] = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        schema_versions[schema.domain, schema.name].append(schema.since_version)
    yield format_ops_table(
        by_format["onnx"], ["Opsets"], lambda e: [format_opsets(e, by_format["onnx"], schema_versions)]
    )
    yield "## TensorFlow"
    yield format_ops_table(by_format["tensorflow"], [], lambda e: [])


def format_ops_table(group: list[Entry], headers: list[str], build_cells: Callable[[Entry], list[str]]) -> str:
    def build_row(entry: Entry) -> list[str]:
        adapter = entry.adapter
        name = f"`{adapter.op}`" + f" ({adapter.domain})" * bool(adapter.domain)
        return [name, *build_cells(entry), VERIFICATION_BY_KIND.get(adapter.kind, adapter.kind), entry.source.summary]

    sorted_entries = sorted(group, key=lambda e: (e.adapter.domain, e.adapter.op, e.adapter.since, format_types(e)))
    return format_table(["Op", *headers, "Verification", "Meaning"], map(build_row, sorted_entries))


def format_versions(entry: Entry) -> str:
    return "any" if entry.adapter.domain else format_range(1, MAX_VERSIONS.get(entry.adapter.op, 1))


def format_types(entry: Entry) -> str:
    return " ".join(sorted(entry.adapter.types)) or "any"


def format_opsets(entry: Entry, group: list[Entry], schema_versions: dict[tuple[str, str], list[int]]) -> str:
    adapter, key = entry.adapter, (entry.adapter.domain, entry.adapter.op)
    if adapter.domain not in OPSETS:
        return f"from {adapter.since}"
    known = OPSETS[adapter.domain]
    later = [
        e.adapter.since for e in group if (e.adapter.domain, e.adapter.op) == key and e.adapter.since > adapter.since
    ]
    first = max(known[0], adapter.since, min(schema_versions[key], default=1))
    return format_range(first, min(later, default=known[-1] + 1) - 1)


def format_range(first: int, last: int) -> str:
    return str(first) if first >= last else f"{first} to {last}"


def format_table(headers: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [
        headers,
        ["---"] * len(headers),
        *([escape_markdown(cell).replace("|", r"\|") for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    for name, text in build_pages().items():
        (Path(__file__).parent / name).write_text(text, encoding="utf-8")
