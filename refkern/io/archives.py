"""Open an untrusted zip archive."""

import io
import zipfile
from typing import IO

from refkern import limits
from refkern.errors import RefkernError
from refkern.text import escape_line


def open_zip(file: IO[bytes], label: str) -> zipfile.ZipFile:
    """The archive, if reading all of its members stays within the expansion limit."""
    archive = zipfile.ZipFile(file)
    for member in archive.infolist():
        validate_zip_member(member, label)
    limits.require_expansion(sum(member.file_size for member in archive.infolist()) - file.seek(0, io.SEEK_END), label)
    return archive


def validate_zip_member(member: zipfile.ZipInfo, label: str) -> None:
    """zipfile inflates no more than is requested, but does not limit what bzip2 and LZMA expand to."""
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise RefkernError(
            escape_line(f"'{member.filename}' in {label} is encrypted or not deflated. Unpack it first.")
        )


def read_zip_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """`ZipFile.read` inflates the whole stream before it truncates it to the declared size."""
    with archive.open(name) as stream:
        return stream.read(archive.getinfo(name).file_size)
