import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_output
from tests import support
from tests.support.tflite_graphs import build_binary_graph

data = support.DataGenerator()
FLOAT, ZERO = [make_output(np.float32)], make_constant(0.5)


def make_stablehlo_case(*arguments, **options):
    return support.make_case(*arguments, without={"tflm": "it has no StableHLO ops"}, **options)


def make_binary_case(op, a, b, **options):
    return make_stablehlo_case(f"STABLEHLO_{op}", [make_input(a), make_input(b)], [make_output(a.dtype)], **options)


def make_gather_case(shape, indices, offsets, collapsed, starts, vector, sizes, **options):
    axes = {"offset_dims": offsets, "collapsed_slice_dims": collapsed, "start_index_map": starts}
    operands = [make_input(np.arange(np.prod(shape), dtype=np.float32).reshape(shape)), make_input(indices)]
    return make_stablehlo_case(
        "STABLEHLO_GATHER", operands, FLOAT, **axes, index_vector_dim=vector, slice_sizes=sizes, **options
    )


def make_scatter_case(body, **options):
    indices = np.int64([[[0, 2], [1, 0], [2, 1]], [[0, 1], [1, 0], [0, 9]]] if body else [[[0, 0]], [[2, 1]]])
    axes = {"update_window_dims": (2, 3), "inserted_window_dims": (0,), "scatter_dims_to_operand_dims": (1, 0)}
    operands = [
        make_input(data.floats(3, 4, 2)),
        make_input(indices),
        make_input(data.floats(*indices.shape[:2], 2, 2)),
    ]
    body = build_binary_graph(body and f"STABLEHLO_{body}")
    return make_stablehlo_case(
        "STABLEHLO_SCATTER", operands, FLOAT, **axes, index_vector_dim=2, update_computation_subgraph=body, **options
    )


def make_pad_case(low, high, interior, **options):
    edges = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": interior}
    return make_stablehlo_case("STABLEHLO_PAD", [make_input(data.floats(3, 4)), ZERO], FLOAT, **edges, **options)


def make_reduce_window_case(body, x, initial, **options):
    options = {"window_dimensions": (2, 3), "body_subgraph": build_binary_graph(body, x.dtype), **options}
    return make_stablehlo_case(
        "STABLEHLO_REDUCE_WINDOW",
        [make_input(x), make_constant(np.array(initial, x.dtype))],
        [make_output(x.dtype)],
        **options,
    )


def make_legacy_reduce_window_case(function, x, initial):
    shape = [make_constant(np.int64(sizes)) for sizes in ([2, 3], [1, 2], [2, 1])]
    operands = [make_input(x), make_constant(np.array(initial, x.dtype)), *shape]
    return make_stablehlo_case("REDUCE_WINDOW", operands, [make_output(x.dtype)], reduce_function=function)


DILATED = {"window_strides": (2, 1), "base_dilations": (2, 1), "window_dilations": (1, 2), "padding": (1, 2, -1, 1)}

CASES = [
    *(
        make_binary_case(op, *(data.between(-11, 11, 2, 5, dtype=dtype) for _ in "ab"))
        for op in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")
        for dtype in (np.float32, np.float16, np.int32)
    ),
    make_binary_case("ADD", data.floats(2, 3), data.floats(3), rejected="one shape"),
    make_binary_case("AND", data.quantized(9), data.quantized(9)),
    make_binary_case("AND", data.floats(9) > 0, data.floats(9) > 0),
    make_binary_case("SHIFT_LEFT", data.quantized(9, dtype=np.int16), data.between(0, 15, 9, dtype=np.int16)),
    make_gather_case((3, 4, 2), data.between(0, 5, 2, 3, 2, dtype=np.int64), (2, 3), (0,), (1, 0), 2, (1, 2, 2)),
    make_gather_case((5, 4, 3), data.between(0, 2, 2, 6, dtype=np.int32), (0, 2), (1,), (0, 1), 0, (3, 1, 2)),
    # LiteRT crashes where the axis of the index vectors is only implied.
    make_gather_case(
        (5, 4), np.int32([3, 9]), (1,), (0,), (0,), 1, (1, 2), expected=[np.float32([[12, 13], [16, 17]])]
    ),
    make_gather_case((5, 4), np.int32([0]), (1,), (0,), (0,), 1, (1, 5), rejected="one size per axis"),
    *(make_scatter_case(body) for body in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM", None)),
    make_scatter_case("SHIFT_LEFT", rejected="a body other than"),
    make_pad_case((1, 0), (2, 1), (0, 2)),
    make_pad_case((-1, -2), (1, -1), (1, 1)),
    make_pad_case((-5, 0), (0, 0), (0, 0), rejected="non-negative output sizes"),
    *(
        make_reduce_window_case(f"STABLEHLO_{op}", data.floats(5, 8), 0.5, **DILATED)
        for op in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")
    ),
    make_reduce_window_case("STABLEHLO_ADD", data.between(-9, 9, 4, 4, dtype=np.int16), 3),
    make_reduce_window_case("LOGICAL_OR", data.floats(5, 8) > 1, False),
    *(make_legacy_reduce_window_case(function, data.floats(5, 8), 0.5) for function in (1, 2, 3, 4)),
    make_legacy_reduce_window_case(5, data.floats(5, 8) > -1, True),
    make_legacy_reduce_window_case(6, data.floats(5, 8) > 1, False),
]
