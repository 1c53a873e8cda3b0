"""Read a SavedModel's variables. The index, a LevelDB table, gives the offset of each in the data files."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from refkern.errors import RefkernError, UnsupportedError
from refkern.formats.tensorflow.messages import BundleEntry, BundleHeader
from refkern.formats.tensorflow.tensors import decode_dtype
from refkern.io.model_files import ExternalData
from refkern_kernels._arrays import Array

_FOOTER_SIZE, _MAGIC = 48, (0xDB4775248B80FB57).to_bytes(8, "little")


class Checkpoint:
    def __init__(self, saved_model: Path | bytes) -> None:
        self._files = ExternalData(saved_model)
        table = self._files.read_all("variables/variables.index").tobytes()
        if not table.endswith(_MAGIC):
            raise ValueError("variables.index is truncated")
        # A block handle is an offset and a size. The footer has two; the second is that of the index block.
        index_handle = _decode_varints(table, len(table) - _FOOTER_SIZE, 4)[0][2:]
        block_handles = (_decode_varints(handle, 0, 2)[0] for _, handle in _iter_block(table, *index_handle))
        self._entries = dict(entry for handle in block_handles for entry in _iter_block(table, *handle))
        self._header = BundleHeader.FromString(self._entries[b""])

    def __getitem__(self, key: bytes) -> Array:
        if key not in self._entries:
            raise RefkernError(f"The saved variables lack '{key.decode()}'. Export the model again.")
        entry = BundleEntry.FromString(self._entries[key])
        dtype, shape = decode_dtype(entry.dtype), [dim.size for dim in entry.shape.dim]
        if dtype is None or dtype.kind == "O" or entry.slices or self._header.endianness:
            raise UnsupportedError(f"The variable '{key.decode()}' is partitioned, big-endian or not numeric.")
        if entry.size != math.prod(shape) * dtype.itemsize:
            raise ValueError(
                f"the variable '{key.decode()}' of {dtype}{shape} has {entry.size:,} bytes, "
                f"expected {math.prod(shape) * dtype.itemsize:,}"
            )
        values = (
            self._files.read(self._get_shard_path(entry.shard_id), entry.offset, entry.size).view(dtype).reshape(shape)
        )
        return np.require(values, requirements=["ALIGNED"])

    def validate_shards(self) -> None:
        """Raise if a data file is missing, or is a link to a file outside the model's directory."""
        for shard_id in {BundleEntry.FromString(entry).shard_id for key, entry in self._entries.items() if key}:
            self._files.read_all(self._get_shard_path(shard_id))

    def _get_shard_path(self, shard_id: int) -> str:
        return f"variables/variables.data-{shard_id:05}-of-{self._header.num_shards:05}"


def _decode_varints(data: bytes, offset: int, count: int) -> tuple[list[int], int]:
    """`count` consecutive varints, and the offset after them."""
    numbers = [0] * count
    for i in range(count):
        for shift in range(0, 70, 7):
            numbers[i] |= (data[offset] & 127) << shift
            offset += 1
            if data[offset - 1] < 128:
                break
    return numbers, offset


def _iter_block(table: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of a block. A key is stored as the length of a shared prefix, and a suffix."""
    if table[start + size]:
        raise UnsupportedError("The index of the model's variables is compressed, which is not implemented.")
    restart_count = int.from_bytes(table[start + size - 4 : start + size], "little")
    key, offset = b"", start
    while offset < start + size - 4 * (restart_count + 1):
        (prefix_length, suffix_length, value_length), offset = _decode_varints(table, offset, 3)
        key = key[:prefix_length] + table[offset : offset + suffix_length]
        offset += suffix_length + value_length
        yield key, table[offset - value_length : offset]
