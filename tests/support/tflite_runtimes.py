"""The TFLite runtimes, in this process, as independent references for the tests."""

from dataclasses import replace

import tflite
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_micro.python.tflite_micro import runtime as micro

from refkern.formats.tflite.writer import write

RESOLVERS = {
    "litert-ref": OpResolverType.BUILTIN_REF,
    "litert-builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "litert": OpResolverType.AUTO,
}


def run_on_runtime(runtime, content, inputs):
    """The model's outputs in order, given its inputs in order."""
    if runtime == "tflm":
        interpreter = micro.Interpreter.from_bytes(content, arena_size=1 << 26)
        for index, x in enumerate(inputs):
            interpreter.set_input(x, index)
        interpreter.invoke()
        return [interpreter.get_output(i) for i in range(tflite.Model.GetRootAs(content).Subgraphs(0).OutputsLength())]
    return start_litert(runtime, content)(inputs)


def start_litert(runtime, content):
    """A function from inputs to outputs, both in order, that keeps the model's state from call to call."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=RESOLVERS[runtime], num_threads=1)
    interpreter.allocate_tensors()

    def run(inputs):
        for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]

    return run


def start_litert_with_intermediates(model, runtime):
    """A function from a feed to the output of every node, by name."""
    graph, constants = model.graph, set(model.graph.constants)
    for node in graph.nodes:
        # XNNPACK unpacks constant weights internally, and leaves those tensors unwritten.
        if runtime == "litert" and node.op in ("DEQUANTIZE", "DENSIFY") and node.inputs[0] in constants:
            constants.update(node.outputs)
    names = [name for name in graph.producers if name not in constants and graph.get_tensor(name).dtype is not None]
    run = start_litert(runtime, write(replace(graph, outputs=tuple(names))))
    return lambda feed: dict(zip(names, run(list(feed.values()))))
