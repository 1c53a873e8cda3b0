from tests.support import DataGenerator
from tests.support.tflite_cases import make_plain_case

data = DataGenerator()
WINDOWS = [((2, 2), (2, 2), "NONE"), ((3, 2), (1, 3), "RELU"), ((1, 4), (2, 1), "RELU6"), ((7, 9), (1, 1), "NONE")]


def make_pool_case(op, size, strides, **options):
    (height, width), (stride_h, stride_w) = size, strides
    x = data.floats(2, 7, 9, 5, scale=6)
    return make_plain_case(
        op, x, filter_height=height, filter_width=width, stride_h=stride_h, stride_w=stride_w, **options
    )


CASES = [
    *(
        make_pool_case(op, size, strides, padding=padding, fused_activation_function=activation)
        for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
        for size, strides, activation in WINDOWS
        for padding in ("SAME", "VALID")
    ),
    make_plain_case("MAX_POOL_2D", data.quantized(1, 5, 5, 3), filter_height=2, filter_width=2, stride_h=1, stride_w=2),
    make_pool_case("MAX_POOL_2D", (2, 2), (1, -1), rejected="must be positive"),
    make_pool_case("AVERAGE_POOL_2D", (2**20, 2**20), (1, 1), rejected="past the limit"),
]
