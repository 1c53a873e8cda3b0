"""TFLite's adapters, one module per family.

The reader passes only the options that differ from the schema's default, so keyword defaults repeat the schema's.
`types` lists the types that LiteRT accepts for the operand at index `typed_by`.
"""

from refkern.execution.registry import Registry

register = Registry(__name__)

QUANTIZED = "qint8 quint8 qint16"
