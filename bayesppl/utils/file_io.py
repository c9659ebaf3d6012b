"""Size-limited reads and atomic writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from bayesppl.errors import BayespplError

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 256 * 2**20
_CHUNK_BYTES = 2**16


def read_bytes(path: PathLike) -> bytes:
    """Read a file, decompressing it if its name ends in `.gz`.

    Raises:
        BayespplError: If the file cannot be read, or its decompressed size exceeds `MAX_FILE_BYTES`.
    """
    import gzip
    import zlib

    opener = gzip.open if str(path).lower().endswith(".gz") else open
    try:
        with opener(path, "rb") as stream:
            # Read in chunks, because `read(MAX_FILE_BYTES)` would allocate `MAX_FILE_BYTES` up front.
            content = b"".join(islice(iter(lambda: stream.read(_CHUNK_BYTES), b""), MAX_FILE_BYTES // _CHUNK_BYTES + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise BayespplError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise BayespplError(f"{path}: holds more than the limit of {MAX_FILE_BYTES // 2**20} MB; is it the right file?")
    return content


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file through `read_bytes`, dropping any byte order mark."""
    content = read_bytes(path)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BayespplError(f"{path}:{line}: is not UTF-8 text; save the file as UTF-8") from None


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same extension, which is renamed to `path` if the block succeeds.

    Raises:
        BayespplError: If writing fails. An existing file at `path` is then unchanged.
    """
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".partial-{os.getpid()}-{target.name}")
    try:
        if Path(path).is_char_device() or Path(path).is_fifo():  # A pipe or a terminal cannot be replaced.
            yield Path(path)
            return
        temporary_path.touch(target.stat().st_mode if target.exists() else 0o666)
        try:
            yield temporary_path
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise BayespplError(f"{path}: cannot be written: {error.strerror or error}") from None
