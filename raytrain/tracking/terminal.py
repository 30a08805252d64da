"""Shows progress on standard error: a live bar on a terminal, and plain lines when piped."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from raytrain.errors import StorageError
from raytrain.periodic import Periodic
from raytrain.redaction import redact
from raytrain.runs.journal import Entry, JournalReader
from raytrain.runs.logs import DRIVER, RunLog
from raytrain.tracking.formatting import duration_text, metrics_text, printable

_SECONDS_BETWEEN_LINES = 5


class Terminal:
    """Prints messages and a run's progress for the user, with credentials and control characters removed."""

    def __init__(self, quiet: bool = False) -> None:
        # The stream is fixed now, because sys.stderr is later pointed at Ray's log.
        self._console = Console(file=sys.stderr, quiet=quiet, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._recent: deque[Entry] = deque(maxlen=100)
        self._printed_at = 0.0
        self.log = RunLog()
        """Gets every message too, and is kept if the command trains a run."""

    @property
    def is_live(self) -> bool:
        return self._live is not None

    def note(self, text: str, style: str = "") -> None:
        self.log.add(DRIVER, text)
        self._console.print(Text(printable(redact(text)), style))

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}", "yellow")

    def waiting(self, text: str) -> None:
        """Shows what the command is waiting for, beside a spinner until the next update replaces it."""
        if self._live:
            self.log.add(DRIVER, text)
            self._live.update(Spinner("dots", Text(redact(text))))
        else:
            self.note(text)

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """Inside the block, progress is redrawn in place if standard error is a terminal."""
        if not self._console.is_terminal or self._console.is_dumb_terminal:
            yield
            return
        with Live(console=self._console, transient=True, redirect_stdout=False, redirect_stderr=False) as self._live:
            try:
                yield
            finally:
                self._live = None

    @contextlib.contextmanager
    def following(self, journal: JournalReader, seconds: float) -> Iterator[None]:
        """Inside the block, a thread shows the journal's new entries at this interval."""

        def catch_up() -> None:
            with contextlib.suppress(StorageError):  # Training reports a fault that lasts.
                for entry in journal.new_entries():
                    self.show(entry)

        thread = Periodic("terminal", seconds, catch_up, catch_up).start()
        try:
            yield
        finally:
            thread.close(timeout=10)

    def show(self, entry: Entry, restarts: bool = False) -> None:
        """Shows one journal entry. A driver leaves `restarts` off, since it reports each as it happens."""
        if entry.kind == "warning" or (restarts and entry.kind == "restart"):
            self.warn(entry.text or "")
        elif entry.kind in ("started", "note"):
            self.note(entry.text or "")
        if entry.kind == "started":
            self._recent.clear()
            self._show_progress(entry)
        elif entry.kind == "metrics" and "train/lr" in entry.metrics:
            self._show_progress(entry)
        elif entry.kind == "metrics":
            split = next(iter(entry.metrics)).partition("/")[0]
            scores = {name: value for name, value in entry.metrics.items() if name != f"{split}/count"}
            self.note(f"{_position(entry)}  {split}  {metrics_text(scores)}", "bold")

    def _show_progress(self, entry: Entry) -> None:
        self._recent.append(entry)
        first = self._recent[0]
        left = ""
        if entry.step > first.step and entry.last_step:
            seconds = (entry.last_step - entry.step) * (entry.time - first.time) / (entry.step - first.step)
            left = f"{duration_text(seconds)} left"
        figures = metrics_text(_headline(entry.metrics))
        if self._live:
            row = Table.grid(padding=(0, 2))
            row.add_row(_position(entry), ProgressBar(entry.last_step or 1, entry.step, width=30), left)
            self._live.update(Group(row, Text(figures)))
        if figures and (entry.time - self._printed_at >= _SECONDS_BETWEEN_LINES or entry.step == entry.last_step):
            self._printed_at = entry.time
            line = f"{_position(entry)}  {figures}  {left}".rstrip()
            if self._live:
                self.log.add(DRIVER, line)
            else:
                self.note(line)


def _position(entry: Entry) -> str:
    return f"epoch {entry.epoch or 0:.2f}  step {entry.step}/{entry.last_step}"


def _headline(metrics: dict[str, float]) -> dict[str, float]:
    """Chooses the few training metrics that fit on a line. MLflow has the rest."""
    phase_losses = [name for name in metrics if name.count("/") == 2 and name.endswith("/loss")]
    wanted = ["train/lr", *(phase_losses or ["train/loss"])]
    if "train/perplexity" in metrics:
        wanted.append("train/perplexity")
    else:
        wanted += ["train/accuracy", "train/robust_accuracy"]
    return {name: value for name, value in metrics.items() if name in wanted or name.endswith("_per_second")}
