"""Starts one group of workers after another, until the run ends."""

import contextlib
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from raytrain.errors import TrainingError
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.on_ray.answers import ANSWERS, UnansweredError
from raytrain.launch.on_ray.capacity import Capacity
from raytrain.launch.on_ray.coordinator import Action, Command, GroupStatus
from raytrain.launch.on_ray.nodes import WorkerResources, draining_nodes
from raytrain.launch.on_ray.recovery import (
    SILENT_SECONDS,
    START_SECONDS,
    ControllerWatch,
    HangWatch,
    Restarts,
    raise_own_failure,
)
from raytrain.runs.waiting import WaitingNotice
from raytrain.tracking.terminal import Terminal

_POLL_SECONDS, _POLL_SECONDS_IN_TRAINING = 0.1, 0.5


class _Over(Exception):
    """The run has finished or stopped."""


class Supervisor:
    def __init__(
        self,
        needs: WorkerResources,
        vacancies: Capacity,
        board: Any,
        notice: WaitingNotice,
        terminal: Terminal,
        interrupts: Interrupts,
        require_controller: Callable[[], None],
    ) -> None:
        self._needs, self._cluster, self._vacancies, self._board = needs, needs.cluster, vacancies, board
        self._notice, self._terminal, self._interrupts = notice, terminal, interrupts
        self._require_controller = require_controller
        self._restarts, self._orders = Restarts(needs.cluster), Command()
        self._draining: set[str] = set()
        self._giving_up = False
        self._had_workers_at = time.monotonic()

    def run(self) -> None:
        try:
            self._train()
        except UnansweredError:
            # The board reaches the workers without Ray's head, so they may still save.
            self._giving_up = True
            if self._orders.size and self._orders.action in ("train", "stop"):
                with contextlib.suppress(_Over, UnansweredError):
                    self._watch()
            raise

    def _train(self) -> None:
        reason = None
        with contextlib.suppress(_Over):
            while True:
                size = self._find_room()
                self._say(f"Starting {self._needs.workers(size)}...")
                self._orders = Command(self._orders.group + 1, "train", size, self._vacancies.hand_over(), reason)
                reason = self._watch() or reason

    def _find_room(self) -> int:
        cluster, started = self._cluster, time.monotonic()
        self._notice.text = "Looking for room for the workers..."
        while not (size := self._vacancies.count(running=0)) or not self._news().controller:
            self._require_controller()
            if self._stopping():
                raise _Over
            waited = time.monotonic() - self._had_workers_at
            if not self._vacancies.held and time.monotonic() - started > 2:
                self._say(self._needs.waiting())
                if waited > cluster.wait_seconds:
                    raise self._needs.not_met()
            if waited > cluster.wait_seconds + cluster.outage_seconds + START_SECONDS:
                raise _not_starting()
            time.sleep(_POLL_SECONDS)
        return size

    def _watch(self) -> str | None:
        """Follows one group until its workers are gone, and says why they went."""
        hangs, started, reason = HangWatch(self._cluster.hang_seconds), time.monotonic(), None
        controller = ControllerWatch()
        while True:
            news = self._news()
            if any(note.ending in ("finished", "stopped") for note in news.workers.values()):
                raise _Over
            if news.workers:
                self._had_workers_at = time.monotonic()
            elif time.monotonic() - started > max(START_SECONDS, self._cluster.hang_seconds):
                raise _not_starting()
            if news.controller and news.controller.ended == self._orders.group:
                return self._after_group(news, reason)
            self._require_controller()
            controller.require_answer(news, self._orders.action == "abort")
            training = self._orders.action == "train" and any(note.step is not None for note in news.workers.values())
            if training:
                self._notice.text = None
            hang = hangs.hang(news)
            if self._stopping():
                self._stop(news, hang is not None)
            elif hang and self._orders.action != "abort":
                reason = self._announce("abort", self._restarts.spend(hang))
            elif self._orders.action == "train":
                reason = self._regroup_if_due(news, training)
            time.sleep(_POLL_SECONDS_IN_TRAINING if training else _POLL_SECONDS)

    def _regroup_if_due(self, news: GroupStatus, training: bool) -> str | None:
        if leaving := sorted({note.node for note in news.workers.values() if note.node_id in self._draining}):
            return self._announce("regroup", f"{', '.join(leaving)} will be taken away. Saving, to go on without it.")
        size = self._orders.size
        if training and size < self._needs.most and (more := self._vacancies.count(running=size)):
            return self._announce("regroup", f"There is room for {size + more} workers. Saving, to go on with them.")
        return None

    def _after_group(self, news: GroupStatus, reason: str | None) -> str | None:
        assert news.controller is not None
        self._vacancies.hand_over()
        if self._stopping():
            raise_own_failure(news)
            raise _Over
        if news.controller.lost_room:
            if time.monotonic() - self._had_workers_at > self._cluster.wait_seconds:
                raise self._needs.not_met()
            return reason
        self._had_workers_at = time.monotonic()
        lost = self._vacancies.lost_among({note.node_id: note.node for note in news.workers.values()})
        saved = any(note.ending for note in news.workers.values())
        # A node under a drain notice may go before the save is done, and that is no fault of the run.
        if self._orders.action == "abort" or (self._orders.action == "regroup" and (saved or lost)):
            return reason
        return self._announce("abort", self._restarts.spend(self._restarts.after_failure(news, lost)))

    def _stopping(self) -> bool:
        """The driver cannot outlive its own node, so a notice there is taken as SIGTERM is."""
        if self._giving_up:
            return True
        if not self._interrupts.requested():
            self._draining = draining_nodes()
            if ray.get_runtime_context().get_node_id() in self._draining:
                self._terminal.warn("The driver's node will be taken away. Run the same command on another, to resume.")
                self._interrupts.signal = signal.SIGTERM
        return self._interrupts.requested() or self._notice.stop_requested

    def _stop(self, news: GroupStatus, hung: bool) -> None:
        silent = max(news.silent_seconds.values(), default=0) > SILENT_SECONDS
        if not news.workers or hung or silent or self._orders.action == "abort":
            self._order("end")  # Workers that are still starting see this, and claim no attempt.
            raise _Over
        if self._orders.action != "stop":
            self._order("stop")
            hint = " Press Ctrl-C again to quit without saving." * (self._interrupts.signal == signal.SIGINT)
            self._terminal.note(f"Saving and stopping.{hint}")

    def _order(self, action: Action) -> None:
        self._orders = replace(self._orders, action=action)
        self._news()

    def _announce(self, action: Action, reason: str) -> str:
        self._order(action)
        (self._terminal.warn if action == "abort" else self._terminal.note)(reason)
        return reason

    def _say(self, text: str) -> None:
        if self._notice.text != text:
            self._notice.text = text
            self._terminal.waiting(text)

    @ANSWERS.awaited
    def _news(self) -> GroupStatus:
        """Also posts the orders."""
        news: GroupStatus = ray.get(self._board.from_driver.remote(self._orders))
        return news


def _not_starting() -> TrainingError:
    return TrainingError("The workers have their room, and do not start. Ray's log, in the run folder, may say why.")
