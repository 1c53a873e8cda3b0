"""TensorFlow's adapters, one module per family. An op never changes its semantics: a new version gets a new name.

Attributes that only repeat the operands' types, such as T, do not reach the adapters.
"""

from refkern.execution.registry import Registry

register = Registry(__name__)
