"""Detect that a runtime computes a float32 model in TF32, float16 or bfloat16.

Only ops that are wrong in float32 are examined, so a correct float32 run costs nothing.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refkern.analysis.numerics.discrimination import subsample
from refkern.analysis.numerics.precision import BFLOAT16, FLOAT16, TF32, ArithmeticName, ReducedPrecision
from refkern.analysis.numerics.reduced_products import REDUCING_ROUNDINGS, Rounding, is_float32_product
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.graph_verifier import GraphVerifier
from refkern.analysis.verification.node_verifier import verify_node
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame, run_graph
from refkern.ir.graph import Node, Value
from refkern.ir.subgraph import build_subgraph
from refkern.ir.traits import LINEAR, WEIGHTED
from refkern.reporting.findings import Finding, Severity
from refkern_kernels._arrays import Array

_MIN_PRODUCT_COUNT = 2  # One op alone in low precision is a fault.
_MIN_PRODUCT_FRACTION = 1 / 4  # Libraries leave depthwise, small and unaligned products in float32.
_CONCLUSIVE_PRODUCT_COUNT = 8
_MAX_RESIDUAL = 1 / 4  # Of the median error. An emulation that leaves less explains that error.
_MAX_STORED_ERROR = 0.1  # Relative to the median magnitude.

_LABELS = {"tf32": "TF32", "float16": "float16", "bfloat16": "bfloat16"}
_SETTINGS = {
    "tf32": (
        "ONNX Runtime, the CUDA provider option use_tf32=0",
        "PyTorch, torch.backends.cudnn.allow_tf32 = False and torch.backends.cuda.matmul.allow_tf32 = False",
        "TensorRT, config.clear_flag(trt.BuilderFlag.TF32)",
        "TensorFlow, tf.config.experimental.enable_tensor_float_32_execution(False)",
    ),
    "float16": (
        "LiteRT, GpuOptions(enforce_f32=True), or is_precision_loss_allowed = 0 for the GPU delegate",
        "TensorRT, config.clear_flag(trt.BuilderFlag.FP16), or trt_fp16_enable=0 in ONNX Runtime",
        "OpenVINO, INFERENCE_PRECISION_HINT=f32",
        "PyTorch, no torch.autocast",
    ),
    "bfloat16": (
        "OpenVINO, INFERENCE_PRECISION_HINT=f32",
        "ONNX Runtime on ARM, the session option mlas.enable_gemm_fastmath_arm64_bfloat16=0",
        "TensorRT, config.clear_flag(trt.BuilderFlag.BF16)",
        'PyTorch, torch.set_float32_matmul_precision("highest") and no torch.autocast',
    ),
}


@dataclass(kw_only=True, eq=False)
class ReducedPrecisionDetected(Finding):
    kind = "reduced-precision"
    severity: Severity = "warning"
    arithmetic: ArithmeticName

    def format_lines(self) -> Iterator[str]:
        label = _LABELS[self.arithmetic]
        yield f"The runtime computes this model's float32 products in {label}, so ops were verified in that arithmetic."
        if self.arithmetic == "tf32":
            yield "TF32 is the default on NVIDIA GPUs since Ampere. Factors rounded to float16 give the same values."
        yield f"If that is intended, declare it with --arithmetic {self.arithmetic}. To turn {label} off:"
        yield from (f"- In {setting}." for setting in _SETTINGS[self.arithmetic])

    def get_json_fields(self) -> dict[str, Any]:
        return {"arithmetic": self.arithmetic}


def build_precision_findings(policy: TolerancePolicy) -> list[Finding]:
    arithmetic = policy.arithmetic if policy.is_arithmetic_detected else None
    return [ReducedPrecisionDetected(arithmetic=arithmetic)] if arithmetic else []


def verify_in_detected_arithmetic(verifier: GraphVerifier) -> GraphVerifier:
    """If a reduced precision explains the wrong products, set it in the policy and verify the graph again."""
    policy = verifier.policy
    if policy.arithmetic or policy.float16 or not (precision := _detect_precision(verifier)):
        return verifier
    policy.arithmetic, policy.is_arithmetic_detected = precision.name, True
    return verifier.verify_again()


def _detect_precision(verifier: GraphVerifier) -> ReducedPrecision | None:
    # Each wrong node, after the uncaptured ones that were verified with it.
    regions = [[*verifier.covered_nodes.get(node, ()), node] for node, r in verifier.results.items() if r.is_wrong]
    regions = [region for region in regions if any(node.category in WEIGHTED for node in region)]
    suspects = {node for region in regions for node in region if node.category in WEIGHTED}
    if not _is_consistent(verifier, suspects):
        return None
    matches: dict[ReducedPrecision, set[Node]] = defaultdict(set)
    for region in regions:
        with contextlib.suppress(RefkernError):
            if precision := _match_precision(verifier, region):
                matches[precision] |= suspects.intersection(region)
                if len(matches[precision]) >= _CONCLUSIVE_PRODUCT_COUNT:
                    return FLOAT16 if precision is TF32 and FLOAT16 in matches else precision
    if FLOAT16 in matches:  # Without subnormal factors or a stored result, float16 is indistinguishable from TF32.
        matches[FLOAT16] |= matches.pop(TF32, set())
    for precision, nodes in sorted(matches.items(), key=lambda item: -len(item[1])):
        composites = {node for node in suspects - nodes if _is_explained_composite(verifier, node, precision)}
        if _is_consistent(verifier, nodes | composites):
            return precision
    return None


def _is_consistent(verifier: GraphVerifier, nodes: set[Node]) -> bool:
    """Whether `nodes` are enough of the convolutions, or of the matrix products: libraries configure them apart."""
    if len(nodes) < _MIN_PRODUCT_COUNT:
        return False
    totals, counts = (Counter(node.category for node in group) for group in (verifier.graph.nodes, nodes))
    required = {category: _MIN_PRODUCT_FRACTION * totals[category] for category in counts}
    return len(nodes) >= _CONCLUSIVE_PRODUCT_COUNT or any(counts[key] >= required[key] for key in counts)


def _is_explained_composite(verifier: GraphVerifier, node: Node, precision: ReducedPrecision) -> bool:
    """The products inside a recurrent layer or attention cannot be emulated, so their bound has to suffice."""
    if node.category in LINEAR or node in verifier.covered_nodes or not verifier.results[node].is_wrong:
        return False
    policy = replace(verifier.policy, arithmetic=precision.name)
    operands, actual = verifier.get_operands(node), verifier.get_actual_outputs(node)
    return verify_node(policy, verifier.graph, node, operands, actual).is_verified


def _match_precision(verifier: GraphVerifier, region: list[Node]) -> ReducedPrecision | None:
    """The precision that explains the error in the output of the last node of `region`."""
    name = region[-1].outputs[0] if region[-1].outputs else ""
    output = verifier.captured.get(name)
    if not isinstance(output, np.ndarray) or output.dtype != np.float32:
        return None
    graph, feed = build_subgraph(verifier.graph, region, (name,), verifier.values)

    def emulate(precision: ReducedPrecision, rounding: Rounding) -> Array:
        def round_factors(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
            if rounding.to_integer and is_float32_product(executor, operands):
                results[:] = executor(rounding.apply(precision, operands))

        y = run_graph(graph, feed, verifier.policy.create_context(), observer=round_factors)[name]
        return subsample(np.asarray(y)).astype(float)

    exact, actual = emulate(TF32, Rounding(None)), subsample(output)
    if exact.shape != actual.shape or not (differs := np.isfinite(exact) & (exact != actual)).any():
        return None

    def compute_residual(emulated: Array) -> float:
        return float(np.median(np.abs(actual - emulated)[differs]))

    if not (error := compute_residual(exact)) < _MAX_STORED_ERROR * np.median(np.abs(exact[differs])):
        return None
    for precision in BFLOAT16, FLOAT16:  # Most bfloat16 values are float16 values too.
        if precision.is_storage_of(output):
            return precision
    for rounding in REDUCING_ROUNDINGS:
        for precision in TF32, BFLOAT16:
            if compute_residual(emulated := emulate(precision, rounding)) < _MAX_RESIDUAL * error:
                # The two differ only in subnormal factors, which affect few elements.
                half = emulate(FLOAT16, rounding) if precision is TF32 else emulated
                is_closer = np.sign(np.abs(actual - emulated) - np.abs(actual - half))[half != emulated]
                return FLOAT16 if is_closer.sum() > 4 * is_closer.size**0.5 else precision
    # Weights so small that most are subnormal in float16.
    return FLOAT16 if compute_residual(emulate(FLOAT16, REDUCING_ROUNDINGS[0])) < _MAX_RESIDUAL * error else None
