"""Opens a local file through the compression that its name gives."""

import functools
import lzma
import sys
import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from raytrain.storage.filesystems import filesystem

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LONG_ZSTD = "zstd-long"
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": _LONG_ZSTD, ".zstd": _LONG_ZSTD, ".bz2": "bz2", ".xz": "xz"}
UNPACKING_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def open_unpacked(path: Path, suffix: str) -> AbstractContextManager[IO[bytes]]:
    from fsspec.compression import register_compression
    from fsspec.core import OpenFile

    # `zstd --long=31` asks for a window of 2 GiB, and the library allows 128 MiB unless it is told more.
    long_window = functools.partial(zstd.ZstdFile, options={zstd.DecompressionParameter.window_log_max: 31})
    register_compression(_LONG_ZSTD, long_window, [], force=True)
    # This is what `fsspec.open` returns, but that would read "::" in a file's name as a chain of URLs.
    file: AbstractContextManager[IO[bytes]] = OpenFile(
        filesystem("file"), str(path), compression=COMPRESSIONS.get(suffix)
    )
    return file
