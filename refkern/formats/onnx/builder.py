"""Build a single-op model, for tests, golden vectors and `conform`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from refkern_kernels._arrays import Array


@dataclass(frozen=True)
class Constant:
    """An operand that is stored in the model as an initializer."""

    values: Any


def build_op_model(
    op: str,
    operands: Sequence[Array | Constant | None],
    *,
    opset: int = 21,
    domain: str = "",
    results: int | Sequence[bool] = 1,
    **attributes: Any,
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model and its feed.

    `results` is the number of outputs, or says for each output whether it is requested. An attribute with the
    name of one of these parameters takes a trailing underscore.
    """
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    feed = {name: np.asarray(x) for name, x in zip(names, operands) if name and not isinstance(x, Constant)}
    requested = [True] * results if isinstance(results, int) else results
    outputs = [f"y{i}" if is_requested else "" for i, is_requested in enumerate(requested)]
    attributes = {name.removesuffix("_"): value for name, value in attributes.items()}
    initializers = {name: np.asarray(x.values) for name, x in zip(names, operands) if isinstance(x, Constant)}
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, op, domain=domain, **attributes)],
        op,
        [_build_value_info(name, x) for name, x in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
        [numpy_helper.from_array(x, name) for name, x in initializers.items()],
    )
    versions = {"": 21} | {domain: 1 if "microsoft" in domain else opset}
    opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
    ir_version = max(4, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
    return onnx.shape_inference.infer_shapes(model), feed


def _build_value_info(name: str, x: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
