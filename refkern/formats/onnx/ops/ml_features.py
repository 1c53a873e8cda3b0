"""Feature preprocessing and label lookup for ai.onnx.ml. A map is a dict."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.scores import Floats, Integers, Strings, get_labels, register_ml, to_feature_matrix
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.indexing import checked, gather
from refkern_kernels.layout import pad

# The suffixes of LabelEncoder's attribute names, each with its dtype and default value.
_COLUMN_TYPES = {"string": (object, "_Unused"), "int64": (np.int64, -1), "float": (np.float32, -0.0)}


@register_ml("Scaler")
def scaler(op: OpContext, x: Array, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Array:
    """(x - offset) * scale, for each feature."""
    return op.cast((x - np.array(offset)) * np.array(scale), np.float32)


@register_ml("Normalizer")
def normalizer(op: OpContext, x: Array, *, norm: str = "MAX") -> Array:
    """Each row divided by its greatest value, its L1 norm or its L2 norm, unless that is zero."""
    if norm not in ("MAX", "L1", "L2"):
        raise NotImplementedError(f"norm {norm}")
    rows = to_feature_matrix(x)
    norms = rows.max(1) if norm == "MAX" else np.abs(rows).sum(1) if norm == "L1" else np.sqrt((rows * rows).sum(1))
    y = (rows / np.where(norms == 0, 1, norms)[:, None]).reshape(x.shape)
    return op.cast(y, np.float32)


@register_ml("Binarizer", kind="exact")
def binarizer(op: OpContext, x: Array, *, threshold: float = 0.0) -> Array:
    """1 where x is greater than the threshold, and otherwise 0."""
    return (x > threshold).astype(x.dtype)


@register_ml("Imputer", kind="exact")
def imputer(
    op: OpContext,
    x: Array,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Integers = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    """x with one value, which may be NaN, replaced by a value for each feature."""
    is_float_input = is_float(x.dtype)
    old, new = (
        (replaced_value_float, imputed_value_floats) if is_float_input else (replaced_value_int64, imputed_value_int64s)
    )
    if len(new) not in (1, *x.shape[-1:]):
        raise ValueError(f"it has {len(new)} imputed values of the input's type, for an input of shape {x.shape}")
    return np.where(np.isnan(x) if math.isnan(old) else x == old, np.array(new, x.dtype), x)


@register_ml("ArrayFeatureExtractor", kind="exact")
def array_feature_extractor(op: OpContext, x: Array, indices: Array) -> Array:
    """The elements at the indices along the last axis. A vector gives one row."""
    return gather(np.atleast_2d(x), indices.ravel(), axis=-1)


@register_ml("FeatureVectorizer", kind="exact", kernel=np.concatenate)
def feature_vectorizer(op: OpContext, *inputs: Array, inputdimensions: Integers) -> Array:
    """The inputs side by side as floats, each truncated or padded with zeros to its stated width."""
    tables = [x.reshape(len(x), math.prod(x.shape[1:])) for x in map(np.atleast_2d, inputs)]
    limits.require_size((len(tables[0]), sum(inputdimensions)))
    pairs = zip(tables, inputdimensions, strict=True)
    parts = [pad(x, [(0, 0), (0, width - x.shape[1])]) for x, width in pairs]
    return op.cast(np.concatenate(parts, 1), np.float32)


@register_ml("OneHotEncoder", kind="exact")
def one_hot_encoder(
    op: OpContext, x: Array, *, cats_int64s: Integers = (), cats_strings: Strings = (), zeros: int = 1
) -> Array:
    """A new last axis that is 1 at each element's category. An unknown category gives zeros, or an error."""
    categories = get_labels(cats_int64s, cats_strings)
    limits.require_size((*x.shape, len(categories)))
    matches = x.astype(categories.dtype)[..., None] == categories
    if not zeros and not matches.any(-1).all():
        raise ValueError("an element is in none of the categories")
    return op.cast(matches, np.float32)


@register_ml("CategoryMapper", kind="exact")
def category_mapper(
    op: OpContext,
    x: Array,
    *,
    cats_int64s: Integers,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    """Map strings to integers, or integers to strings."""
    if x.dtype == object:
        return _look_up(op, x, cats_strings, cats_int64s, default_int64, np.int64)
    return _look_up(op, x, cats_int64s, cats_strings, default_string, object)


@register_ml("LabelEncoder", kind="exact")
def label_encoder_1(op: OpContext, x: Array, *, classes_strings: Strings, **defaults: Any) -> Array:
    """The index of each string in a list, or the string at each index."""
    return category_mapper(op, x, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults)


@register_ml("LabelEncoder", kind="exact", since=2)
def label_encoder(op: OpContext, x: Array, **table: Any) -> Array:
    """Look up each element in a table of keys and values, with a default. NaN can be a key."""
    keys, values = op.memoize("key_value_columns", lambda: (_read_column(table, "keys"), _read_column(table, "values")))
    if (keys.dtype == object) != (x.dtype == object):
        raise ValueError(f"its keys are {keys.dtype}, but its input is {x.dtype}")
    suffix = "string" if values.dtype == object else "float" if is_float(values.dtype) else "int64"
    default = table["default_tensor"].item() if "default_tensor" in table else table.get(f"default_{suffix}")
    default = _COLUMN_TYPES[suffix][1] if default is None else default
    return _look_up(op, x, op.context.to_storage(keys), values, default, values.dtype)


def _read_column(table: dict[str, Any], role: str) -> Array:
    columns = [
        np.array(table[name], dtype)
        for suffix, (dtype, _) in _COLUMN_TYPES.items()
        if (name := f"{role}_{suffix}s") in table
    ]
    columns += [table[f"{role}_tensor"]] if f"{role}_tensor" in table else []
    if len(columns) != 1:
        raise ValueError(f"expected one {role}_* attribute, got {len(columns)}")
    return columns[0]


def _look_up(op: OpContext, x: Array, keys: Any, values: Any, default: Any, dtype: Any) -> Array:
    """The last of duplicate keys takes precedence. NaN equals nothing, so it is stored under the key None."""
    table = op.memoize("lookup_table", lambda: {k if k == k else None: v for k, v in zip(keys, values, strict=True)})
    results = [table.get(key if key == key else None, default) for key in x.ravel().tolist()]
    return np.array(results, dtype).reshape(x.shape)


@register_ml("ZipMap", kind="exact")
def zip_map(
    op: OpContext, x: Array, *, classlabels_int64s: Integers = (), classlabels_strings: Strings = ()
) -> list[dict]:
    """For each row, a map from the labels to its scores."""
    labels = get_labels(classlabels_int64s, classlabels_strings).tolist()
    return [dict(zip(labels, row, strict=True)) for row in to_feature_matrix(x).tolist()]


@register_ml("DictVectorizer", kind="exact")
def dict_vectorizer(
    op: OpContext, x: dict, *, int64_vocabulary: Integers = (), string_vocabulary: Strings = ()
) -> Array:
    """One row with the map's value for each key of a vocabulary, and zero where it has none."""
    dtype = op.inputs[0].dtype or _infer_dtype(list(x.values()))
    vocabulary = get_labels(int64_vocabulary, string_vocabulary).tolist()
    return np.array([[x.get(key, "" if dtype.kind == "O" else 0) for key in vocabulary]], dtype)


def _infer_dtype(values: Sequence[Any]) -> np.dtype:
    kind = np.array(values).dtype.kind
    return np.dtype(object if kind == "U" else np.float32 if kind == "f" else np.int64)


@register_ml("CastMap", kind="exact")
def cast_map(op: OpContext, x: dict, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Array:
    """One row with the map's values in the order of their keys, or, if sparse, indexed by their keys."""
    if cast_to not in ("TO_FLOAT", "TO_INT64", "TO_STRING") or map_form not in ("DENSE", "SPARSE"):
        raise NotImplementedError(f"cast_to {cast_to} with map_form {map_form}")
    limits.require_size([max_map])
    if map_form == "SPARSE":
        checked(np.array(list(x), np.int64), max_map)
    row = [x.get(key) for key in (sorted(x) if map_form == "DENSE" else range(max_map))]
    if cast_to == "TO_STRING":
        return np.array([["0" if v is None else v if isinstance(v, str) else f"{v:f}" for v in row]], object)
    return np.array([[float(v or 0) for v in row]]).astype(np.float32 if cast_to == "TO_FLOAT" else np.int64)
