"""The ops that a rule must know individually, because it depends on more than their `OpCategory`."""

TRANSPOSE = frozenset({"Transpose", "TRANSPOSE"})
RESHAPE = frozenset({"Reshape", "RESHAPE"})
SQUEEZE = frozenset({"Squeeze", "SQUEEZE"})
UNSQUEEZE = frozenset({"Unsqueeze", "ExpandDims", "EXPAND_DIMS"})
RANK_2_OUTPUT = frozenset({"Flatten", "Gemm"})

SQUARED_DIFFERENCE = frozenset({"SquaredDifference", "SQUARED_DIFFERENCE"})
SQUARE_REDUCTIONS = frozenset({"ReduceSumSquare", "ReduceL2"})
KEEP_AXES_BY_DEFAULT = SQUARE_REDUCTIONS | {"ReduceMean", "ReduceSum"}
MEAN_VARIANCE_NORMALIZATION = "MeanVarianceNormalization"
LOG_SOFTMAX = frozenset({"LogSoftmax", "LOG_SOFTMAX"})
DEFINED_AT_ZERO = frozenset({"Sqrt", "SQRT", "Log1p"})  # Of the roots and logarithms.
NON_NEGATIVE = frozenset({"Relu", "RELU", "Relu6", "RELU6", "Abs", "ABS", "Square", "SQUARE", "ReduceSumSquare"})

# TensorFlow's batch norm, which defaults to training mode and NHWC.
FUSED_BATCH_NORM = frozenset(f"{flex}FusedBatchNorm{version}" for flex in ("", "Flex") for version in ("", "V2", "V3"))
BERNOULLI = "Bernoulli"
EMBEDDING_LOOKUP = "EMBEDDING_LOOKUP"
NEXT_ITERATION = frozenset({"NextIteration", "RefNextIteration"})
TENSOR_LIST_RESERVE = "TensorListReserve"

# ONNX's ops that take scales and zero points as operands.
QUANTIZE_LINEAR, DEQUANTIZE_LINEAR = "QuantizeLinear", "DequantizeLinear"
_SUFFIXES = "Add AveragePool Concat Conv GlobalAveragePool LeakyRelu MatMul Mul ReduceMean Sigmoid Softmax Where"
QLINEAR = frozenset(f"QLinear{suffix}" for suffix in _SUFFIXES.split())
# TFLite's ops that require the bias scale to be the input scale times the weight scale.
SCALED_BIAS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"})
