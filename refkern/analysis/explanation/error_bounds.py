"""The error bound that `check` applies to an op, as text. The formulas are quoted from the rules' source."""

import ast
import functools
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from refkern.analysis.explanation.catalog import Entry, strip_partial
from refkern.analysis.explanation.source import Source
from refkern.analysis.numerics.quantized import DOUBLE_ROUNDING_ERROR
from refkern.execution.registry import Function
from refkern.runtimes.allowances import ALLOWANCES
from refkern_kernels import accuracy, bounded, products

_FLOAT_BOUND = (
    "Integers are exact. The error bound of a float result r is the sum of the errors of its operations, "
    "in units of u (2^-24 for float32, 2^-11 for float16)."
)
BOUND_BY_KIND = {
    "exact": "Exact: the op rounds nothing, so a runtime must give identical values.",
    "random": "Random: runtimes use different generators, so the values are not compared.",
    "control": "The op runs subgraphs or keeps state, and has no arithmetic of its own.",
    "quantized": "Quantized values must equal those of a known rounding rule, or else be as close to the unrounded "
    f"result as those are (the bound is at least {DOUBLE_ROUNDING_ERROR} LSB).",
    "rounded": _FLOAT_BOUND,
    "native": _FLOAT_BOUND,
}
_SUMS = (np.sum, np.mean, np.cumsum, np.matmul, np.einsum, products.matmul)
_OPERATORS = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.MatMult: np.matmul}


def describe_error_bound(entry: Entry) -> list[str]:
    """The rule for the adapter's kind, then the details of this op."""
    adapter = entry.adapter
    lines = [BOUND_BY_KIND[adapter.kind], *_describe_rounding_rules(entry)]
    if adapter.kind in ("rounded", "native"):
        visited: set[object] = set()
        for source in (*entry.kernels, entry.source):
            lines += _describe_operations(source.function, visited)
    if adapter.tie:
        lines.append("Where values tie, each of the equal choices is correct.")
    return list(dict.fromkeys(lines))


def describe_kernel_bound(kernel: Function) -> str:
    """The rule that a kernel's error-bound decorator declares."""
    rule = vars(kernel)["bound"]
    function = strip_partial(rule)
    if function in (bounded._products, bounded._weighted_sum):
        return _describe_sum_bound()
    if function is bounded._monotonic:
        return f"{kernel.__name__}: 0, as it rounds nothing"
    if function is bounded._bound_declared:
        return f"{kernel.__name__}: {_format_formula(rule.args[0])}"
    return f"{kernel.__name__}: {Source(function).summary or 'a custom rule'} ({Source(function).location})"


def _describe_rounding_rules(entry: Entry) -> Iterator[str]:
    for field, by_runtime in entry.rules.items():
        runtimes_by_rule = defaultdict(list)
        for runtime, rule in by_runtime.items():
            runtimes_by_rule[str(rule)].append(runtime)
        for description, runtimes in runtimes_by_rule.items():
            scope = ", ".join(runtimes) if len(runtimes_by_rule) > 1 else "every runtime"
            yield f"{field.replace('_', ' ')}, in {scope}: {description}"


def _describe_operations(function: Function, visited: set[object]) -> Iterator[str]:
    """The error of `function`; or, if it declares none, the error of each operation in its source."""
    if function in visited:
        return
    visited.add(function)
    if rule := getattr(function, "bound", None):
        yield describe_kernel_bound(function)
        if strip_partial(rule) is bounded._bound_declared:
            yield from _describe_allowances(rule.args[1])
    elif isinstance(function, np.ufunc) and function in accuracy.FUNCTION_ERRORS:
        yield f"{function.__name__}: {_format_ufunc_bound(function)}"
        yield from _describe_allowances(accuracy.UFUNC_FUNCTIONS.get(function))
    elif function in _SUMS:
        yield _describe_sum_bound()
    elif inspect.isfunction(function) and (definition := _find_definition(function)):
        source = Source(function)
        for node in ast.walk(definition):
            if isinstance(node, ast.Call) and _resolve_name(node.func, source) is bounded.slack:
                yield f"{function.__name__} also allows {_format_slack(node.args[1], source)}"
            elif operation := _get_operation(node, source):
                yield from _describe_operations(operation, visited)


def _get_operation(node: ast.AST, caller: Source) -> Function | None:
    """The NumPy function, kernel or local helper that a syntax node applies."""
    if isinstance(node, ast.BinOp | ast.AugAssign):
        return _OPERATORS.get(type(node.op))
    if not isinstance(node, ast.Call):
        return None
    function = _resolve_name(node.func, caller)
    if function is None and isinstance(node.func, ast.Attribute):  # An array method, such as `x.sum()`.
        function = vars(np).get(node.func.attr)
    if not callable(function) or isinstance(function, type):
        return None
    callee = Source(function)
    is_public_kernel = callee.is_kernel and "._" not in callee.module and callee.module != bounded.__name__
    return function if callee.is_numpy or is_public_kernel or callee.module == caller.module else None


def _resolve_name(node: ast.expr, source: Source) -> object:
    """The module-level object that `name` or `module.name` refers to in a function, or None."""
    if isinstance(node, ast.Name):
        return vars(sys.modules[source.module]).get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(module := _resolve_name(node.value, source), ModuleType):
        return getattr(module, node.attr, None)
    return None


def _describe_sum_bound() -> str:
    formula = " ".join(Source(accuracy.sum_error).formula.split())
    return f"a sum, whose magnitude is the sum of its terms' absolute values: {formula}"


def _describe_allowances(key: accuracy.Function | None) -> Iterator[str]:
    runtimes_by_allowance = defaultdict(list)
    for runtime, allowances in ALLOWANCES.items():
        if key and key in allowances:
            runtimes_by_allowance[allowances[key]].append(runtime)
    for allowance, runtimes in runtimes_by_allowance.items():
        relative = f"{allowance.relative:g} * abs(r) + " if allowance.relative else ""
        yield f"{key} in {', '.join(runtimes)} gets {relative}{allowance.absolute:g} more: {allowance.reason}"


def _format_ufunc_bound(ufunc: np.ufunc) -> str:
    """A bound that is proportional to the result is evaluated, because its source does not show the factor."""
    rule = accuracy.FUNCTION_ERRORS[ufunc]
    factor, *others = {float(rule(r, *[r] * ufunc.nin) / r) for r in np.array([2.0**-20, 2.0, 2.0**20])}
    return _format_formula(rule) if others else f"{factor:g} * abs(r)".removeprefix("1 * ")


def _format_slack(units: ast.expr, source: Source) -> str:
    if isinstance(units, ast.Lambda):
        return _simplify_expression(ast.unparse(units.body))
    return f"{ast.unparse(units)}() in {source.location}"


def _format_formula(rule: Function) -> str:
    """The expression that a rule returns, followed by the rules that it calls."""
    definition, source = _find_definition(rule), Source(rule)
    if definition is None:
        return rule.__name__
    statements = definition.body if isinstance(definition.body, list) else [definition.body]
    text = "; ".join(map(ast.unparse, statements))
    for node in ast.walk(definition):
        callee = _resolve_name(node.func, source) if isinstance(node, ast.Call) else None
        if inspect.isfunction(callee) and callee.__module__ == source.module:
            parameters = ", ".join(inspect.signature(callee).parameters)
            text += f", where {callee.__name__}({parameters}) = {_format_formula(callee)}"
    return _simplify_expression(text)


def _simplify_expression(expression: str) -> str:
    return re.sub(r"np\.|return |\b_", "", re.sub(r"value_of(?:\((\w+)\))?", r"\1", expression))


def _find_definition(function: Function) -> ast.FunctionDef | ast.Lambda | None:
    """The syntax tree of one of refkern's functions."""
    source = Source(function)
    if not source.module.startswith(("refkern.", "refkern_kernels.")):
        return None
    return _index_definitions(source.module).get((function.__name__, source.line))


@functools.cache
def _index_definitions(module: str) -> dict[tuple[str, int], ast.FunctionDef | ast.Lambda]:
    """Each function of a module by its name and its first line, decorators included."""
    definitions: dict[tuple[str, int], ast.FunctionDef | ast.Lambda] = {}
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            definitions[node.name, first_line] = node
        elif isinstance(node, ast.Lambda):
            definitions.setdefault(("<lambda>", node.lineno), node)
    return definitions
