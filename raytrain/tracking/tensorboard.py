"""Follows the journal into TensorBoard's files. Each launch writes them anew, so that every step appears once."""

import contextlib
import hashlib
import importlib.util
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.config.settings import Config
from raytrain.errors import StorageError
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import Entry, JournalReader
from raytrain.tracking.following import Follower

_SUFFIX = ".raytrain"
_POLL_SECONDS, _LAST_SECONDS = 2, 60


def require_tensorboard(config: Config) -> None:
    if config.tracking.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise config.mistake("tracking.tensorboard", "needs its package. Run: pip install tensorboard")


class TensorBoardFiles:
    def __init__(self, run: RunFolder, warn: Callable[[str], None]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Runs in two buckets may share a name, and neither may replace the other's files.
        own_name = f"{run.location.name}-{hashlib.sha256(run.location.url.encode()).hexdigest()[:6]}"
        local = run.location.is_local
        self.folder = Path(run.location.url, "tensorboard") if local else Path("tensorboard", own_name).absolute()
        for earlier in self.folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        self._run, self._journal, self._warn = run, JournalReader(run), warn
        self._writer: Any = SummaryWriter(str(self.folder), filename_suffix=_SUFFIX)
        self._highest: dict[str, int] = {}
        self._follower = Follower(self._catch_up, _POLL_SECONDS)

    def close(self) -> None:
        self._follower.close(_LAST_SECONDS)
        with contextlib.suppress(OSError):
            self._writer.close()

    def _catch_up(self, _last: bool) -> None:
        try:
            with contextlib.suppress(StorageError):  # Training reports a fault that lasts.
                for entry in self._journal.new_entries():
                    self._write(entry)
            self._writer.flush()
        except OSError as error:
            self._warn, warn = (lambda _: None), self._warn
            warn(f"Cannot write TensorBoard's files in {self.folder}: {error}. The next launch writes them again.")

    def _write(self, entry: Entry) -> None:
        for name, value in entry.metrics.items():
            if self._is_new(name, entry.step):
                self._writer.add_scalar(name, value, entry.step, entry.time)
        for name, each in (entry.histograms or {}).items():
            if self._is_new(name, entry.step):
                limits = np.linspace(each.low, each.high, len(each.counts) + 1)[1:].tolist()
                self._writer.add_histogram_raw(
                    name,
                    each.low,
                    each.high,
                    sum(each.counts),
                    each.sum,
                    each.squares,
                    limits,
                    each.counts,
                    entry.step,
                    entry.time,
                )
        if entry.file and self._is_new(name := entry.file.split("-", 2)[-1], entry.step):
            self._write_sample(name, (self._run.location / entry.file).read() or b"", entry)

    def _write_sample(self, name: str, content: bytes, entry: Entry) -> None:
        from PIL import Image
        from tensorboard.compat.proto.event_pb2 import Event

        if name == "graph.pb":
            self._writer._get_file_writer().add_event(Event(graph_def=content), None, entry.time)
        elif name.endswith(".png") and content:
            pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
            self._writer.add_image(name.removesuffix(".png"), pixels, entry.step, entry.time, dataformats="HWC")
        elif entry.text:  # Indented, so that it is not read as Markdown.
            self._writer.add_text(
                name.removesuffix(".txt"),
                "".join(map("    {}\n".format, entry.text.splitlines())),
                entry.step,
                entry.time,
            )

    def _is_new(self, name: str, step: int) -> bool:
        is_new = step > self._highest.get(name, -1)
        self._highest[name] = max(step, self._highest.get(name, -1))
        return is_new
