"""The `Format` object, through which the rest of refkern uses this package."""

from refkern.execution.format import Format
from refkern.formats.tensorflow.metadata import get_node_metadata
from refkern.formats.tensorflow.ops import register
from refkern.formats.tensorflow.original_file import build_driver_options
from refkern.formats.tensorflow.plan import StatefulPlan
from refkern.formats.tensorflow.profiles import PROFILES
from refkern.formats.tensorflow.reader import read
from refkern.formats.tensorflow.writer import write
from refkern.ir.graph import Graph, Node


class _TensorFlowFormat(Format):
    def describe_unknown_op(self, node: Node) -> str:
        return _get_unsupported_reason(node) or super().describe_unknown_op(node)


def _get_unsupported_reason(node: Node, graph: Graph | None = None) -> str | None:
    return get_node_metadata(node).unsupported_reason


FORMAT = _TensorFlowFormat(
    "tensorflow",
    ".pb",
    register,
    PROFILES,
    read,
    write,
    _get_unsupported_reason,
    plan=StatefulPlan,
    build_original_file_options=build_driver_options,
)
