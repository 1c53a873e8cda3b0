"""The `Format` of TFLite."""

from refkern.errors import UnsupportedError
from refkern.execution.format import Format
from refkern.execution.registry import Adapter
from refkern.formats.tflite.integer_layers import get_integer_layer
from refkern.formats.tflite.mixed_precision import TOOLS
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.profiles import PROFILES
from refkern.formats.tflite.reader import read
from refkern.formats.tflite.unrounded import compute_unrounded, get_float_equivalent
from refkern.formats.tflite.versions import find_unsupported_tensor, get_unsupported_reason
from refkern.formats.tflite.writer import write
from refkern.ir.graph import Graph, Node
from refkern.ir.traits import OpTraits


class TFLiteFormat(Format):
    # The flex module is imported on demand, so that only models with Flex ops load TensorFlow's adapters.

    def _is_flex_op(self, node: Node) -> bool:
        return bool(node.domain) and node.op.startswith("Flex") and not self.registry.find_candidates(node)

    def get_traits(self, node: Node) -> OpTraits:
        if self._is_flex_op(node):
            from refkern.formats.tflite.flex import get_flex_traits

            return get_flex_traits(node)
        return super().get_traits(node)

    def get_adapter(self, node: Node, graph: Graph) -> Adapter:
        if self._is_flex_op(node):
            from refkern.formats.tflite.flex import build_flex_adapter

            return build_flex_adapter(node, graph)
        # Before the adapter is selected by type: a tensor with unsupported quantization looks unquantized.
        if reason := find_unsupported_tensor(node, graph):
            raise UnsupportedError(reason)
        return super().get_adapter(node, graph)


FORMAT = TFLiteFormat(
    "tflite",
    ".tflite",
    register,
    PROFILES,
    read,
    lambda _, graph: write(graph),
    get_unsupported_reason,
    compute_unrounded=compute_unrounded,
    has_stale_tensors=True,
    get_integer_layer=get_integer_layer,
    get_float_equivalent=get_float_equivalent,
    mixed_precision=TOOLS,
)
