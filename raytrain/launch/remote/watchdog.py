"""The entrypoint of a job with retries. It runs `raytrain train`, and runs it again if a signal kills it.

Its arguments are the fields of `Retries`, and then that command.
"""

import contextlib
import json
import signal
import subprocess
import sys
import time
import uuid

from raytrain.config.loading import load_config
from raytrain.errors import RaytrainError, StorageError, exit_status_after
from raytrain.launch.interrupts import STOP_SIGNALS
from raytrain.launch.remote.job_bundle import CONFIG_FILE
from raytrain.launch.remote.retries import Retries
from raytrain.periodic import ticks
from raytrain.runs.attempts import Attempt
from raytrain.runs.driver_heartbeat import DriverHeartbeat, live_driver
from raytrain.runs.folder import RunFolder
from raytrain.runs.status import final_status, read_status
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY


class Watchdog:
    """Starts the job's drivers, one after another. A driver that exits has said why, and is not replaced."""

    def __init__(self, command: list[str], retries: Retries, run: RunFolder) -> None:
        self._command = command
        self._retries = retries
        self._run = run
        self._job_began = time.time() if retries.used else retries.since
        self._driver: subprocess.Popen[bytes] | None = None
        self._stop_status: int | None = None
        """Set once the job must stop, to the status that `raytrain train` has after such a stop."""

    def run(self) -> int:
        """Returns the job's exit status."""
        status = self._resume() if self._retries.used else self._start().wait()
        while status < 0 and -status not in STOP_SIGNALS and not self._is_stopped():
            reason = f"The driver was killed by signal {-status} ({signal.strsignal(-status)})."
            if obstacle := self._obstacle():
                _say(f"{reason} {obstacle}")
                break
            _say(self._retries.spend(reason))
            status = self._resume()
        if status < 0 or status == exit_status_after(signal.SIGTERM):
            status = self._stop_status if self._stop_status is not None else status
        if self._stop_status is not None or (status == 0 and self._retries.used):
            # The last driver has reported nothing, or may have seen this process's heartbeat.
            self._end_lost_attempt()
            print(json.dumps(final_status(read_status(self._run)).model_dump()))
        return status if status >= 0 else exit_status_after(-status)

    def stop(self, status: int = 0) -> None:
        if self._stop_status is None:
            self._stop_status = status
        if self._driver:
            self._driver.terminate()

    def _start(self) -> subprocess.Popen[bytes]:
        self._driver = subprocess.Popen(self._command)
        if self._stop_status is not None:
            self._driver.terminate()
        return self._driver

    def _resume(self) -> int:
        """Runs another driver. Until that one shows in the run folder, `status` and `stop` find this process there."""
        if self._is_stopped():
            return -signal.SIGTERM
        if "--fresh" in self._command:
            record = self._run.record()
            if record is None or record.created < self._retries.since:
                return self._start().wait()  # The old run is yet to be set aside, which a heartbeat would forbid.
            self._command.remove("--fresh")
        launch = uuid.uuid4().hex
        attempts = self._run.attempts.all()
        with DriverHeartbeat(self._run, launch, on_stop=self.stop) as heartbeat:
            heartbeat.text = f"Starting the driver again: retry {self._retries.used} of {self._retries.limit}."
            driver = self._start()
            for _ in ticks(0.5):
                with contextlib.suppress(StorageError):  # The driver reports an outage.
                    if driver.poll() is not None or self._has_taken_over(launch, attempts):
                        break
            if self._stop_status is not None or driver.poll() == 0:
                driver.wait()
                self._end_lost_attempt()  # While the heartbeat lasts, so that `stop` never finds the run lost.
        return driver.wait()

    def _has_taken_over(self, launch: str, attempts: list[Attempt]) -> bool:
        waiting = live_driver(self._run)
        return (waiting is not None and waiting.launch != launch) or len(self._run.attempts.all()) > len(attempts)

    def _last_attempt(self, since: float) -> Attempt | None:
        """Returns the run's newest attempt, unless it began before that time."""
        attempt, record = self._run.attempts.newest() or (None, None)
        return attempt if record and record.started >= since else None

    def _is_stopped(self) -> bool:
        """Also sees a `raytrain stop` that the last driver did not live to answer."""
        if (attempt := self._last_attempt(self._retries.since)) and attempt.stop_requested():
            self.stop()
        return self._stop_status is not None

    def _obstacle(self) -> str | None:
        """Says why a driver that was killed must not be replaced."""
        attempt = self._last_attempt(self._job_began)  # An earlier job's may have ended with its head.
        state = attempt.state() if attempt else None
        if state == "running":
            return "Another command has taken over the run."
        if state in ("stopped", "failed"):
            return f"The run had already {state}. See `raytrain status`."
        if not self._retries.left:
            return f"--retries {self._retries.limit} allows no more. It may have run out of memory."
        return None

    def _end_lost_attempt(self) -> None:
        if (attempt := self._last_attempt(self._retries.since)) and attempt.state() == "lost":
            attempt.end("stopped")


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def main(limit: str, used: str, since: str, *command: str) -> int:
    retries = Retries(int(limit), int(used), float(since) or time.time())
    try:
        config = load_config(CONFIG_FILE)
        watchdog = Watchdog(list(command), retries, RunFolder(Location.of(config.run.dir)))
        for number in STOP_SIGNALS:
            signal.signal(number, lambda received, _: watchdog.stop(exit_status_after(received)))
        with RETRY_POLICY.retrying_for(config.cluster.outage_seconds):
            return watchdog.run()
    except RaytrainError as error:
        _say(str(error))
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
