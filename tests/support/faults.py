"""Fault injection: the interpreter as a runtime in which one node's result is corrupted.

Each fault takes (executor, operands, result) and returns the corrupted result, or None if it does not apply to the op.
"""

from dataclasses import replace

import numpy as np

from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import is_float_array

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "Conv")


def round_weights_to_float16(executor, operands, y):
    if executor.node.op not in (*CONVOLUTIONS, "FULLY_CONNECTED", "Gemm") or not is_float_array(y):
        return None
    return executor([operands[0], operands[1].astype(np.float16).astype(np.float32), *operands[2:]])[0]


def scale_one_channel(executor, operands, y):
    """A gain of 1.01 on the channel with the largest value."""
    if not is_float_array(y) or y.ndim < 2:
        return None
    y = y.copy()
    channels = np.moveaxis(y, executor.context.format.image_channel_axis, 0)
    channels[np.abs(channels).reshape(len(channels), -1).max(axis=1, initial=0).argmax()] *= np.float32(1.01)
    return y


def shift_padding(executor, operands, y):
    """Every window starts one row later, as if the top padding were at the bottom."""
    if executor.node.op not in CONVOLUTIONS or y.ndim != 4:
        return None
    x, quantization = operands[0].copy(), executor.inputs[0].quantization
    rows = np.moveaxis(x, 2 if executor.node.op == "Conv" else 1, 0)
    rows[:-1], rows[-1] = rows[1:].copy(), quantization.zero_point[0] if quantization else 0
    return executor([x, *operands[1:]])[0]


def change_epsilon(executor, operands, y):
    if executor.node.op != "BatchNormalization":
        return None
    epsilon = 1e-3 if executor.node.attributes.get("epsilon", 1e-5) < 1e-4 else 1e-5
    node = replace(executor.node, attributes=executor.node.attributes | {"epsilon": epsilon})
    return NodeExecutor(node, executor.graph, executor.context)(operands)[0]


def truncate_result(executor, operands, y):
    if executor.adapter.kind != "quantized" or y.dtype.kind not in "iu" or y.size < 32:
        return None
    unrounded = (executor.context.format.compute_unrounded(executor, operands) or [None])[0]
    if unrounded is None:
        return None
    return np.floor(unrounded + 1e-6).clip(np.iinfo(y.dtype).min, np.iinfo(y.dtype).max).astype(y.dtype)


def add_one_lsb(executor, operands, y):
    if executor.adapter.kind != "quantized" or y.dtype.kind not in "iu":
        return None
    return np.minimum(y.astype(np.int64) + 1, np.iinfo(y.dtype).max).astype(y.dtype)


FAULTS = [round_weights_to_float16, scale_one_channel, shift_padding, change_epsilon, truncate_result, add_one_lsb]


def capture_with_fault(model, inputs, fault=None, node_index=None):
    """Every tensor of a run in which `fault` is injected at the node with `node_index`."""

    def inject(executor, operands, results, frame):
        if executor.node.index == node_index and frame.parent is None:
            results[0] = fault(executor, operands, results[0])

    return model.clone().run(inputs, keep_all=True, observer=inject)


def find_injection_targets(model, inputs, fault):
    """The indices of the nodes whose output `fault` would change."""
    indices = []

    def record_target(executor, operands, results, frame):
        if frame.parent is None and results and not executor.is_folded:
            corrupted = fault(executor, operands, results[0])
            if corrupted is not None and not np.array_equal(corrupted, results[0]):
                indices.append(executor.node.index)

    model.run(inputs, observer=record_target)
    return indices
