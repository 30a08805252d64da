"""The log file that takes Ray's messages, and what workers print, off the terminal."""

import contextlib
import io
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from raytrain.errors import StorageError
from raytrain.redaction import redact
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location


class RayLog(io.TextIOBase):
    """A text stream that is held in memory until there is a run folder to keep it in."""

    def __init__(self) -> None:
        self.location: Location | None = None
        self._file: TextIO = io.StringIO()
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        with self._lock, contextlib.suppress(OSError):
            self._file.write(redact(text))
            self._file.flush()
        return len(text)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        with contextlib.redirect_stdout(self), contextlib.redirect_stderr(self):
            yield

    @contextlib.contextmanager
    def kept_in(self, run: Location) -> Iterator[None]:
        """Moves the log into the run folder. A local log can be read as it grows; a remote one is uploaded last."""
        self.location = run / "logs" / f"ray-{time.strftime('%Y%m%d-%H%M%S')}.log"
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            path = Path(self.location.url) if run.is_local else Path(scratch, "ray.log")
            with storage_errors("write", str(path)):
                path.parent.mkdir(exist_ok=True)
                file = path.open("a", encoding="utf-8", errors="replace")
            earlier = self._swap(file)
            if isinstance(earlier, io.StringIO):
                self.write(earlier.getvalue())
            try:
                yield
            finally:
                self._swap(io.StringIO())
                with contextlib.suppress(OSError):  # What a full disk did not take must not hide the run's own error.
                    file.close()
                with contextlib.suppress(StorageError):
                    if not run.is_local:
                        self.location.upload(path)

    def _swap(self, file: TextIO) -> TextIO:
        with self._lock:
            earlier = self._file
            self._file = file
        return earlier
