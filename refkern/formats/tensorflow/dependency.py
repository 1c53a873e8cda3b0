"""Import TensorFlow for the few jobs that need it, without its log noise."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from refkern.errors import RefkernError


@contextlib.contextmanager
def import_tensorflow(purpose: str) -> Iterator[Any]:
    """Yield the `tensorflow` module. Its C++ code writes to file descriptor 2, so that is redirected too."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    sys.stderr.flush()
    original_stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), 2)
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            try:
                import tensorflow
            except ImportError as error:
                advice = 'Install it with `pip install ".[tensorflow]"` in refkern\'s directory'
                raise RefkernError(f"{purpose} needs TensorFlow. {advice}. ({error})") from error
            yield tensorflow
    finally:
        sys.stderr.flush()
        os.dup2(original_stderr, 2)
        os.close(original_stderr)
