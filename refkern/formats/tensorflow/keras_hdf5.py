"""Validate an untrusted Keras HDF5 file (.h5, .hdf5), and read or replace its configuration."""

import io
import json
from typing import Any

import h5py

from refkern.errors import RefkernError


def read_hdf5_config(content: bytes) -> tuple[Any, int]:
    """The model's configuration and the major version of Keras that wrote it, once the file is validated."""
    with h5py.File(io.BytesIO(content), "r") as file:
        _validate_storage(file, len(content))
        if "model_config" not in file.attrs:
            raise RefkernError(
                "The HDF5 file has no model_config: it holds only weights or other data. "
                "Save the whole model with model.save."
            )
        weights = file.get("model_weights", file)
        version, backend = (
            _to_text(file.attrs.get(name, weights.attrs.get(name, ""))) for name in ("keras_version", "backend")
        )
        if version[:2] not in ("2.", "3.") or backend == "theano":  # Their kernels are transposed or flipped.
            raise RefkernError(
                f"The HDF5 file is from Keras '{version[:20]}' on '{backend[:20]}', "
                "expected Keras 2 or 3 on a backend other than Theano."
            )
        return json.loads(_to_text(file.attrs["model_config"])), int(version[0])


def replace_hdf5_config(content: bytes, config: Any) -> bytes:
    with h5py.File(copy := io.BytesIO(content), "r+") as file:
        file.attrs["model_config"] = json.dumps(config)
    return copy.getvalue()


def _to_text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _validate_storage(file: h5py.File, file_size: int) -> None:
    """Raise if reading the weights could access another file, or allocate more than this one holds."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    for name, link in links.items():
        if not isinstance(link, h5py.HardLink):
            raise RefkernError(f"'{name}' in the HDF5 file is an external or soft link, which refkern never follows.")
    items = {name: file[name] for name in ["/", *links]}
    for name, item in items.items():
        if isinstance(item, h5py.Dataset) and (item.is_virtual or item.external):
            raise RefkernError(f"The dataset '{name}' is stored outside the HDF5 file, so it is not read.")
        if isinstance(item, h5py.Dataset) and item.id.get_create_plist().get_nfilters():  # It may load a plugin.
            raise RefkernError(f"The dataset '{name}' in the HDF5 file has a filter. Save it without compression.")
    # Keras reads a dataset as often as its group lists it.
    weight_bytes = sum(
        getattr(item.get(_to_text(weight_name)), "nbytes", 0)
        for item in items.values()
        for attribute in item.attrs
        if isinstance(item, h5py.Group) and attribute.startswith("weight_names")
        for weight_name in item.attrs[attribute]
    )
    if weight_bytes > file_size:
        raise RefkernError(f"The HDF5 file declares {weight_bytes:,} bytes of weights, but has only {file_size:,}.")
