"""The real quantizers, converters and runtimes, and the error of their outputs. The tests use these too."""

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, quantize_static


class SampleReader(CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def compute_error(actual, expected):
    """The largest relative RMS error of any output and sample. Each argument has a list of outputs per sample."""
    errors = [
        np.linalg.norm(y.astype(float) - reference) / np.linalg.norm(reference.astype(float))
        for outputs, references in zip(actual, expected, strict=True)
        for y, reference in zip(outputs, references, strict=True)
    ]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def run_snippet(code, **variables):
    """Returns the snippet's variables."""
    exec(code, variables)
    return variables


def quantize_onnx(source_path, output_path, samples, **options):
    quantize_static(source_path, output_path, SampleReader(samples), **options)
    return output_path


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    # Otherwise int8 activations become uint8, whose products saturate on an x86 CPU that lacks VNNI.
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    return onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model), options)


def run_onnxruntime(model, samples):
    session = open_session(model)
    return [session.run(None, sample) for sample in samples]


def run_onnxruntime_by_node(path, samples):
    """Run each node in a session of its own, so that float16 tensors are stored in float16, as on a GPU.

    In one session, the CPU provider computes consecutive float16 ops in float32, which hides their overflow.
    """
    model = onnx.load(path)
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    runs = [constants | sample for sample in samples]
    for node in model.graph.node:
        operands = {name: runs[0][name] for name in node.input if name}
        inputs = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in operands.items()
        ]
        outputs = list(map(onnx.helper.make_empty_tensor_value_info, node.output))
        graph = onnx.helper.make_graph([node], "node", inputs, outputs)
        single = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        session = open_session(single.SerializeToString())
        for values in runs:
            values |= zip(node.output, session.run(None, {name: values[name] for name in operands}))
    return [[values[output.name] for output in model.graph.output] for values in runs]


def run_litert(model, samples):
    """For a model with float inputs and outputs. A sample's values are in the order of the inputs."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=bytes(model), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    outputs = []
    for sample in samples:
        for details, x in zip(interpreter.get_input_details(), sample.values(), strict=True):
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()
        outputs.append([interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()])
    return outputs
