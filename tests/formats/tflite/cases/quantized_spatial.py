from refkern.formats.tflite.builder import make_constant, make_input, make_output
from tests.formats.tflite.quantized_models import I8, I16, U8, build_family, generate_cases


def sample_pool(sampler):
    x = sampler.sample_input(10, 2, sampler.sample_size(5, 12), sampler.sample_size(5, 12), sampler.sample_size(1, 20))
    window = {name: sampler.sample_size(1, 4) for name in ("filter_height", "filter_width", "stride_h", "stride_w")}
    return (
        [x],
        [make_output(sampler.dtype, x.quantization)],
        window | sampler.sample_activation() | {"padding": sampler.choose("SAME", "VALID")},
    )


def sample_resize(sampler):
    x = sampler.sample_input(10, 2, sampler.sample_size(1, 12), sampler.sample_size(1, 12), sampler.choose(1, 3, 8, 19))
    factor = sampler.choose(2, 4, 8)
    size = sampler.choose([sampler.sample_size(1, 30), sampler.sample_size(1, 30)], [factor * n for n in x.shape[1:3]])
    alignment = sampler.choose({}, {"align_corners": True}, {"half_pixel_centers": True})
    return [x, make_constant(size)], [make_output(sampler.dtype, x.quantization)], alignment


def sample_unquantized_resize(sampler):
    return [make_input(sampler.quantized(1, 7, 9, 3, dtype=U8)), make_constant([5, 13])], [make_output(U8)], {}


FAMILIES = [
    *build_family("AVERAGE_POOL_2D", sample_pool, I8, U8, I16),
    *build_family("MAX_POOL_2D", sample_pool, I8, U8, I16),
    *build_family("RESIZE_BILINEAR", sample_resize, I8, U8, I16, tflm_dtypes=[I8]),
    *build_family("RESIZE_BILINEAR", sample_unquantized_resize, U8),
]

CASES = generate_cases(FAMILIES)
