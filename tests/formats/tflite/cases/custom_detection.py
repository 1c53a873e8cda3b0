import numpy as np
from flatbuffers import flexbuffers

from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from tests.support import DataGenerator, make_case

data = DataGenerator()
OPTIONS = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 4, "nms_iou_threshold": 0.3}
OPTIONS |= {"nms_score_threshold": 0.25, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
FLOATS = [
    make_input(data.floats(1, 80, 4)),
    make_input(data.between(0, 1, 1, 80, 5)),
    make_constant(data.between(0.2, 0.9, 80, 4)),
]
QUANTIZED = [
    make_input(data.quantized(1, 80, 4, dtype=np.uint8), make_quantization(0.02, 128)),
    make_input(data.quantized(1, 80, 4, dtype=np.uint8), make_quantization(1 / 256)),
    make_constant(data.between(40, 255, 80, 4, dtype=np.uint8), make_quantization(0.004)),
]
NO_TFLM = {"tflm": "its Python runtime lacks the op"}


def make_detection_case(operands, rejected=None, **changes):
    options = {"custom_options": bytes(flexbuffers.Dumps(OPTIONS | changes)), "rejected": rejected, "without": NO_TFLM}
    return make_case(
        "TFLite_Detection_PostProcess", operands, [make_output(np.float32)] * 4, domain="custom", **options
    )


CASES = [
    *(
        make_detection_case(operands, use_regular_nms=regular)
        for operands in (FLOATS, QUANTIZED)
        for regular in (False, True)
    ),
    make_detection_case(FLOATS, max_classes_per_detection=3),
    make_detection_case(FLOATS, use_regular_nms=True, detections_per_class=1),
    make_detection_case(FLOATS, num_classes=2, rejected="do not fit 2 classes"),
]
