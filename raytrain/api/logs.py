"""Reads what a run's driver and workers have printed."""

import os
from collections.abc import Iterator

from raytrain.errors import InputError
from raytrain.periodic import ticks
from raytrain.runs.driver_heartbeat import starting_drivers
from raytrain.runs.folder import RunFolder
from raytrain.runs.log_reading import LogLine, LogReader
from raytrain.runs.status import read_status
from raytrain.storage.retries import RETRY_POLICY

_OUTAGE_SECONDS = 600
_LAST_LINES_SECONDS = 3  # A driver writes these after the run's outcome.


def logs(
    run: str | os.PathLike[str], *, attempt: int | None = None, worker: int | None = None, follow: bool = False
) -> Iterator[LogLine]:
    """Yields the lines of all attempts and processes, or of one. With `follow`, it goes on until the run has ended."""
    folder = RunFolder.open(run)
    count = len(folder.attempts.all())
    if attempt is not None and not 1 <= attempt <= count + 1:
        raise InputError(f"{folder} has no attempt {attempt}. It has had {count}, and they count from 1.")
    reader = LogReader(folder, attempt)
    lines = _followed(folder, reader) if follow else reader.new_lines()
    return (line for line in lines if worker is None or line.source == f"worker {worker}")


def _followed(folder: RunFolder, reader: LogReader) -> Iterator[LogLine]:
    running_at = None
    for now in ticks(0.5 if folder.location.is_local else 2):
        with RETRY_POLICY.retrying_for(_OUTAGE_SECONDS):
            if starting_drivers(folder) or read_status(folder).state == "running":
                running_at = now
            lines = list(reader.new_lines())
        yield from lines
        if running_at is None or now - running_at > _LAST_LINES_SECONDS:
            return
