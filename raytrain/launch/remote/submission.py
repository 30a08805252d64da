"""Submits a run through Ray's Jobs SDK, and follows its log."""

import asyncio
import contextlib
import io
import json
import logging
import os
import re
import shlex
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raytrain.config.settings import Config
from raytrain.errors import InputError, RaytrainError, TrainingError
from raytrain.launch.outputs import require_outside_job_folder
from raytrain.launch.remote.parcel import STOP_WAIT_VARIABLE, command
from raytrain.launch.remote.upload import staged
from raytrain.runs.status import Status
from raytrain.tracking.terminal import Terminal

_STOP_SECONDS = 120
_UNREACHABLE_SECONDS = 60
_ADDRESS_ADVICE = "Give --address the dashboard's URL, such as http://127.0.0.1:8265."
_CHATTER = re.compile(r"Running entrypoint for job |\d{4}-\d\d-\d\d \S+\s+INFO ")


class Submitted(Status):
    """The run's status as its job last reported it."""

    job_id: str
    job_status: str


def submit_job(
    config: Config,
    address: str | None,
    folder: Path,
    runtime_env: Mapping[str, Any],
    wait: bool,
    terminal: Terminal,
    **flags: bool,
) -> Submitted:
    require_outside_job_folder(config, lambda path: not path.startswith(("/", "~")))
    address = _dashboard_address(address)
    environment = _environment(runtime_env)
    with staged(config, folder, environment.pop("excludes", [])) as (upload, size), _explained(address):
        from ray.job_submission import JobSubmissionClient

        for name in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
            logging.getLogger(name).setLevel(logging.ERROR)
        with _without_address_variables():
            client = JobSubmissionClient(address)
        job_id = client.submit_job(
            entrypoint=command("train", ".", json=True, **flags),
            runtime_env={**environment, "working_dir": str(upload)},
            metadata={"raytrain.run_dir": config.run.dir},
        )
    terminal.note(f"Submitted {job_id} to {address}, with {size / 1e3:,.0f} kB of files.")
    run = shlex.quote(config.run.dir)
    ways = f"`raytrain status {run} --follow` shows it, and `raytrain stop {run}` saves and stops it."
    if not wait:
        terminal.note(ways)
        return Submitted(run=config.run.dir, state="running", job_id=job_id, job_status="PENDING")
    try:
        return _Following(client, job_id, terminal).to_the_end(config.run.dir)
    except KeyboardInterrupt:
        terminal.note(f"The job goes on. {ways}")
        raise


class _Following:
    def __init__(self, client: Any, job_id: str, terminal: Terminal) -> None:
        self._client, self._job_id, self._terminal = client, job_id, terminal
        self._lines: list[str] = []
        self._result: dict[str, Any] = {}
        self._showing, self._closed = threading.Lock(), False

    def to_the_end(self, run: str) -> Submitted:
        # In a thread, because a notebook's own event loop is already running.
        threading.Thread(target=lambda: asyncio.run(self._tail()), name="raytrain-tail", daemon=True).start()
        try:
            job = self._ended_job()
            with contextlib.suppress(OSError, RuntimeError):
                self._show(self._client.get_job_logs(self._job_id).split("\n")[:-1], 0)
        finally:
            self._closed = True
        if job.status == "FAILED":
            raise self._failure(job)
        values = {"run": run, "state": "stopped", **self._result}
        values["metrics"] = {name: float("nan") if v is None else v for name, v in values.get("metrics", {}).items()}
        return Submitted(**values, job_id=self._job_id, job_status=job.status.value)

    def _ended_job(self) -> Any:
        heard = time.monotonic()
        while time.monotonic() - heard < _UNREACHABLE_SECONDS:
            with contextlib.suppress(OSError, RuntimeError):
                if (job := self._client.get_job_info(self._job_id)).status.is_terminal():
                    return job
                heard = time.monotonic()
            time.sleep(1)
        raise TrainingError(
            f"The cluster has not answered about {self._job_id} for {_UNREACHABLE_SECONDS} s. `raytrain status` tells "
            "whether the run goes on. If it does not, the same command resumes it, on this cluster or another."
        )

    async def _tail(self) -> None:
        while not self._closed:
            first, rest = 0, ""  # Each connection starts at the log's first line.
            with contextlib.suppress(Exception):  # The job's status decides; the log is only shown.
                async for text in self._client.tail_job_logs(self._job_id):
                    *lines, rest = (rest + text).split("\n")
                    self._show(lines, first)
                    first += len(lines)
            await asyncio.sleep(1)

    def _show(self, lines: list[str], first: int) -> None:
        with self._showing:
            for line in () if self._closed else lines[len(self._lines) - first :]:
                self._lines.append(line)
                if line.startswith('{"run": '):
                    self._result = json.loads(line)
                elif not _CHATTER.match(line):
                    self._terminal.note(line)

    def _failure(self, job: Any) -> RaytrainError:
        if job.driver_exit_code == 127:
            return InputError("The cluster has no raytrain command. Install raytrain on every node, or in the image.")
        if job.driver_exit_code is None:
            advice = "Check --runtime-env and the head node. The same command then resumes the run."
            return TrainingError(f"Ray could not run {self._job_id}: {str(job.message).strip()}\n{advice}")
        kind = InputError if job.driver_exit_code == 2 else TrainingError
        return kind(f"{self._job_id} ended with status {job.driver_exit_code}. Its log, above, says why.")


def _dashboard_address(address: str | None) -> str:
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if not address or not re.match(r"https?://", address):
        raise InputError(f"{f'{address} is not the URL of a' if address else 'Name the'} cluster. {_ADDRESS_ADVICE}")
    return address


def _environment(given: Mapping[str, Any]) -> dict[str, Any]:
    if "working_dir" in given:
        raise InputError("The runtime environment sets working_dir. Remove it there, and pass --working-dir.")
    variables, excludes = given.get("env_vars") or {}, given.get("excludes") or []
    if not isinstance(variables, Mapping) or not isinstance(excludes, list):
        raise InputError("In a runtime environment, env_vars holds names and values, and excludes a list. Correct it.")
    return {**given, "env_vars": {STOP_WAIT_VARIABLE: str(_STOP_SECONDS), **variables}, "excludes": excludes}


@contextlib.contextmanager
def _without_address_variables() -> Iterator[None]:
    """The SDK would let them overrule the address that it is given."""
    hidden = {name: os.environ.pop(name) for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS") if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextlib.contextmanager
def _explained(address: str) -> Iterator[None]:
    from ray.exceptions import AuthenticationError

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    except AuthenticationError:
        raise InputError(
            f"The cluster at {address} wants its token. Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on its "
            "head. If it has authentication off, set RAY_AUTH_MODE=disabled."
        ) from None
    except (OSError, KeyError):
        raise InputError(f"No Ray dashboard answers at {address}. {_ADDRESS_ADVICE}") from None
    except (RuntimeError, ValueError, TypeError) as error:
        advice = "Check --runtime-env, and that the cluster runs this release of Ray."
        raise InputError(f"Ray refuses the job: {str(error).strip()[-500:]}\n{advice}") from None
