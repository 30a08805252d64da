"""What Ray Train runs on each worker. It never calls ray.train.report, which is a slow barrier."""

import contextlib
import os
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray

from raytrain.engine.job import Job, Request, WorkerContext
from raytrain.launch.failures import WorkerFailure, current_line
from raytrain.launch.on_ray.coordinator import Command, StartingWorker, WorkerStatus
from raytrain.launch.on_ray.internals import name_this_process
from raytrain.launch.on_ray.nodes import node_name
from raytrain.periodic import Periodic
from raytrain.storage.filesystems import trust_credentials
from raytrain.storage.retries import RETRY_POLICY

if TYPE_CHECKING:
    from raytrain.engine.distributed.group import Group

_HEARTBEAT_SECONDS = 0.5  # Each takes milliseconds from a core, which CPU workers then wait for.


class Regrouping(Exception):
    """Ends a worker whose run goes on with another group. If it returned, Ray Train would take the run as finished."""


def train_on_worker(arguments: dict[str, Any]) -> None:
    import torch
    from ray.train.torch import get_device

    from raytrain.engine.distributed.group import Group
    from raytrain.engine.worker import run_attempt

    job: Job = arguments["job"]
    for url in (job.run, job.data.location):  # The node has passed its checks.
        trust_credentials(url)
    if (device := get_device()).type == "cuda":
        torch.cuda.set_device(device)  # Each thread has a current device of its own.
    group = Group(device, timeout=arguments["timeout"])
    heartbeat = _WorkerHeartbeat(arguments["coordinator"], group)
    STARTUP_HEARTBEAT.close()
    name_this_process(f"worker {group.rank}")
    ending = None
    try:
        with contextlib.suppress(OSError):
            os.chdir(job.folder)
        context = WorkerContext(heartbeat.request, heartbeat.status.node, heartbeat.command.reason)
        if heartbeat.command.action != "end":
            ending = run_attempt(job, group, context)
    except Exception as error:
        failure = WorkerFailure.of(error, str(heartbeat.status), group.tracker.step)
        heartbeat.close(failure=failure)
        if failure.in_collective:  # Workers that are alive are heard from again, so the driver can tell who died.
            time.sleep(2.5 * _HEARTBEAT_SECONDS)
        raise failure from None
    heartbeat.close(ending=ending or "regrouped")
    if ending is None:
        raise Regrouping


class _StartupHeartbeat:
    """Shows that this process is alive while it imports and joins the others, however long that takes."""

    _thread: Periodic

    def start(self, coordinator: Any, worker: StartingWorker) -> None:
        def post(is_last: bool = False) -> None:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(coordinator.from_starting_workers.remote(replace(worker, is_last=is_last)))

        self._thread = Periodic("startup", 1, post, finish=lambda: post(is_last=True)).start()

    def close(self) -> None:
        self._thread.close()


STARTUP_HEARTBEAT = _StartupHeartbeat()


class _WorkerHeartbeat:
    """Trades this worker's status for the driver's command, from a thread that goes on while training is stuck."""

    def __init__(self, coordinator: Any, group: "Group") -> None:
        self._coordinator = coordinator
        self._tracker = group.tracker
        self._training_thread = threading.get_ident()
        self._beats = 0
        self._has_skipped = False
        self._progressed_at = time.monotonic()
        node_id = ray.get_runtime_context().get_node_id()
        self.command: Command = ray.get(coordinator.command.remote())
        self.status = WorkerStatus(self.command.group, group.rank, node_id, node_name(node_id))
        self._post()
        self._thread = Periodic("heartbeat", _HEARTBEAT_SECONDS, self._try_to_post).start()

    def request(self) -> Request | None:
        if self.command.action == "train":
            return None
        return "stop" if self.command.action == "stop" else "regroup"

    def close(self, **outcome: Any) -> None:
        """Sends a last status, which has the fields in `outcome` too."""
        self._thread.close()
        self._post(**outcome)

    def _try_to_post(self) -> None:
        """Leaves out every other heartbeat while the worker makes progress."""
        self._has_skipped = not self._has_skipped and self._tracker.beats != self._beats
        if not self._has_skipped:
            with contextlib.suppress(ray.exceptions.RayError):
                self._post()

    def _post(self, **outcome: Any) -> None:
        if self._tracker.beats != self._beats:
            self._beats = self._tracker.beats
            self._progressed_at = time.monotonic()
        is_slow = time.monotonic() - self._progressed_at > _HEARTBEAT_SECONDS
        status = replace(
            self.status,
            step=self._tracker.step,
            beats=self._beats,
            activity="storing" if RETRY_POLICY.is_waiting else self._tracker.activity,
            line=current_line(self._training_thread) if is_slow else "",
            **outcome,
        )
        command = ray.get(self._coordinator.from_worker.remote(status))
        # A worker that was frozen may wake up after it has been replaced.
        self.command = command if command.group == status.group else Command(action="end")
