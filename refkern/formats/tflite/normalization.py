"""Each input's NormalizationOptions, from the TFLITE_METADATA flatbuffer that TFLite Support writes."""

import contextlib
import math
import struct

import flatbuffers
from flatbuffers.table import Table

from refkern.ir.graph import Graph

# Field numbers in metadata_schema.fbs.
_SUBGRAPH_METADATA, _INPUT_TENSOR_METADATA, _PROCESS_UNITS = 3, 2, 4
_OPTIONS_TYPE, _OPTIONS, _MEAN, _STD = 0, 1, 0, 1
_NORMALIZATION_OPTIONS = 1  # In the union ProcessUnitOptions.
_MAX_ITEMS = 64  # Of any of these vectors; a damaged one may claim billions.


def read_normalizations(content: bytes, graph: Graph) -> None:
    """Set `Tensor.normalization` of the graph's inputs. Runtimes ignore damaged metadata, and so does this."""
    with contextlib.suppress(struct.error, IndexError, TypeError, ValueError):
        root = Table(content, flatbuffers.encode.Get(flatbuffers.packer.uoffset, content, 0))
        inputs = _read_tables(_read_tables(root, _SUBGRAPH_METADATA)[0], _INPUT_TENSOR_METADATA)
        for name, tensor_metadata in zip(graph.inputs, inputs):
            for unit in _read_tables(tensor_metadata, _PROCESS_UNITS):
                if (
                    unit.GetSlot(_get_slot(_OPTIONS_TYPE), 0, flatbuffers.number_types.Uint8Flags)
                    == _NORMALIZATION_OPTIONS
                ):
                    options = Table(content, unit.Indirect(unit.Pos + unit.Offset(_get_slot(_OPTIONS))))
                    mean, std = _read_floats(options, _MEAN), _read_floats(options, _STD)
                    if mean and std and all(std) and all(map(math.isfinite, mean + std)):
                        graph.tensors[name].normalization = mean, std


def _get_slot(field: int) -> int:
    return 4 + 2 * field


def _read_tables(table: Table, field: int) -> list[Table]:
    if not (offset := table.Offset(_get_slot(field))):
        return []
    count = min(table.VectorLen(offset), _MAX_ITEMS)
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index)) for index in range(count)]


def _read_floats(table: Table, field: int) -> tuple[float, ...]:
    if not (offset := table.Offset(_get_slot(field))):
        raise ValueError(f"NormalizationOptions lacks field {field}")
    return tuple(table.GetVectorAsNumpy(flatbuffers.number_types.Float32Flags, offset)[:_MAX_ITEMS].tolist())
