"""Writes the journal as TensorBoard's event files. Each launch writes them anew, so that every step appears once."""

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
from raytrain.periodic import Periodic
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import Entry, JournalReader

_SUFFIX = ".raytrain"
_POLL_SECONDS = 2
_CLOSE_TIMEOUT_SECONDS = 60


def require_tensorboard(config: Config) -> None:
    if config.tracking.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise config.mistake("tracking.tensorboard", "needs its package. Run: pip install tensorboard")


class TensorBoardLogger:
    """Writes a run's event files from a thread: in the run folder if that is local, and else under ./tensorboard."""

    def __init__(self, run: RunFolder, warn: Callable[[str], None]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if run.location.is_local:
            self.folder = Path(run.location.url, "tensorboard")
        else:
            # Runs in two buckets may share a name, and neither may replace the other's files.
            digest = hashlib.sha256(run.location.url.encode()).hexdigest()[:6]
            self.folder = Path("tensorboard", f"{run.location.name}-{digest}").absolute()
        for earlier in self.folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        self._run = run
        self._journal = JournalReader(run)
        self._warn = warn
        self._writer: Any = SummaryWriter(str(self.folder), filename_suffix=_SUFFIX)
        self._last_steps: dict[str, int] = {}
        self._thread = Periodic("tensorboard", _POLL_SECONDS, self._catch_up, self._catch_up).start()

    def close(self) -> None:
        self._thread.close(_CLOSE_TIMEOUT_SECONDS)
        with contextlib.suppress(OSError):
            self._writer.close()

    def _catch_up(self) -> None:
        try:
            with contextlib.suppress(StorageError):  # Training reports a fault that lasts.
                for entry in self._journal.new_entries():
                    self._write(entry)
            self._writer.flush()
        except OSError as error:
            self._warn(
                f"Cannot write TensorBoard's files in {self.folder}: {error}. The next launch writes them again."
            )
            self._warn = lambda _: None  # Once is enough.

    def _write(self, entry: Entry) -> None:
        for name, value in entry.metrics.items():
            if self._claim_step(name, entry.step):
                self._writer.add_scalar(name, value, entry.step, entry.time)
        for name, histogram in (entry.histograms or {}).items():
            if self._claim_step(name, entry.step):
                limits = np.linspace(histogram.low, histogram.high, len(histogram.counts) + 1)[1:].tolist()
                self._writer.add_histogram_raw(
                    name,
                    histogram.low,
                    histogram.high,
                    sum(histogram.counts),
                    histogram.sum,
                    histogram.squares,
                    limits,
                    histogram.counts,
                    entry.step,
                    entry.time,
                )
        if entry.file:
            name = entry.file.split("-", 2)[-1]  # The file is samples/step-NUMBER-NAME.
            if self._claim_step(name, entry.step):
                self._write_sample(name, (self._run.location / entry.file).read() or b"", entry)

    def _write_sample(self, name: str, content: bytes, entry: Entry) -> None:
        from PIL import Image
        from tensorboard.compat.proto.event_pb2 import Event

        if name == "graph.pb":
            self._writer._get_file_writer().add_event(Event(graph_def=content), None, entry.time)
        elif name.endswith(".png") and content:
            pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
            self._writer.add_image(name.removesuffix(".png"), pixels, entry.step, entry.time, dataformats="HWC")
        elif entry.text:
            indented = "".join(f"    {line}\n" for line in entry.text.splitlines())  # So that it is not Markdown.
            self._writer.add_text(name.removesuffix(".txt"), indented, entry.step, entry.time)

    def _claim_step(self, name: str, step: int) -> bool:
        """Returns whether this step is later than all that were written under this name, and if so records it."""
        if step <= self._last_steps.get(name, -1):
            return False
        self._last_steps[name] = step
        return True
