"""Nodes and tensor names in the messages of lint findings."""

from collections.abc import Iterable, Sequence

from refkern.reporting.findings import NodeRef
from refkern.reporting.formatting import shorten_name


def format_node(node: NodeRef) -> str:
    return f"op {node.index} {node.op}" + (f" '{shorten_name(node.name)}'" if node.name else "")


def summarize_nodes(nodes: Sequence[NodeRef]) -> str:
    """The first node, and the count of the others."""
    return format_node(nodes[0]) + (f" and {len(nodes) - 1} more" if nodes[1:] else "")


def quote_names(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"
