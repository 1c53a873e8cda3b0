"""Write TFLite cases concisely, and build their models."""

import numpy as np

import refkern
from refkern.formats.tflite.builder import build_op_model, make_constant, make_input, make_output
from refkern.formats.tflite.writer import write
from refkern.ir.graph import Tensor
from tests.support import make_case

# TFLite Micro has fewer ops, types and ranks, and may abort on the others. Only float32 cases run on it.
MISSING_FROM_TFLM = """
ATAN2 BITCAST BUCKETIZE DILATE FAKE_QUANT GELU LOCAL_RESPONSE_NORMALIZATION MATRIX_DIAG MATRIX_SET_DIAG
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 POW RANGE RANK REDUCE_PROD RELU_0_TO_1 RELU_N1_TO_1 REVERSE_SEQUENCE
RFFT2D SCATTER_ND SEGMENT_SUM SIGN SPARSE_TO_DENSE TILE TOPK_V2 UNIQUE UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN
UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM WHERE
""".split()  # noqa: SIM905


def make_plain_case(op, *operands, to=None, outputs=1, without=None, **options):
    """A case whose arrays are fed and whose plain numbers are constants. `to` gives the types of the outputs.

    By default they have the type and the quantization of the first operand that is fed.
    """
    tensors = [
        x if isinstance(x, Tensor) else make_input(x) if isinstance(x, np.ndarray) else make_constant(x)
        for x in operands
    ]
    first = next(tensor for tensor in tensors if tensor.data is None)
    output_types = (
        [make_output(first.dtype, first.quantization)] * outputs if to is None else to if isinstance(to, list) else [to]
    )
    results = [
        output_type if isinstance(output_type, Tensor) else make_output(output_type) for output_type in output_types
    ]
    exclusions = {"tflm": "lacks this op or type"} if op in MISSING_FROM_TFLM or first.dtype != np.float32 else {}
    return make_case(op, tensors, results, without=exclusions | (without or {}), **options)


def exclude_tflm(reason="lacks this form of the op"):
    return {"tflm": reason}


def generate_small_values(data, dtype, *shape):
    """Small values of any type, among them zeros and repeats."""
    values = data.between(0 if np.dtype(dtype).kind in "ubO" else -4, 4, *shape, dtype=np.int32)
    if np.dtype(dtype).kind == "O":
        return np.array([b"", b"a", b"ab", b"b", "é".encode()], object)[values]
    return np.asarray(
        values > 2 if np.dtype(dtype) == bool else values / 4 if np.dtype(dtype).kind == "f" else values
    ).astype(dtype)


def build_case_model(case):
    """The case's serialized model, and its feed."""
    graph, feed = build_op_model(case.op, *case.arguments, **case.options)
    # Files declare their output shapes. LiteRT infers them again, so a wrong one here is still detected.
    for name, y in refkern.load(write(graph)).run(feed).items():
        if graph.tensors[name].shape is None:
            graph.tensors[name].shape = y.shape
    return write(graph), feed
