"""Detect a quantized op that is computed correctly, but whose output has almost no signal left."""

import numpy as np

from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Value, is_float_or_complex
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array

# These map a wide range of inputs to almost one value by design.
_SATURATING = {
    OpCategory.SOFTMAX,
    OpCategory.SIGMOID,
    OpCategory.TANH,
    OpCategory.CLAMP,
    OpCategory.ACTIVATION,
    OpCategory.EXPONENTIAL,
    OpCategory.RECURRENT,
}
_MAX_RELATIVE_NOISE = 0.3
_MIN_SCALE_RATIO = 1e-12  # Below it, even the unrounded outputs are all equal in float64.
_MIN_INPUT_RANGE = 16  # In LSB.


def describe_signal_loss(executor: NodeExecutor, operands: list[Value], unrounded: Array | None, output: Array) -> str:
    """How quantization removes the differences between the `unrounded` outputs; empty if it does not."""
    if unrounded is None or output.size < 2 or output.dtype.kind == "b" or executor.node.category in _SATURATING:
        return ""
    if is_float_or_complex(output):
        noise, signal = float(np.linalg.norm(output - unrounded)), float(np.linalg.norm(unrounded))
        if noise > _MAX_RELATIVE_NOISE * signal > 0:
            return f"dynamic quantization of its input makes an error of {noise / signal:.0%} of the result"
        return ""
    scale_ratio = compute_scale_ratio(executor)
    if scale_ratio < _MIN_SCALE_RATIO and _has_wide_range(operands[0]):
        return f"its output scale is {1 / scale_ratio:.0e} times its input scale"
    span = float(np.ptp(unrounded))
    if not 0 < span < 1 or len(np.unique(unrounded)) < 4:
        return ""
    is_almost_constant = span <= 0.01 * abs(float(unrounded.mean()) - _get_output_zero_point(executor, operands))
    if not is_almost_constant and (is_float_or_complex(operands[0]) or _has_wide_range(operands[0])):
        return f"its unrounded outputs span only {span:.2g} LSB"
    return ""


def compute_scale_ratio(executor: NodeExecutor) -> float:
    """The input scale divided by the output scale."""
    x, y = executor.inputs[0].quantization, executor.outputs[0].quantization
    return float(x.scale.max()) / float(y.scale.min()) if x and y else 1.0


def _get_output_zero_point(executor: NodeExecutor, operands: list[Value]) -> float:
    """It is declared with the output, or else passed as the last operand."""
    declared = executor.outputs[0].quantization
    zero_point = declared.zero_point if declared else operands[-1] if len(operands) > 2 else None
    return float(zero_point.flat[0]) if isinstance(zero_point, np.ndarray) and zero_point.size else 0.0


def _has_wide_range(quantized: Value) -> bool:
    return bool(np.ptp(np.asarray(quantized, float)) > _MIN_INPUT_RANGE)
