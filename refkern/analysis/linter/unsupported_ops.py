"""Ops that refkern, or any runtime, cannot run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from refkern.analysis.linter.formatting import summarize_nodes
from refkern.analysis.linter.scope import build_refs
from refkern.ir.graph import Node
from refkern.model import Model
from refkern.reporting.findings import Attribution, Finding, Severity

# ONNX Runtime defines these in the standard's own domain.
_UNOFFICIAL_ONNX_OPS = frozenset(
    {
        "Affine",
        "Crop",
        "DynamicSlice",
        "ImageScaler",
        "ParametricSoftplus",
        "Scale",
        "ScaledTanh",
        "SimplifiedLayerNormalization",
    }
)


@dataclass(kw_only=True, eq=False)
class UnsupportedOp(Finding):
    kind = "unsupported-op"
    severity: Severity = "warning"
    reason: str
    accepts_plugins: bool = False

    def format_lines(self) -> Iterable[str]:
        yield f"refkern cannot run {summarize_nodes(self.nodes)}: {self.reason}."
        plugin_hint = ", or register a custom op with --plugin" if self.accepts_plugins else ""
        yield f"Export with the standard ops that `refkern ops` lists{plugin_hint}."


@dataclass(kw_only=True, eq=False)
class UnconvertedOp(Finding):
    kind = "unsupported-op"
    attribution: Attribution = "converter"

    def format_lines(self) -> Iterable[str]:
        yield f"{self.nodes[0].op} is not an ONNX op, so no runtime loads this file: {summarize_nodes(self.nodes)}."
        yield "The converter left it unconverted. Rewrite that layer with other ops, or use a newer converter."


def find_unsupported_ops(model: Model) -> Iterator[Finding]:
    """One finding per op and reason."""
    groups = defaultdict(list)
    for node, reason in model.format.find_unsupported_nodes(model.graph).items():
        groups[node.op, reason].append(node)
    for (_, reason), nodes in groups.items():
        if model.format.name == "onnx" and not _is_onnx_op(nodes[0]):
            yield UnconvertedOp(nodes=build_refs(nodes))
        else:
            yield UnsupportedOp(nodes=build_refs(nodes), reason=reason, accepts_plugins=model.format.name == "tflite")


def _is_onnx_op(node: Node) -> bool:
    from onnx import defs

    return bool(node.domain or node.subgraphs) or defs.has(node.op) or node.op in _UNOFFICIAL_ONNX_OPS
