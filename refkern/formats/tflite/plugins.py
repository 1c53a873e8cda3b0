"""Custom ops that users write in Python."""

import inspect
from collections.abc import Callable
from typing import Any

from flatbuffers import flexbuffers

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.ops import register
from refkern.ir.graph import Value
from refkern.ir.traits import OpKind
from refkern_kernels._arrays import Decorator


def custom_op(name: str, *, kind: OpKind = "rounded") -> Decorator:
    """Register a function as the implementation of the TFLite custom op `name`, replacing any earlier one.

        @refkern.custom_op("ScaledTanh")
        def scaled_tanh(x, *, gain=1.0):
            return gain * np.tanh(x)

    It receives the operands as arrays, floats in float64, and the op's FlexBuffer options as keywords. For options in
    another form, take the keyword `custom_options`, which gets the bytes. Return a tuple for several outputs.
    `check` finds the error bound by running the function again, if it is built from NumPy's operators and
    refkern's kernels. An op that only moves or selects values has `kind="exact"`.
    """

    def decorate[F: Callable[..., Any]](function: F) -> F:
        takes_bytes = "custom_options" in inspect.signature(function).parameters

        def adapter(op: OpContext, *operands: Value, custom_options: bytes = b"") -> Value:
            options = {"custom_options": custom_options} if takes_bytes else parse_custom_options(custom_options)
            return function(*operands, **options)

        adapter.__doc__ = function.__doc__ or "A custom op from a plugin."
        register.unregister(name, "custom")
        register(name, kind=kind, domain="custom")(adapter)
        return function

    return decorate


def parse_custom_options(custom_options: bytes) -> dict[str, Any]:
    """A custom op's options, stored as a FlexBuffer map."""
    try:
        return flexbuffers.GetRoot(custom_options).AsMap.Value if custom_options else {}
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError("its options are not a FlexBuffer map") from error
