"""Read a .keras or .h5 file. Keras rebuilds the layers, and TensorFlow records the ops that they call."""

from typing import Any

import numpy as np

from refkern.errors import RefkernError
from refkern.formats.tensorflow.dependency import import_tensorflow
from refkern.formats.tensorflow.freezing import FrozenSignature, freeze
from refkern.formats.tensorflow.inlining import InlinedGraph
from refkern.formats.tensorflow.keras_loading import EXPORT_ADVICE, load_keras, summarize_keras_error
from refkern.formats.tensorflow.messages import GraphDef


def freeze_keras(content: bytes) -> FrozenSignature:
    with import_tensorflow("Reading a Keras file") as tf:
        import keras

        if keras.backend.backend() != "tensorflow":
            raise RefkernError("Reading a Keras file needs Keras on TensorFlow. Set KERAS_BACKEND=tensorflow.")
        model = load_keras(tf, keras, content)
        traced = _trace_inference(tf, keras, model)
        variables = {id(variable.handle): variable for variable in traced.variables}
        values = {
            placeholder.op.name: np.asarray(variables.get(id(captured), captured).numpy())
            for captured, placeholder in traced.graph.captures
            if id(captured) in variables or captured.dtype != tf.resource
        }
        proto = GraphDef.FromString(traced.graph.as_graph_def(add_shapes=True).SerializeToString())
    inputs = {x.name: tensor.name for x, tensor in zip(model.inputs, traced.inputs)}
    outputs = {name: y.name for name, y in zip(_get_output_names(model, traced), traced.outputs)}
    return freeze(InlinedGraph(proto), {"main": (inputs, outputs)}, values.get)["main"]


def _trace_inference(tf: Any, keras: Any, model: Any) -> Any:
    """Inference as a function of the model's inputs."""
    if not getattr(model, "inputs", None):
        raise RefkernError(f"The Keras model does not declare its inputs. {EXPORT_ADVICE}")
    structure = getattr(model, "_inputs_struct", model.inputs[0])

    def infer(*inputs: Any) -> Any:
        return model(keras.tree.pack_sequence_as(structure, inputs), training=False)

    try:
        specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in model.inputs]
        return tf.function(infer, autograph=False).get_concrete_function(*specs)
    except Exception as error:
        raise RefkernError(f"Keras loads the model, but cannot call it: {summarize_keras_error(error)}.") from error


def _get_output_names(model: Any, traced: Any) -> list[str]:
    results = traced.structured_outputs
    names = sorted(results) if isinstance(results, dict) else getattr(model, "output_names", [])
    is_usable = len(set(names)) == len(traced.outputs)
    return names if is_usable else [f"output_{index}" for index in range(len(traced.outputs))]
