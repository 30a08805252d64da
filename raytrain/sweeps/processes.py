"""Trains some trials side by side, each in a process of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Generator
from pathlib import Path

from raytrain.errors import StorageError, TrainingError
from raytrain.launch.interrupts import STOP_SIGNALS
from raytrain.runs.sweeps import Trial
from raytrain.sweeps.room import Room
from raytrain.sweeps.trial import Order, Report

_POLL_SECONDS = 0.1
_MAX_KILLS = 3


class _Process:
    """One trial's process. Closing its standard input asks it to save and stop."""

    def __init__(self, trial: Trial, order: Order, variables: dict[str, str], scratch: Path) -> None:
        self.trial = trial
        self._report = scratch / f"{trial.name}.json"
        self._report.unlink(missing_ok=True)
        self._errors = scratch / f"{trial.name}.txt"
        command = [sys.executable, "-m", "raytrain.sweeps.trial", str(self._report)]
        with self._errors.open("wb") as errors:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=errors, env=os.environ | variables
            )
        assert self._process.stdin
        self._input = self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # Its report, or the lack of one, says why.
            self._input.write(order.model_dump_json().encode() + b"\n")
            self._input.flush()

    def report(self) -> Report | None:
        """Returns how it has ended, or None while it runs."""
        if (status := self._process.poll()) is None:
            return None
        self.ask_to_stop()
        with contextlib.suppress(OSError, ValueError):
            return Report.model_validate_json(self._report.read_bytes())
        if -status in STOP_SIGNALS:
            return Report(outcome="stopped")
        if status < 0:
            return Report(outcome="killed", error=f"Its process was killed by signal {-status}.")
        last_lines = self._errors.read_text(errors="replace").strip().split("\n")[-10:]
        return Report(outcome="failed", error="\n".join([f"Its process ended with status {status}.", *last_lines]))

    def ask_to_stop(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._input.close()

    def wait(self) -> None:
        self._process.wait()


def train_side_by_side(
    orders: list[tuple[Trial, Order]], room: Room, slots: int, show: Callable[[list[Trial]], None]
) -> Generator[tuple[Trial, Report], None, None]:
    """Yields each trial as it ends. One that was killed, or found no room beside the others, is started again."""
    waiting = deque(trial for trial, _ in orders)
    order_of = {trial.number: order for trial, order in orders}
    running: dict[int, _Process] = {}
    kills: Counter[int] = Counter()
    limit = slots
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        try:
            while waiting or running:
                while waiting and len(running) < limit:
                    slot = min(set(range(slots)) - running.keys())
                    trial = waiting.popleft()
                    running[slot] = _Process(trial, order_of[trial.number], room.variables(slot, slots), Path(scratch))
                show([process.trial for process in running.values()])
                time.sleep(_POLL_SECONDS)
                for slot, process in list(running.items()):
                    if (report := process.report()) is None:
                        continue
                    del running[slot]
                    trial = process.trial
                    kills[trial.number] += report.outcome == "killed"
                    if report.outcome == "no room" and running:
                        limit = len(running)
                        waiting.appendleft(trial)
                    elif report.outcome == "killed" and kills[trial.number] < _MAX_KILLS:
                        waiting.appendleft(trial)
                    elif report.outcome in ("no room", "blocked"):
                        kind = TrainingError if report.outcome == "no room" else StorageError
                        raise kind(f"{trial.name}: {report.error}\nThe same command goes on with the sweep.")
                    else:
                        yield trial, report
        finally:
            for process in running.values():
                process.ask_to_stop()
            for process in running.values():
                process.wait()
