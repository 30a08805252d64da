"""What Ray Train runs on each worker. It never calls ray.train.report, which is a slow barrier."""

import contextlib
import os
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray

from raytrain.engine.job import Job, Request, WorkerContext
from raytrain.launch.failures import WorkerFailure, place_of
from raytrain.launch.on_ray.coordinator import Command, WorkerStatus
from raytrain.launch.on_ray.nodes import node_names
from raytrain.storage.retries import RETRY_POLICY

if TYPE_CHECKING:
    from raytrain.engine.distributed.group import Group

_SECONDS_BETWEEN_NOTES = 0.5  # Each note takes milliseconds from a core, which CPU workers then wait for.


class Regrouping(Exception):
    """If the workers returned, Ray Train would take the run as finished."""


def train_on_worker(arguments: dict[str, Any]) -> None:
    import torch
    from ray.train.torch import get_device

    from raytrain.engine.distributed.group import Group
    from raytrain.engine.worker import run_attempt

    job: Job = arguments["job"]
    if (device := get_device()).type == "cuda":
        torch.cuda.set_device(device)  # Each thread has a current device of its own.
    group = Group(device, timeout=arguments["timeout"])
    contact = _Contact(arguments["board"], group)
    try:
        with contextlib.suppress(OSError):
            os.chdir(job.folder)
        link, wanted = (
            WorkerContext(contact.request, contact.note.node, contact.orders.reason),
            contact.orders.action != "end",
        )
        ending = run_attempt(job, group, link) if wanted else None
    except Exception as error:
        contact.close(failure=(failure := WorkerFailure.of(error, str(contact.note), group.tracker.step)))
        if failure.in_collective:  # Workers that are alive are heard from again, so the driver can tell who died.
            time.sleep(2.5 * _SECONDS_BETWEEN_NOTES)
        raise failure from None
    contact.close(ending=ending or "regrouped")
    if ending is None:
        raise Regrouping


class _Contact:
    """Reports from a thread of its own, which goes on while the training thread is stuck."""

    def __init__(self, board: Any, group: "Group") -> None:
        self._board, self._tracker, self._trainer = board, group.tracker, threading.get_ident()
        self._beats, self._moved_at = 0, time.monotonic()
        node_id = ray.get_runtime_context().get_node_id()
        self.orders: Command = ray.get(board.orders.remote())
        self.note = WorkerStatus(self.orders.group, group.rank, node_id, node_names().get(node_id, node_id))
        self._post()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="raytrain-contact", daemon=True)
        self._thread.start()

    def request(self) -> Request | None:
        action = self.orders.action
        return None if action == "train" else "stop" if action == "stop" else "regroup"

    def close(self, **outcome: Any) -> None:
        self._closing.set()
        self._thread.join()
        self._post(**outcome)

    def _keep_up(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_NOTES):
            with contextlib.suppress(ray.exceptions.RayError):
                self._post()

    def _post(self, **outcome: Any) -> None:
        tracker, now = self._tracker, time.monotonic()
        if tracker.beats != self._beats:
            self._beats, self._moved_at = tracker.beats, now
        place = place_of(self._trainer) if now - self._moved_at > _SECONDS_BETWEEN_NOTES else ""
        activity = "storing" if RETRY_POLICY.is_waiting else tracker.activity
        note = replace(self.note, step=tracker.step, beats=tracker.beats, activity=activity, place=place, **outcome)
        orders = ray.get(self._board.from_worker.remote(note))
        # A worker that was frozen may wake up after it has been replaced.
        self.orders = orders if orders.group == self.note.group else Command(action="end")
