"""Submits a run through Ray's Jobs SDK, follows its log, and sends it again if the job is lost."""

import asyncio
import contextlib
import json
import math
import re
import shlex
import signal
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from raytrain.config.settings import Config
from raytrain.errors import InputError, RaytrainError, StorageError, TrainingError, exit_status_after
from raytrain.launch.on_ray.timeouts import in_background
from raytrain.launch.outputs import require_outside_job_folder
from raytrain.launch.remote.dashboard import RUN_KEY, Dashboard
from raytrain.launch.remote.job_bundle import STOP_WAIT_VARIABLE, Work, command, configs_of
from raytrain.launch.remote.options import require_valid
from raytrain.launch.remote.retries import Retries
from raytrain.launch.remote.upload import staged
from raytrain.periodic import Periodic, ticks
from raytrain.runs.status import Status
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal

_STOP_SECONDS = 120
_UNREACHABLE_SECONDS = 60
_REQUEST_SECONDS = 30
_DRAIN_SECONDS = 45
_TERMINATED = exit_status_after(signal.SIGTERM)
# Ray's log is the job's only way back, so the status that `train --json` prints is among its lines.
_JSON_RESULT = '{"run": '
_RAYS_LINES = re.compile(r"Running entrypoint for job |\d{4}-\d\d-\d\d \S+\s+INFO ")


class Submitted(Status):
    """A run's status as its job last reported it, with that job's id and state."""

    job_id: str
    job_status: str
    sweep: dict[str, Any] | None = None
    """What `raytrain.sweep` returns, if the job ran one."""


class _JobLostError(TrainingError):
    """The job ended with its node or its supervisor, so nothing on the cluster is left to start it again."""


def submit_job(
    work: Work,
    address: str | None,
    folder: Path | None,
    runtime_env: Mapping[str, Any],
    wait: bool,
    retries: int,
    terminal: Terminal,
    **flags: bool,
) -> Submitted:
    """Uploads the job bundle and starts `raytrain train` or `sweep` on it, with `flags` as that command's options.

    The job itself replaces a driver that is killed. A job that is lost as a whole is sent again from here.
    """
    require_valid("retries", retries)
    config = configs_of(work)[0]
    verb = "train" if isinstance(work, Config) else "sweep"
    if retries and verb == "sweep":
        raise InputError("--retries is for one run. A sweep restarts its own trials, and the same command resumes it.")
    require_outside_job_folder(config, lambda path: not path.startswith(("/", "~")))
    dashboard = Dashboard(address)
    environment = _environment(runtime_env)
    excludes = environment.pop("excludes", [])
    run = shlex.quote(config.run.dir)
    advice = f"`raytrain status {run} --follow` shows it, and `raytrain stop {run}` saves and stops it."
    if retries:
        advice += " The job replaces a driver that is killed, but nothing will send it again if the head is lost."
    budget = Retries(retries)
    with staged(work, folder, excludes, terminal.note) as (upload, size):
        while True:
            with dashboard.client() as client:
                try:  # Before the job exists, so that an interrupt cannot leave one that `stop` does not find.
                    dashboard.remember(Location.of(config.run.dir))
                except StorageError as error:
                    terminal.warn(f"{error} While the job is pending, `raytrain stop` needs --address.")
                job_id = _send(
                    client,
                    patience=config.cluster.wait_seconds if budget.used else 0,
                    entrypoint=command(verb, ".", budget.prefix(), json=True, **flags),
                    runtime_env={**environment, "working_dir": str(upload)},
                    metadata={RUN_KEY: config.run.dir},
                )
            terminal.note(f"Submitted {job_id} to {dashboard.address}, with {size / 1e3:,.0f} kB of files.")
            if not wait:
                terminal.note(advice)
                return Submitted(run=config.run.dir, state="running", job_id=job_id, job_status="PENDING")
            try:
                return _JobFollower(client, job_id, budget, terminal).follow(config)
            except _JobLostError as error:
                if not budget.left:
                    raise TrainingError(f"{error} The same command resumes the run.") from None
                terminal.warn(budget.spend(str(error)))
            except KeyboardInterrupt:
                terminal.note(f"The job goes on. {advice}")
                raise


class _JobFollower:
    """Shows a job's log until the job ends, and picks out the status that its command prints last."""

    def __init__(self, client: Any, job_id: str, retries: Retries, terminal: Terminal) -> None:
        self._client = client
        self._job_id = job_id
        self._retries = retries
        self._terminal = terminal
        self._lines_seen = 0
        self._result: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def follow(self, config: Config) -> Submitted:
        # In a thread, because a notebook's own event loop is already running.
        tail = Periodic("tail", 1, lambda: asyncio.run(self._tail())).start()
        try:
            job = self._wait_for_end(config.cluster.wait_seconds)
            with contextlib.suppress(OSError, RuntimeError):
                self._show(_ask(lambda: self._client.get_job_logs(self._job_id)).split("\n")[:-1], 0)
        finally:
            self._closed = True
            tail.cancel()
        if job.status == "FAILED":
            raise self._failure(job)
        values = {"run": config.run.dir, "state": "stopped", **self._result, "job_id": self._job_id}
        if "trials" in values:
            values["sweep"] = self._result
        metrics = values.get("metrics", {})
        values["metrics"] = {name: math.nan if value is None else value for name, value in metrics.items()}
        return Submitted(**values, job_status=job.status.value)

    def _wait_for_end(self, new_head_seconds: float) -> Any:
        """Returns the job once it has ended. Silence is no proof of its loss: only a head that does not know it is."""
        from ray.exceptions import AuthenticationError

        answered_at = 0.0
        running_at = 0.0
        is_answering = True
        for now in ticks(1):
            patience = max(_UNREACHABLE_SECONDS, new_head_seconds if self._retries.left else 0)
            if now - answered_at >= patience:
                break
            try:
                job = _ask(self._job)
            except (OSError, RuntimeError):
                if is_answering:
                    self._terminal.warn(f"The cluster does not answer. Waiting up to {patience:g} s for it.")
                is_answering = False
                continue
            except AuthenticationError:  # It has another token.
                job = None
            if job is None:
                raise _JobLostError(f"The cluster has a new head, which does not know {self._job_id}.")
            answered_at = now
            is_answering = True
            self._retries.since = self._retries.since or job.start_time / 1000
            if not job.status.is_terminal():
                running_at = now
            # A driver exits alike for SIGTERM and for its node's drain notice. After the second, the head goes too.
            elif not (self._retries.left and job.driver_exit_code == _TERMINATED and now - running_at < _DRAIN_SECONDS):
                return job
        raise TrainingError(
            f"The cluster has not answered about {self._job_id} for {patience:g} s. `raytrain status` tells "
            "whether the run goes on. If it does not, the same command resumes it, on this cluster or another."
        )

    def _job(self) -> Any:
        try:
            return self._client.get_job_info(self._job_id)
        except RuntimeError:  # Ray raises this for an unknown job, and for any other refusal.
            return next((job for job in self._client.list_jobs() if job.submission_id == self._job_id), None)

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
                    self._retries.count(line)
                    self._terminal.note(line)

    def _failure(self, job: Any) -> RaytrainError:
        if job.driver_exit_code == 127:
            return InputError("The cluster has no raytrain command. Install raytrain on every node, or in the image.")
        if job.error_type == "JOB_SUPERVISOR_ACTOR_DIED" or (job.driver_exit_code or 0) < 0:
            return _JobLostError(f"{self._job_id} was killed.")
        if job.driver_exit_code is None:
            advice = "Check --runtime-env and the head node. The same command then resumes the run."
            return TrainingError(f"Ray could not run {self._job_id}: {str(job.message).strip()}\n{advice}")
        kind = InputError if job.driver_exit_code == 2 else TrainingError
        return kind(f"{self._job_id} ended with status {job.driver_exit_code}. Its log, above, says why.")


def _send(client: Any, patience: float, **job: Any) -> str:
    """Returns the new job's id. A new head answers before it takes jobs, so a refusal counts only after `patience`."""
    for _ in ticks(1, patience) if patience else ():
        with contextlib.suppress(RuntimeError):
            return str(client.submit_job(**job))
    return str(client.submit_job(**job))


def _ask(request: Callable[[], Any]) -> Any:
    """Gives up a request to a head that has gone silent. Ray's client would wait for ever."""
    return in_background(request).result(_REQUEST_SECONDS)


def _environment(given: Mapping[str, Any]) -> dict[str, Any]:
    if "working_dir" in given:
        raise InputError("The runtime environment sets working_dir. Remove it there, and pass --working-dir.")
    variables = given.get("env_vars") or {}
    excludes = given.get("excludes") or []
    if not isinstance(variables, Mapping) or not isinstance(excludes, list):
        raise InputError("In a runtime environment, env_vars holds names and values, and excludes a list. Correct it.")
    return {**given, "env_vars": {STOP_WAIT_VARIABLE: str(_STOP_SECONDS), **variables}, "excludes": excludes}
