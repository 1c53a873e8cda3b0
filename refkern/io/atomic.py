"""Write a file so that readers see either the old contents or the complete new ones."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from refkern.errors import RefkernError
from refkern.io.paths import validate_regular_file


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears under its name only once it is complete. Of concurrent writers, the last to finish wins."""
    validate_regular_file(path)
    target = Path(os.path.realpath(path))  # A symbolic link stays a link.
    partial = target.parent / f".{target.name[:50]}.{os.urandom(8).hex()}.partial"
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):  # Before writing, so that a private file is never exposed.
                partial.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
        partial.replace(target)
    except OSError as error:
        raise RefkernError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
