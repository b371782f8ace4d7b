"""NumPy archives: writing one atomically, and reading one that may be damaged."""

import io
import math
import os
import secrets
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._backend.autodiff import Array
from .._covariance.base import check_dense_size

# A zip file's end-of-central-directory record: its signature, the bytes that hold the number of
# entries, and its size with the longest possible comment.
_END_SIGNATURE = b"PK\x05\x06"
_ENTRY_COUNT_BYTES = slice(10, 12)
_MAX_END_RECORD_SIZE = 22 + 2**16


def write_archive(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    """Write the arrays `fields` to `path`, replacing a file atomically or streaming to a pipe."""
    if Path(path).exists() and not Path(path).is_file():
        buffer = io.BytesIO()
        np.savez(buffer, **fields)
        Path(path).write_bytes(buffer.getbuffer())
        return
    target = Path(path).resolve()
    temporary = target.with_name(f".{secrets.token_hex(8)}.lrdgauss")
    try:
        with temporary.open("xb") as file:
            np.savez(file, **fields)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            # Raise if the file is write-protected, which `replace` would not check.
            target.open("ab").close()
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    except OSError as error:
        error.filename = os.fspath(path)  # The caller does not know the temporary file.
        raise
    finally:
        temporary.unlink(missing_ok=True)


def read_archive(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Read every array in the archive at `path`, by name.

    Raises ValueError if the file is damaged or is not a NumPy archive.
    """
    with Path(path).open("rb") as file:
        try:
            return _read_entries(file if file.seekable() else io.BytesIO(file.read()))
        except MemoryError:
            raise
        except Exception as error:  # Each decompressor and parser has its own exception types.
            raise ValueError(
                f"{path} is truncated, damaged or not an lrdgauss file: {error}"
            ) from error


def _read_entries(file: IO[bytes]) -> dict[str, Array]:
    """Read every array in `file`, after checking the sizes, the directory and the checksums."""
    file_size = file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        unpacked_size = sum(entry.file_size for entry in entries)
        if unpacked_size > file_size:  # `save` never compresses, so its files pass at any size.
            check_dense_size((unpacked_size // 8,))
        # A damaged length in the directory makes zipfile skip later entries without an error.
        if (n_entries := _read_entry_count(file, file_size)) != len(entries):
            raise ValueError(f"its directory lists {len(entries)} of {n_entries} entries")
        # NumPy parses each header before zipfile has seen the checksum that covers it.
        if (damaged_name := archive.testzip()) is not None:
            raise ValueError(f"{damaged_name} does not match its header or checksum")
        return {
            entry.filename.removesuffix(".npy"): _read_array(archive, entry) for entry in entries
        }


def _read_entry_count(file: IO[bytes], file_size: int) -> int:
    """Read the number of entries that the end record of the zip `file` declares."""
    file.seek(max(0, file_size - _MAX_END_RECORD_SIZE))
    tail = file.read()
    end_record = tail[tail.rindex(_END_SIGNATURE) :]
    return int.from_bytes(end_record[_ENTRY_COUNT_BYTES], "little")


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    """Read the array in `entry`, after checking its size against the shape in its header.

    NumPy would allocate that shape before reading any data.
    """
    npy = np.lib.format
    with archive.open(entry) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        expected_size = file.tell() + math.prod(shape) * dtype.itemsize
        if expected_size != entry.file_size or not dtype.itemsize:
            check_dense_size(shape)
            raise ValueError(f"{entry.filename} does not hold the shape {shape} that it declares")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
