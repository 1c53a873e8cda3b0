"""Resource variables and hash tables. They persist between runs, and all of a model's signatures share them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.buffers import encode_strings
from refkern.formats.tflite.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array


@dataclass(frozen=True)
class Handle:
    """The value of a resource tensor, and the key of its contents in the state."""

    label: str
    container: str = ""


def _get_state_key(handle: Handle | Array) -> Handle:
    """Early converters numbered their resources in int32 tensors."""
    return handle if isinstance(handle, Handle) else Handle(f"resource {handle.item()}")


def _load_resource(op: OpContext, handle: Handle) -> Any:
    if (stored := op.context.state.get(_get_state_key(handle))) is None:
        raise ValueError(
            f"nothing has been stored in {_get_state_key(handle).label} yet. Run the signature that sets it first"
        )
    return stored


@register("VAR_HANDLE", kind="control")
def var_handle(op: OpContext, *, container: str = "", shared_name: str = "") -> Handle:
    """A handle to the variable of this name."""
    return Handle(f"variable '{shared_name}'", container)


@register("READ_VARIABLE", kind="control", category=OpCategory.VARIABLE)
def read_variable(op: OpContext, handle: Handle) -> Array:
    """The value that was last assigned to a variable."""
    return _load_resource(op, handle)


@register("ASSIGN_VARIABLE", kind="control", category=OpCategory.VARIABLE)
def assign_variable(op: OpContext, handle: Handle, x: Array) -> tuple:
    """Store a value in a variable."""
    stored = op.context.state[_get_state_key(handle)] = x.copy()
    stored.flags.writeable = False
    return ()


@register("HASHTABLE", kind="control")
def hashtable(op: OpContext, *, table_id: int = 0, key_dtype: int = 0, value_dtype: int = 0) -> Handle:
    """A handle to the hash table with this id."""
    return Handle(f"table {table_id}")


@register("HASHTABLE_IMPORT", kind="control")
def hashtable_import(op: OpContext, handle: Handle, keys: Array, values: Array) -> tuple:
    """Fill a hash table, unless that has been done. For a duplicate key, the first value is kept."""
    if keys.shape != values.shape:
        raise ValueError(f"keys of shape {keys.shape} do not fit values of shape {values.shape}")
    if _get_state_key(handle) not in op.context.state:
        op.context.state[_get_state_key(handle)] = dict(
            zip(*(encode_strings(x).ravel()[::-1].tolist() for x in (keys, values)))
        )
    return ()


@register("HASHTABLE_FIND", kind="control")
def hashtable_find(op: OpContext, handle: Handle, keys: Array, default: Array) -> Array:
    """The value that a hash table has for each key, or else the default."""
    table, fallback = _load_resource(op, handle), encode_strings(default).flat[0]
    found = [table.get(key, fallback) for key in encode_strings(keys).ravel().tolist()]
    return np.array(found, op.outputs[0].dtype).reshape(keys.shape)


@register("HASHTABLE_SIZE", kind="control")
def hashtable_size(op: OpContext, handle: Handle) -> Array:
    """The number of keys in a hash table."""
    return np.array([len(op.context.state.get(_get_state_key(handle), ()))], np.int64)
