"""The worker process: it loads one driver and handles requests, one line of JSON each.

It may run in another environment, so it imports nothing of refkern and needs only NumPy and Python 3.9.
Arrays travel as raw bytes in a file, described in the JSON; nothing is pickled. Without ml_dtypes, a type that
NumPy lacks is a structured dtype with one unsigned field named after it, such as [("bfloat16", "u2")].
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import platform
import runpy
import shutil
import sys
import threading
import time
import traceback
from typing import IO, Any

import numpy as np

with contextlib.suppress(ImportError):
    import ml_dtypes  # noqa: F401  # Registers bfloat16, float8 and int4 with NumPy.

_PROGRAMMING_ERRORS = (LookupError, TypeError, AttributeError, NameError, ImportError)


def pack_value(value: Any, file: IO[bytes]) -> Any:
    if isinstance(value, dict):
        return {"items": [[key, pack_value(item, file)] for key, item in value.items()]}
    if isinstance(value, list):
        return [pack_value(item, file) for item in value]
    if not isinstance(value, (np.ndarray, np.generic, bytes)):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        texts = [s.decode("latin-1") if isinstance(s, bytes) else s for s in array.ravel().tolist()]
        return {"texts": texts, "shape": array.shape, "bytes": any(isinstance(s, bytes) for s in array.flat)}
    file.write(bytes(-file.tell() % 64))
    offset = file.tell()
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    (type_name,) = array.dtype.names or (array.dtype.name,)
    return {"dtype": type_name, "itemsize": array.itemsize, "shape": array.shape, "offset": offset}


def unpack_value(entry: Any, content: Any) -> Any:
    if isinstance(entry, list):
        return [unpack_value(item, content) for item in entry]
    if not isinstance(entry, dict):
        return entry
    if "items" in entry:
        return {key: unpack_value(item, content) for key, item in entry["items"]}
    if "texts" in entry:
        texts = [s.encode("latin-1") for s in entry["texts"]] if entry["bytes"] else entry["texts"]
        return np.array(texts, object).reshape(entry["shape"])
    try:
        dtype: np.dtype = np.dtype(entry["dtype"])
    except TypeError:
        dtype = np.dtype([(entry["dtype"], f"u{entry['itemsize']}")])
    return np.ndarray(entry["shape"], dtype, content, entry["offset"])


def save_value(value: Any, path: str) -> Any:
    with open(path, "wb") as file:
        file.write(b"\0")  # An empty file cannot be mapped.
        return pack_value(value, file)


def load_value(entry: Any, path: str) -> Any:
    return unpack_value(entry, np.memmap(path, mode="c"))


def clean_up_and_exit(scratch_directory: str) -> None:
    """A parent that is killed cannot remove its scratch directory, so its worker does."""
    shutil.rmtree(scratch_directory, ignore_errors=True)
    os._exit(1)


def exit_with_parent(parent_pid: int, scratch_directory: str) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    clean_up_and_exit(scratch_directory)


def load_driver(driver_path: str) -> dict[str, Any]:
    # A driver may import the modules beside it, but they must not shadow the runtime's package.
    sys.path[:] = [*(path for path in sys.path if path != os.path.dirname(__file__)), os.path.dirname(driver_path)]
    driver = runpy.run_path(driver_path)
    for name, parameters in ("version", ()), ("run", ("model_path", "inputs", "outputs", "options")):
        try:
            inspect.signature(driver[name]).bind(*parameters)
        except (KeyError, TypeError):
            raise TypeError(f"expected a function {name}({', '.join(parameters)})") from None
    return driver


def describe_error(error: Exception, driver_path: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == driver_path]
    location = f" ({os.path.basename(driver_path)}, line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {error}{location}"


def serve_requests(driver_path: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Keep what the runtime prints out of the replies.
    try:
        driver = load_driver(driver_path)
        print(json.dumps({"version": str(driver["version"]()), "machine": platform.machine()}), file=replies)
    except Exception as error:
        message = str(error) if isinstance(error, ImportError) else describe_error(error, driver_path)
        print(json.dumps({"error": message}), file=replies)
        return
    caches: dict[tuple[str, str], dict[str, Any]] = {}
    for request in map(json.loads, sys.stdin):
        try:
            reply = json.dumps(handle_request(driver, request, caches))
        except Exception as error:
            reply = json.dumps({"worker_error": describe_error(error, driver_path)})
        print(reply, file=replies)


def get_cache(caches: dict[tuple[str, str], dict[str, Any]], instance: str, model_path: str) -> dict[str, Any]:
    """The dict in which a driver may keep this model loaded. The models of any other `instance` are released."""
    if any(other != instance for other, _ in caches):
        caches.clear()
    return caches.setdefault((instance, model_path), {})


def handle_request(driver: dict[str, Any], request: dict[str, Any], caches: dict[Any, Any]) -> dict[str, Any]:
    """Return the runtime's outputs or its error. An error of the worker or the driver itself is raised."""
    facts = driver.get("facts", {})
    facts.clear()
    inputs = load_value(request["inputs"], request["inputs_file"])
    options, cache = request["options"], {}
    if "instance" in options:
        cache = options["cache"] = get_cache(caches, options.pop("instance"), request["model"])
    loaded = dict(cache)
    try:
        outputs = driver["run"](request["model"], inputs, request["outputs"], options)
    except Exception as error:
        cache.clear()
        raised_in_driver = traceback.extract_tb(error.__traceback__)[-1].filename == driver["__file__"]
        if raised_in_driver and isinstance(error, _PROGRAMMING_ERRORS):
            raise
        return {"error": str(error) or repr(error)}
    if not isinstance(outputs, dict):
        raise TypeError(f"run() returned {type(outputs).__name__}, expected a dict by output name")
    if outputs and not outputs.keys() & request["outputs"]:
        raise KeyError(f"run() returned {next(iter(outputs))!r}, expected the names in `outputs`")
    outputs = {name: outputs[name] for name in request["outputs"] if name in outputs}
    is_reused = bool(loaded) and all(cache.get(key) is value for key, value in loaded.items())
    return {"outputs": save_value(outputs, request["outputs_file"]), "facts": facts, "is_reused": is_reused}


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, args=(os.getppid(), sys.argv[2]), daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        serve_requests(sys.argv[1])
        sys.stdin.read()
    clean_up_and_exit(sys.argv[2])  # A parent that is alive kills its worker before it closes the pipes.
