"""Reference kernels on plain NumPy arrays. They know no model format and no runtime.

The most used ones are named here; every other lives in the module of its family.
"""

from refkern_kernels.activation import prelu
from refkern_kernels.convolution import conv, conv_transpose
from refkern_kernels.elementwise import add
from refkern_kernels.normalization import batch_norm, batch_norm_training
from refkern_kernels.pooling import average_pool, max_pool
from refkern_kernels.probability import log_softmax, softmax
from refkern_kernels.products import dense, matmul
from refkern_kernels.quantization import dequantize, quantize
from refkern_kernels.window import Window

__all__ = [
    "Window",
    "add",
    "average_pool",
    "batch_norm",
    "batch_norm_training",
    "conv",
    "conv_transpose",
    "dense",
    "dequantize",
    "log_softmax",
    "matmul",
    "max_pool",
    "prelu",
    "quantize",
    "softmax",
]
