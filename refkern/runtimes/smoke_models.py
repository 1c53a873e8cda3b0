"""Trivial models that every working installation of a runtime runs."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from refkern.formats import load_format
from refkern_kernels._arrays import Array


def build_smoke_models(
    format_name: str, get_scratch_path: Callable[[str], Path]
) -> Iterator[tuple[Path, dict[str, Array], tuple[str, ...]]]:
    """The path, inputs and output names of two one-op models, so that one faulty kernel cannot fail both."""
    model_format = load_format(format_name)
    for op in "Add", "Mul":
        content, inputs = _build_binary_op(format_name, op, np.ones(4, np.float32))
        path = get_scratch_path(model_format.suffix)
        path.write_bytes(content)
        (graph,) = model_format.read(content).signatures.values()
        yield path, inputs, graph.outputs


def _build_binary_op(format_name: str, op: str, x: np.ndarray) -> tuple[bytes, dict[str, Array]]:
    if format_name == "onnx":
        from refkern.formats.onnx import builder as onnx_builder

        proto, inputs = onnx_builder.build_op_model(op, [x, x], opset=13)
        proto.ir_version = 7  # Old runtimes refuse a later one before they run anything.
        return proto.SerializeToString(), inputs
    if format_name == "tflite":
        from refkern.formats.tflite import builder, writer

        graph, inputs = builder.build_op_model(
            op.upper(), [builder.make_input(x)] * 2, [builder.make_output(x.dtype, shape=x.shape)]
        )
        return writer.write(graph), inputs
    from refkern.formats.tensorflow import builder as tensorflow_builder

    return tensorflow_builder.build_op_model(op, [x, x])
