"""Submits a run through Ray's Jobs SDK, and follows its log."""

import asyncio
import contextlib
import json
import math
import re
import shlex
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytrain.config.settings import Config
from raytrain.errors import InputError, RaytrainError, StorageError, TrainingError
from raytrain.launch.outputs import require_outside_job_folder
from raytrain.launch.remote.dashboard import RUN_KEY, Dashboard
from raytrain.launch.remote.job_bundle import STOP_WAIT_VARIABLE, command
from raytrain.launch.remote.upload import staged
from raytrain.periodic import Periodic, ticks
from raytrain.runs.status import Status
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal

_STOP_SECONDS = 120
_UNREACHABLE_SECONDS = 60
# Ray's log is the job's only way back, so the status that `train --json` prints is among its lines.
_JSON_RESULT = '{"run": '
_RAYS_LINES = re.compile(r"Running entrypoint for job |\d{4}-\d\d-\d\d \S+\s+INFO ")


class Submitted(Status):
    """A run's status as its job last reported it, with that job's id and state."""

    job_id: str
    job_status: str


def submit_job(
    config: Config,
    address: str | None,
    folder: Path | None,
    runtime_env: Mapping[str, Any],
    wait: bool,
    terminal: Terminal,
    **flags: bool,
) -> Submitted:
    """Uploads the job bundle and starts `raytrain train` on it, with `flags` as that command's options."""
    require_outside_job_folder(config, lambda path: not path.startswith(("/", "~")))
    dashboard = Dashboard(address)
    environment = _environment(runtime_env)
    excludes = environment.pop("excludes", [])
    with staged(config, folder, excludes, terminal.note) as (upload, size), dashboard.client() as client:
        try:  # Before the job exists, so that an interrupt cannot leave one that `stop` does not find.
            dashboard.remember(Location.of(config.run.dir))
        except StorageError as error:
            terminal.warn(f"{error} While the job is pending, `raytrain stop` needs --address.")
        job_id = client.submit_job(
            entrypoint=command("train", ".", json=True, **flags),
            runtime_env={**environment, "working_dir": str(upload)},
            metadata={RUN_KEY: config.run.dir},
        )
    terminal.note(f"Submitted {job_id} to {dashboard.address}, with {size / 1e3:,.0f} kB of files.")
    run = shlex.quote(config.run.dir)
    advice = f"`raytrain status {run} --follow` shows it, and `raytrain stop {run}` saves and stops it."
    if not wait:
        terminal.note(advice)
        return Submitted(run=config.run.dir, state="running", job_id=job_id, job_status="PENDING")
    try:
        return _JobFollower(client, job_id, terminal).follow(config.run.dir)
    except KeyboardInterrupt:
        terminal.note(f"The job goes on. {advice}")
        raise


class _JobFollower:
    """Shows a job's log until the job ends, and picks out the status that its command prints last."""

    def __init__(self, client: Any, job_id: str, terminal: Terminal) -> None:
        self._client = client
        self._job_id = job_id
        self._terminal = terminal
        self._lines_seen = 0
        self._result: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def follow(self, run: str) -> Submitted:
        # In a thread, because a notebook's own event loop is already running.
        tail = Periodic("tail", 1, lambda: asyncio.run(self._tail())).start()
        try:
            job = self._wait_for_end()
            with contextlib.suppress(OSError, RuntimeError):
                self._show(self._client.get_job_logs(self._job_id).split("\n")[:-1], 0)
        finally:
            self._closed = True
            tail.cancel()
        if job.status == "FAILED":
            raise self._failure(job)
        values = {"run": run, "state": "stopped", **self._result}
        metrics = values.get("metrics", {})
        values["metrics"] = {name: math.nan if value is None else value for name, value in metrics.items()}
        return Submitted(**values, job_id=self._job_id, job_status=job.status.value)

    def _wait_for_end(self) -> Any:
        answered_at = time.monotonic()
        for _ in ticks(1):
            if time.monotonic() - answered_at >= _UNREACHABLE_SECONDS:
                break
            with contextlib.suppress(OSError, RuntimeError):
                job = self._client.get_job_info(self._job_id)
                if job.status.is_terminal():
                    return job
                answered_at = time.monotonic()
        raise TrainingError(
            f"The cluster has not answered about {self._job_id} for {_UNREACHABLE_SECONDS} s. `raytrain status` tells "
            "whether the run goes on. If it does not, the same command resumes it, on this cluster or another."
        )

    async def _tail(self) -> None:
        """Shows the log for as long as one connection lasts. Each starts at the log's first line."""
        first = 0
        rest = ""
        with contextlib.suppress(Exception):  # The job's status decides; the log is only shown.
            async for text in self._client.tail_job_logs(self._job_id):
                *lines, rest = (rest + text).split("\n")
                self._show(lines, first)
                first += len(lines)

    def _show(self, lines: list[str], first: int) -> None:
        """Shows those of the lines that are new. They start at the log's line number `first`."""
        with self._lock:
            if self._closed:
                return
            for line in lines[self._lines_seen - first :]:
                self._lines_seen += 1
                if line.startswith(_JSON_RESULT):
                    self._result = json.loads(line)
                elif not _RAYS_LINES.match(line):
                    self._terminal.note(line)

    def _failure(self, job: Any) -> RaytrainError:
        if job.driver_exit_code == 127:
            return InputError("The cluster has no raytrain command. Install raytrain on every node, or in the image.")
        if job.driver_exit_code is None:
            advice = "Check --runtime-env and the head node. The same command then resumes the run."
            return TrainingError(f"Ray could not run {self._job_id}: {str(job.message).strip()}\n{advice}")
        kind = InputError if job.driver_exit_code == 2 else TrainingError
        return kind(f"{self._job_id} ended with status {job.driver_exit_code}. Its log, above, says why.")


def _environment(given: Mapping[str, Any]) -> dict[str, Any]:
    if "working_dir" in given:
        raise InputError("The runtime environment sets working_dir. Remove it there, and pass --working-dir.")
    variables = given.get("env_vars") or {}
    excludes = given.get("excludes") or []
    if not isinstance(variables, Mapping) or not isinstance(excludes, list):
        raise InputError("In a runtime environment, env_vars holds names and values, and excludes a list. Correct it.")
    return {**given, "env_vars": {STOP_WAIT_VARIABLE: str(_STOP_SECONDS), **variables}, "excludes": excludes}
