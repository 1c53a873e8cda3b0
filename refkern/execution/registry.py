"""How an op is declared: one function, its adapter, registered under the op's name and first version.

    @register("Softmax", since=13, category=OpCategory.SOFTMAX, kernel=probability.softmax)
    def softmax(op, x, *, axis=-1): ...

Operands are positional and attributes are keywords with the format's defaults, so the signature itself
states what is implemented. `op` is the node's `OpContext`.
"""

import functools
import importlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from refkern.ir.graph import Node
from refkern.ir.traits import OpCategory, OpKind, OpTraits
from refkern_kernels._arrays import Decorator

Function = Callable[..., Any]


@dataclass(frozen=True)
class Adapter:
    op: str
    function: Function
    kind: OpKind
    since: int = 0
    domain: str = ""
    category: OpCategory = OpCategory.OTHER
    kernels: tuple[Function, ...] = ()  # The kernels that define the op, the main one first. `explain` shows them.
    rules: tuple[str, ...] = ()  # The fields of the profile that select its integer rounding.
    types: frozenset[str] = frozenset()  # The `Tensor.type_name`s that it accepts; empty for all.
    typed_by: int = 0  # The index of the operand whose type selects among the op's adapters.
    # tie(op, outputs, *operands, **attributes): whether `outputs`, which differ from the adapter's, are valid too.
    tie: Callable[..., bool] | None = None
    # Whether some output elements may hold any value. The adapter then copies those from `op.captured_outputs`.
    is_partly_unspecified: bool = False

    def __call__(self, op: Any, /, *operands: Any, **attributes: Any) -> Any:
        return self.function(op, *operands, **attributes)

    def get_unsupported_reason(self, node: Node) -> str | None:
        """Why the function's signature does not accept the node's inputs and attributes; None if it does."""
        if _accepts_arguments(self.function, len(node.inputs), tuple(node.attributes)):
            return None
        return _describe_mismatch(inspect.signature(self.function), node)


@functools.lru_cache(maxsize=4096)
def _accepts_arguments(function: Function, input_count: int, attribute_names: tuple[str, ...]) -> bool:
    signature = inspect.signature(function)
    try:
        signature.bind(None, *range(input_count), **dict.fromkeys(attribute_names))
    except TypeError:
        return False
    return True


def _describe_mismatch(signature: inspect.Signature, node: Node) -> str:
    _, *parameters = signature.parameters.values()
    keywords = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    unknown = [name for name in node.attributes if name not in keywords]
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        return f"attribute '{unknown[0]}' is not implemented"
    if missing := [name for name, p in keywords.items() if p.default is p.empty and name not in node.attributes]:
        return f"required attribute '{missing[0]}' is missing"
    operands = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    minimum, maximum = sum(p.default is p.empty for p in operands), len(operands)
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return f"expected at least {minimum} inputs, got {len(node.inputs)}"
    return f"expected {minimum if minimum == maximum else f'{minimum} to {maximum}'} inputs, got {len(node.inputs)}"


def build_plain_adapter(function: Function, description: str, operand_count: int | None = None) -> Function:
    """The adapter of an op that is a function of 1 operand, of 2, or with None of as many as its schema allows."""
    adapters: dict[int | None, Function] = {
        1: lambda op, x: function(x),
        2: lambda op, a, b: function(a, b),
        None: lambda op, *operands: function(*operands),
    }
    adapters[operand_count].__doc__ = description
    return adapters[operand_count]


class Registry:
    """The adapters of one format, collected from every module of its `ops` package."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._adapters: dict[tuple[str, str], list[Adapter]] = defaultdict(list)
        self._categories: dict[tuple[str, str], OpCategory] = {}

    def __call__(
        self,
        *ops: str,
        kind: OpKind = "rounded",
        since: int = 1,
        domain: str = "",
        category: OpCategory = OpCategory.OTHER,
        kernel: Function | tuple[Function, ...] = (),
        rules: str = "",
        types: str = "",
        typed_by: int = 0,
        tie: Callable[..., bool] | None = None,
        is_partly_unspecified: bool = False,
    ) -> Decorator:
        """Register the decorated function as the adapter of `ops`. `rules` and `types` are space-separated."""
        kernels = kernel if isinstance(kernel, tuple) else (kernel,)
        fields = kind, since, domain, category, kernels, tuple(rules.split()), frozenset(types.split()), typed_by, tie

        def register[F: Function](function: F) -> F:
            for op in ops:
                self._adapters[domain, op].append(Adapter(op, function, *fields, is_partly_unspecified))
            return function

        return register

    def declare(self, *ops: str, category: OpCategory, domain: str = "") -> None:
        """Give ops that are not implemented a category, so that `lint` still recognizes them."""
        self._categories |= {(domain, op): category for op in ops}

    def unregister(self, op: str, domain: str) -> None:
        self._all_adapters.pop((domain, op), None)

    @functools.cached_property
    def _all_adapters(self) -> dict[tuple[str, str], list[Adapter]]:
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{module.name}")
        return self._adapters

    def __iter__(self) -> Iterator[Adapter]:
        return (adapter for key in sorted(self._all_adapters) for adapter in self._all_adapters[key])

    def find_candidates(self, node: Node) -> list[Adapter]:
        """The adapters of the newest version that is not above the node's, one per group of types."""
        eligible = [a for a in self._all_adapters.get((node.domain, node.op), ()) if a.since <= node.version]
        newest = max((adapter.since for adapter in eligible), default=0)
        return [adapter for adapter in eligible if adapter.since == newest]

    def get_traits(self, node: Node) -> OpTraits:
        if candidates := self.find_candidates(node):
            return OpTraits(candidates[0].category, frozenset(adapter.kind for adapter in candidates))
        return OpTraits(self._categories.get((node.domain, node.op), OpCategory.OTHER))
