"""The errors that mean "refkern could not do the job". The command line prints them and exits with 2."""

from typing import TYPE_CHECKING

from refkern.text import escape_line

if TYPE_CHECKING:
    from refkern.ir.graph import Node


class RefkernError(Exception):
    """Its message gives the cause and what to do about it."""


class UnsupportedError(RefkernError):
    """The model uses an op, version, type or attribute that refkern does not implement."""


class NodeError(RefkernError):
    """Executing `node` failed. For a node with subgraphs, `__cause__` is the error of the node inside."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(node, reason)
        self.node, self.reason = node, reason

    def __str__(self) -> str:
        return escape_line(f"{self.node}: {self.reason}")


class UnsupportedNodeError(NodeError, UnsupportedError):
    """The adapter found, only once it had the operands, that it does not implement this case."""


class ComputationError(NodeError):
    """The node's operands or attributes are invalid for its op, such as shapes that do not match."""

    def __str__(self) -> str:
        return escape_line(f"{self.node} cannot be computed: {self.reason}")


class NothingVerifiedError(RefkernError, AssertionError):
    """`raise_for_errors` was called on a report whose coverage is 0, which must fail a test as an error does."""
