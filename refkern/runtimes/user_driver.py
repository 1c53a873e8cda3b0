"""Build a `RuntimeSpec` for a driver file of the user's. Only the worker executes the file; here it is parsed."""

import ast
import tokenize
from dataclasses import replace
from pathlib import Path

from refkern.errors import RefkernError
from refkern.formats import FORMAT_NAMES
from refkern.io.paths import parse_path
from refkern.runtimes import RUNTIMES, RuntimeSpec


def build_driver_spec(driver: str | Path, against: object = None) -> RuntimeSpec:
    """`against` may name the runtime that the driver wraps, whose tolerances and default options then apply.

    The result's `formats` is empty if neither declares any.
    """
    path = parse_path(driver, "driver")
    if against is not None and (not isinstance(against, str) or against not in RUNTIMES):
        raise RefkernError(f"With --driver, omit --against, or name the runtime that it wraps: {', '.join(RUNTIMES)}.")
    declarations = _read_declarations(path)
    providers = declarations.get("PROVIDERS", ())
    spec = RuntimeSpec(path.name if path.name not in RUNTIMES else f"./{path.name}", (), path.absolute(), "numpy")
    if against is not None:
        base = RUNTIMES[against]
        spec = replace(
            spec,
            name=base.name,
            formats=base.formats,
            package=base.package,
            options=base.options,
            options_for_constants=base.options_for_constants,
            returns_sequences=base.returns_sequences,
        )
    formats = declarations.get("FORMATS") or spec.formats
    return replace(spec, formats=formats, has_providers=bool(providers), provider_names=providers)


def read_driver_source(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def _read_declarations(path: Path) -> dict[str, tuple[str, ...]]:
    try:
        module = ast.parse(read_driver_source(path), path.name)
    except OSError as error:
        raise RefkernError(f"Cannot read the driver {path}: {error.strerror}.") from error
    except (SyntaxError, ValueError) as error:
        raise RefkernError(f"The driver {path} is not valid Python: {error}.") from error
    declarations = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if name in ("FORMATS", "PROVIDERS"):
                    declarations[name] = _parse_declaration(path, name, value)
    return declarations


def _parse_declaration(path: Path, name: str, value: ast.expr) -> tuple[str, ...]:
    items = value.elts if isinstance(value, ast.List | ast.Tuple | ast.Set) else [value]
    strings = [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)]
    if len(strings) < len(items) or (name == "FORMATS" and not set(strings) <= set(FORMAT_NAMES)):
        choices = ", ".join(FORMAT_NAMES) if name == "FORMATS" else "names"
        raise RefkernError(
            f"{name} in the driver {path} is {ast.unparse(value)}, expected a literal list of {choices}."
        )
    return tuple(dict.fromkeys(strings))
