"""Models that together hold every registered op, with short and long reductions."""

import functools
from collections import Counter

import numpy as np
import onnx

import refkern
from refkern.formats.onnx import builder as onnx_builder
from refkern.formats.tensorflow import builder as tensorflow_builder
from refkern.formats.tensorflow.messages import GraphDef
from refkern.formats.tensorflow.tensors import write_array
from refkern.formats.tflite import builder as tflite_builder
from refkern.formats.tflite.writer import write
from refkern.inputs.binding import bind_inputs
from tests.support import DataGenerator, gather_cases, make_case
from tests.support.onnx_node_cases import EXPECTED_FAILURES, get_case_inputs, load_node_cases
from tests.support.tflite_cases import make_plain_case

LENGTH = 4096
ONNX_HEADER = '<ir_version: 8, opset_import: ["" : 18, "ai.onnx.ml" : 1]>'
MAP_GRAPH = "g (map(int64, float) x) => (float[1, N] y) {{ y = ai.onnx.ml.{}(x) }}"
SEQUENCE_GRAPH = """g (float[2, 3] x, int64 at) => (float[A, B] y, float[2, 3] item, int64 count) {
    empty = SequenceEmpty()
    one = SequenceInsert(empty, x)
    two = SequenceInsert(one, x)
    fewer = SequenceErase(two, at)
    item = SequenceAt(two, at)
    count = SequenceLength(fewer)
    y = ConcatFromSequence<axis = 0>(fewer)
}"""


def gather_valid_cases(format_name, long_cases):
    cases = gather_cases(f"tests.formats.{format_name}.cases")
    cases |= {f"long-{entry.op}-{index}": entry for index, entry in enumerate(long_cases)}
    return {name: entry for name, entry in cases.items() if not entry.rejected}


def generate_long_operands():
    """Pairs of matrices whose products have mixed signs, and one sign."""
    data = DataGenerator()
    yield data.floats(4, LENGTH), data.floats(LENGTH, 8)
    yield data.between(0, 1, 4, LENGTH), data.between(0, 1, LENGTH, 8)


def build_onnx_models():
    long_cases = []
    for x, w in generate_long_operands():
        image, filters = x.reshape(1, 1024, 4, 4), w.reshape(8, 1024, 2, 2)
        heads = x.reshape(1, 1, LENGTH, 4)
        long_cases += [
            *(make_case(op, [x, w]) for op in ("MatMul", "Gemm")),
            make_case("Einsum", [x, w], equation="ik,kj->ij"),
            make_case("Conv", [image, filters]),
            make_case("ConvTranspose", [image, w.reshape(1024, 8, 2, 2)]),
            *(
                make_case(f"Reduce{op}", [x, np.int64([1])])
                for op in ("Sum", "Mean", "L1", "L2", "SumSquare", "LogSumExp")
            ),
            make_case("ReduceProd", [1 + x / 1000, np.int64([1])]),
            make_case("CumSum", [x, np.int64(1)]),
            *(make_case(op, [x]) for op in ("Softmax", "LogSoftmax", "LpNormalization")),
            make_case("GlobalAveragePool", [x[None]]),
            make_case("AveragePool", [x[None]], kernel_shape=[LENGTH]),
            *(make_case(op, [x, w[:, 0]], opset=23) for op in ("LayerNormalization", "RMSNormalization")),
            make_case("InstanceNormalization", [x[None], w[0, :4], w[1, :4]]),
            make_case("Attention", [heads[:, :, :4], heads, heads], opset=23),
            make_case("LSTM", [x[:, None], w.T[None], w[None, :8, :2]], hidden_size=2),
            make_case("DFT", [x[..., None]]),
        ]
    cases = gather_valid_cases("onnx", long_cases)
    for name, entry in cases.items():
        yield name, *onnx_builder.build_op_model(entry.op, *entry.arguments, **entry.options)
    # The tables leave many ops to the standard's own cases.
    case_counts = Counter(entry.op for entry in cases.values())
    for name, standard_case in load_node_cases().items():
        ops = {node.op_type for node in standard_case.model.graph.node}
        if name not in EXPECTED_FAILURES and "expanded" not in name and min(case_counts[op] for op in ops) < 2:
            case_counts.update(ops)
            yield name, standard_case.model, get_case_inputs(standard_case)
    sequence_feed = {"x": DataGenerator().floats(2, 3), "at": np.int64(1)}
    yield "sequences", onnx.parser.parse_model(ONNX_HEADER + SEQUENCE_GRAPH), sequence_feed
    for node in "DictVectorizer<int64_vocabulary=[3, 1]>", 'CastMap<map_form="SPARSE", max_map=5>':
        yield node, onnx.parser.parse_model(ONNX_HEADER + MAP_GRAPH.format(node)), {"x": {3: 4.5, 1: -2.0}}


def build_tflite_models():
    long_cases = []
    for x, w in generate_long_operands():
        strides = {"stride_h": 1, "stride_w": 1, "padding": "VALID"}
        long_cases += [
            make_plain_case("FULLY_CONNECTED", x, w.T.copy()),
            make_plain_case("BATCH_MATMUL", x, w),
            make_plain_case("CONV_2D", x.reshape(1, 4, 4, 1024), w.reshape(8, 2, 2, 1024), w[0], **strides),
            make_plain_case("AVERAGE_POOL_2D", x.reshape(1, 64, 64, 4), filter_height=64, filter_width=64, **strides),
            *(make_plain_case(op, x, 1) for op in ("SUM", "MEAN", "CUMSUM")),
            make_plain_case("SOFTMAX", x, beta=1.0),
            *(make_plain_case(op, x) for op in ("LOG_SOFTMAX", "L2_NORMALIZATION")),
        ]
    for name, entry in gather_valid_cases("tflite", long_cases).items():
        graph, feed = tflite_builder.build_op_model(entry.op, *entry.arguments, **entry.options)
        yield name, write(graph), feed


def build_tensorflow_models():
    from tests.formats.tensorflow import graphs

    long_cases = []
    for x, w in generate_long_operands():
        long_cases += [
            *(make_case(op, x, w) for op in ("MatMul", "BatchMatMulV2")),
            make_case("Conv2D", x.reshape(1, 4, 4, 1024), w.reshape(2, 2, 1024, 8), strides=[1] * 4, padding="VALID"),
            *(make_case(op, x, np.int32(1)) for op in ("Sum", "Mean", "Cumsum")),
            *(make_case(op, x) for op in ("Softmax", "LogSoftmax")),
        ]
    for name, entry in gather_valid_cases("tensorflow", long_cases).items():
        yield name, *tensorflow_builder.build_op_model(entry.op, entry.arguments, **entry.options)
    for name in graphs.BUILDERS:
        yield name, graphs.build_frozen_graph(name), {"x": graphs.X, "flag": np.True_}
    proto = GraphDef()  # TensorFlow no longer builds this op.
    for name in "x", "mean", "variance", "offset", "scale":
        write_array(np.float32([2, 3]), proto.node.add(name=name, op="Const").attr["value"].tensor)
    node = proto.node.add(name="y", op="BatchNormWithGlobalNormalization", input=[node.name for node in proto.node])
    node.attr["variance_epsilon"].f, node.attr["scale_after_normalization"].b = 1, True
    yield node.op, proto, None


LOADERS = {"onnx": build_onnx_models, "tflite": build_tflite_models, "tensorflow": build_tensorflow_models}


@functools.cache
def load_models(format_name):
    models = ((name, refkern.load(content), feed) for name, content, feed in LOADERS[format_name]())
    return [(name, model, bind_inputs(model.graph, feed).values) for name, model, feed in models]
