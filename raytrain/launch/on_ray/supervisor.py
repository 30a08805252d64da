"""The driver's loop under Ray, which starts one worker group after another until the run ends."""

import contextlib
import math
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from raytrain.errors import TrainingError
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.on_ray.capacity import QUIET_WAIT_SECONDS, Capacity
from raytrain.launch.on_ray.coordinator import Action, Command, GroupStatus
from raytrain.launch.on_ray.internals import draining_nodes
from raytrain.launch.on_ray.nodes import node_name
from raytrain.launch.on_ray.recovery import (
    SILENT_SECONDS,
    START_SECONDS,
    ControllerWatchdog,
    Fault,
    HangWatchdog,
    Restarts,
    has_silent_worker,
    loss_of,
    raise_worker_failure,
)
from raytrain.launch.on_ray.timeouts import RAY_CALLS, RayTimeoutError
from raytrain.periodic import ticks
from raytrain.runs.driver_heartbeat import DriverHeartbeat
from raytrain.tracking.terminal import Terminal

_POLL_SECONDS = 0.1
_POLL_SECONDS_IN_TRAINING = 0.5
# Standbys take seconds of CPU time to import, which would show in a shorter run.
_SECONDS_BEFORE_STANDBYS = 15
_NOT_STARTING = "The workers have their room, and do not start. `raytrain logs` may say why."


class _RunEnded(Exception):
    """The run has finished or stopped."""


class Supervisor:
    """Waits for capacity, starts a worker group, watches it, and decides what follows when it has ended."""

    def __init__(
        self,
        capacity: Capacity,
        coordinator: Any,
        heartbeat: DriverHeartbeat,
        terminal: Terminal,
        interrupts: Interrupts,
        require_controller: Callable[[], None],
    ) -> None:
        self._capacity = capacity
        self._resources = capacity.reservations.resources
        self._cluster = self._resources.cluster
        self._coordinator = coordinator
        self._heartbeat = heartbeat
        self._terminal = terminal
        self._interrupts = interrupts
        self._require_controller = require_controller
        self._restarts = Restarts(self._cluster)
        self._command = Command()
        self._reason: str | None = None
        """Why the workers were last replaced. The next group records it."""
        self._draining: set[str] = set()
        self._giving_up = False
        self._had_workers_at = time.monotonic()
        self._standbys_from = math.inf

    def run(self) -> None:
        try:
            with contextlib.suppress(_RunEnded):
                while True:
                    self._start_group()
                    self._watch_group()
        except RayTimeoutError:
            # The coordinator reaches the workers without Ray's head, so they may still save.
            self._giving_up = True
            if self._command.num_workers and self._command.action in ("train", "stop"):
                with contextlib.suppress(_RunEnded, RayTimeoutError):
                    self._watch_group()
            raise

    def _start_group(self) -> None:
        reservations = self._capacity.reservations
        self._heartbeat.text = "Looking for room for the workers..."
        reservations.wait_until(
            self._can_start,
            timeout=max(QUIET_WAIT_SECONDS, self._cluster.wait_seconds - self._seconds_without_workers()),
            announce=lambda: self._show_waiting(self._resources.waiting_message()),
            is_pending=lambda: not self._capacity.granted,
        )
        workers = self._capacity.granted
        self._show_waiting(f"Starting {self._resources.describe(workers)}...")
        self._capacity.release()
        self._command = Command(self._command.group + 1, "train", workers, reservations.label_selector, self._reason)

    def _can_start(self) -> bool:
        if self._capacity.count(running=0) and self._poll().controller:
            return True
        self._require_controller()
        if self._should_stop():
            raise _RunEnded
        if self._seconds_without_workers() > self._cluster.wait_seconds + self._cluster.outage_seconds + START_SECONDS:
            raise TrainingError(_NOT_STARTING)
        return False

    def _watch_group(self) -> None:
        """Follows the current group until its workers are gone."""
        hangs = HangWatchdog(self._cluster.hang_seconds, node_name)
        controller = ControllerWatchdog()
        next_poll = 0.0
        for waited in ticks(_POLL_SECONDS):
            if waited < next_poll:
                continue
            status = self._poll()
            if any(worker.ending in ("finished", "stopped") for worker in status.workers.values()):
                raise _RunEnded
            if status.workers or status.starting:
                self._had_workers_at = time.monotonic()
            elif waited > max(START_SECONDS, self._cluster.hang_seconds):
                raise TrainingError(_NOT_STARTING)
            if status.controller and status.controller.ended_group == self._command.group:
                self._after_group(status)
                return
            self._require_controller()
            controller.check(status, aborting=self._command.action == "abort")
            has_begun = any(worker.step is not None for worker in status.workers.values())
            training = has_begun and self._command.action == "train"
            if training:
                self._heartbeat.text = None
                next_poll = waited + _POLL_SECONDS_IN_TRAINING
                self._standbys_from = min(self._standbys_from, time.monotonic() + _SECONDS_BEFORE_STANDBYS)
                self._command = replace(self._command, wants_standbys=time.monotonic() > self._standbys_from)
            hang = hangs.check(status)
            if self._should_stop():
                self._stop(status, hung=hang is not None)
            elif self._command.action == "abort":
                continue
            elif lost := self._silent_nodes(status):
                self._go_on_without(lost)
            elif hang:
                self._restart(hang)
            elif self._command.action == "train":
                self._regroup_if_due(status, training)

    def _silent_nodes(self, status: GroupStatus) -> set[str]:
        """Finds nodes whose workers send no heartbeat, and that take no connection. Such a node closes none either."""
        silent = status.node_ids(silent_for=SILENT_SECONDS)
        return self._capacity.exclude_lost(silent) if silent else set()

    def _go_on_without(self, lost: set[str]) -> None:
        if self._command.action == "regroup" and lost <= self._draining:
            self._send("abort")
        else:
            self._restart(loss_of(sorted(map(node_name, lost))))

    def _regroup_if_due(self, status: GroupStatus, training: bool) -> None:
        running = self._command.num_workers
        if leaving := sorted({worker.node for worker in status.workers.values() if worker.node_id in self._draining}):
            self._regroup(f"{', '.join(leaving)} will be taken away. Saving, to go on without it.")
        elif training and running < self._resources.max_workers and (more := self._capacity.count(running)):
            self._regroup(f"There is room for {running + more} workers. Saving, to go on with them.")

    def _after_group(self, status: GroupStatus) -> None:
        """Ends the run, or prepares for the next group. An end that the driver did not ask for costs a restart."""
        assert status.controller is not None
        self._capacity.release()
        if self._should_stop():
            raise_worker_failure(status)
            raise _RunEnded
        if status.controller.placement_timed_out:
            if self._seconds_without_workers() > self._cluster.wait_seconds:
                raise self._resources.timeout_error()
            return
        self._had_workers_at = time.monotonic()
        self._standbys_from = 0
        lost = sorted(map(node_name, self._capacity.exclude_lost(status.node_ids())))
        self._capacity.expect_again(status.node_ids(), self._draining)
        saved = any(worker.ending for worker in status.workers.values())
        # A node under a drain notice may go before the save is done, and that is no fault of the run.
        regrouped = self._command.action == "regroup" and (saved or lost)
        if not regrouped and self._command.action != "abort":
            self._restart(self._restarts.diagnose(status, lost))

    def _should_stop(self) -> bool:
        """Looks for a reason to stop. The driver cannot outlive its node, so a drain notice there counts as SIGTERM."""
        if self._giving_up:
            return True
        if not self._interrupts.requested():
            self._draining = RAY_CALLS.with_timeout(draining_nodes)()
            if ray.get_runtime_context().get_node_id() in self._draining:
                self._terminal.warn("The driver's node will be taken away. Run the same command on another, to resume.")
                self._interrupts.signal = signal.SIGTERM
        return self._interrupts.requested() or self._heartbeat.stop_requested

    def _stop(self, status: GroupStatus, hung: bool) -> None:
        """Asks the workers to save and stop, or ends the run at once if they cannot."""
        if not status.workers or hung or has_silent_worker(status) or self._command.action == "abort":
            self._send("end")  # Workers that are still starting see this, and claim no attempt.
            raise _RunEnded
        if self._command.action != "stop":
            self._send("stop")
            hint = " Press Ctrl-C again to quit without saving." if self._interrupts.signal == signal.SIGINT else ""
            self._terminal.note(f"Saving and stopping.{hint}")

    def _restart(self, fault: Fault) -> None:
        self._reason = self._restarts.spend(fault)
        self._send("abort")
        self._terminal.warn(self._reason)

    def _regroup(self, reason: str) -> None:
        self._reason = reason
        self._send("regroup")
        self._terminal.note(reason)

    def _send(self, action: Action) -> None:
        self._command = replace(self._command, action=action)
        self._poll()

    @RAY_CALLS.with_timeout
    def _poll(self) -> GroupStatus:
        """Posts the current command, and returns the latest heartbeats."""
        status: GroupStatus = ray.get(self._coordinator.from_driver.remote(self._command))
        return status

    def _show_waiting(self, text: str) -> None:
        if self._heartbeat.text != text:
            self._heartbeat.text = text
            self._terminal.waiting(text)

    def _seconds_without_workers(self) -> float:
        return time.monotonic() - self._had_workers_at
