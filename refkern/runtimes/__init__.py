"""The runtimes that refkern can check. To add one, write a driver in drivers/ and list a `RuntimeSpec` here."""

from dataclasses import replace

from refkern.runtimes.spec import Alternative, CpuFallback, RuntimeSpec
from refkern_kernels.accuracy import Allowance, Function

__all__ = ["RUNTIMES", "SATURATION", "Alternative", "CpuFallback", "RuntimeSpec", "find_runtimes"]

SATURATION = "16-bit saturation of pair sums, as uint8 times int8 does on AVX2 without VNNI"

_RESOLVERS = {"litert": "AUTO", "litert-builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "litert-ref": "BUILTIN_REF"}
# Every LiteRT kernel set falls back on the reference sigmoid somewhere, as inside an LSTM.
_LITERT_ALLOWANCES = {
    Function.SIGMOID: Allowance("returns exp(x) below -9, which is up to exp(-18) too high", absolute=0.5)
}


def _build_litert_spec(name: str) -> RuntimeSpec:
    return RuntimeSpec(
        name,
        formats=("tflite",),
        driver="litert",
        package="ai-edge-litert",
        options={"resolver": _RESOLVERS[name]},
        alternatives=[
            Alternative(f"{other} (OpResolverType.{resolver})", {"resolver": resolver})
            for other, resolver in _RESOLVERS.items()
            if other != name
        ],
        profile=name,
        allowances=_LITERT_ALLOWANCES,
    )


def _build_config_alternative(key: str, avoided_fault: str) -> Alternative:
    return Alternative(f'add_session_config_entry("{key}", "1")', {"config": {key: "1"}}, avoided_fault)


_LITERT_XNNPACK = replace(
    _build_litert_spec("litert"),
    # XNNPACK unpacks constants for its own use, and never writes them to their tensors.
    options_for_constants={"resolver": _RESOLVERS["litert-builtin"]},
    allowances={
        **_LITERT_ALLOWANCES,
        Function.LOG: Allowance("XNNPACK's rational approximation errs by up to 1.3e-7 around x = 1", absolute=2),
    },
)

# An accelerator has a name of its own, so that XNNPACK's rounding rules and allowances are not assumed for it.
_LITERT_PROVIDERS = {
    "CPU": replace(
        _LITERT_XNNPACK,
        driver="litert_compiled",
        options={},
        alternatives=[Alternative(f"CpuKernelMode.{mode}", {"kernel_mode": mode}) for mode in ("BUILTIN", "REFERENCE")],
        options_for_constants={"kernel_mode": "BUILTIN"},
        has_providers=True,
    ),
    **{
        name: RuntimeSpec(
            f"litert-{name.lower()}", ("tflite",), "litert_compiled", "ai-edge-litert", has_providers=True
        )
        for name in ("GPU", "NPU")
    },
}
_LITERT = replace(_LITERT_XNNPACK, provider_runtimes=_LITERT_PROVIDERS)

_TFLITE_MICRO = RuntimeSpec(
    "tflm",
    formats=("tflite",),
    driver="tflm",
    package="--pre tflite-micro",
    profile="tflm",
    allowances=_LITERT_ALLOWANCES,
)

# The names of the rules that GenerateRewriteRules registers, in onnxruntime/core/optimizer/graph_transformer_utils.cc.
_ONNXRUNTIME_REWRITE_RULES = """
    EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
    CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
    MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite ReluQuantRewrite
"""
_ONNXRUNTIME = RuntimeSpec(
    "onnxruntime",
    formats=("onnx",),
    driver="onnxruntime",
    package="onnxruntime",
    alternatives=[
        Alternative(
            "graph_optimization_level = ORT_DISABLE_ALL", {"level": "ORT_DISABLE_ALL"}, disables_optimizer=True
        ),
        _build_config_alternative("session.x64quantprecision", SATURATION),
        _build_config_alternative(
            "session.qdq_matmulnbits_accuracy_level", "a fused MatMulNBits that quantizes its input to int8"
        ),
    ],
    profile="onnxruntime",
    allowances={
        Function.SIGMOID: Allowance("adds 1/2 to a rational approximation, so small results lose precision", absolute=4)
    },
    has_providers=True,
    maps_weight_files=True,
    # Nodes are assigned to providers after the basic passes. The later passes only rename and fuse them.
    cpu_fallback=CpuFallback(
        provider="CPUExecutionProvider",
        profile_options={"level": "ORT_ENABLE_BASIC"},
        event_suffix="_kernel_time",
        boundary_ops=("Cast", "Transpose", "MemcpyFromHost", "MemcpyToHost"),
    ),
    # A pass that modified the graph, or one that failed: that is the last to start, and never logs its result.
    applied_pass_pattern=r"GraphTransformer (\w+) modified: 1|graph transformer (\w+) on (?!(?s:.*?) modified: )",
    rewrite_rules=_ONNXRUNTIME_REWRITE_RULES.split(),
)

_OPENVINO = RuntimeSpec(
    "openvino",
    formats=("onnx", "tflite"),
    driver="openvino",
    package="openvino",
    allowances={
        Function.SIGMOID: Allowance("returns 0 below -87, slightly before the result is subnormal", absolute=1e-30),
        Function.ERF: Allowance("subtracts from 1, so small results lose precision", absolute=12),
        Function.LOGADDEXP: Allowance(
            "softplus of a negative x carries the rounding error of x, down to -87", absolute=128
        ),
    },
    keeps_int16_fractions=True,
    returns_sequences=False,
    has_providers=True,
    conformance_case_fraction=0.3,  # It reads two formats, and compiles each case slowly.
    failed_pass_pattern=r"\[([\w:]+)\] END: ",
)

_TENSORFLOW = RuntimeSpec(
    "tensorflow",
    formats=("tensorflow",),
    driver="tensorflow",
    package="tensorflow",
    alternatives=[Alternative("Grappler off", {"optimize": False}, disables_optimizer=True)],
    profile="tensorflow",
    allowances={
        Function.RECIPROCAL: Allowance("refines the CPU's reciprocal estimate instead of dividing", relative=4)
    },
)

RUNTIMES = {
    runtime.name: runtime
    for runtime in (
        _LITERT,
        _build_litert_spec("litert-builtin"),
        _build_litert_spec("litert-ref"),
        _TFLITE_MICRO,
        _ONNXRUNTIME,
        _OPENVINO,
        _TENSORFLOW,
    )
}


def find_runtimes(format_name: str) -> list[RuntimeSpec]:
    """The runtimes that support a format, the most widely used first."""
    return [runtime for runtime in RUNTIMES.values() if format_name in runtime.formats]
