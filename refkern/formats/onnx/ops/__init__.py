"""ONNX's adapters, one module per op family. `since` is the first opset whose semantics an adapter implements.

Attributes and dtypes are validated against the op's schema, so an adapter need not repeat that.
"""

import functools

from refkern.execution.registry import Registry

register = Registry(__name__)
register_contrib = functools.partial(register, domain="com.microsoft")  # ONNX Runtime's own ops.
