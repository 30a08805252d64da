"""Judges a group of workers: whether it hangs, why it ended, and whether to start another."""

import time

from raytrain.config.cluster import ClusterSettings
from raytrain.errors import TrainingError
from raytrain.launch.failures import WorkerFailure
from raytrain.launch.on_ray.answers import ANSWER_SECONDS, UnansweredError
from raytrain.launch.on_ray.coordinator import GroupStatus, WorkerStatus

# Importing, building and loading take this long on a slow machine, however quick the steps are.
START_SECONDS = 300
# A worker that is saving still answers, however long it takes.
SILENT_SECONDS = 10
_RESUMES = "The same command resumes from the last checkpoint."


class HangWatch:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._beats: dict[int, int] = {}
        self._moved_at = time.monotonic()

    def hang(self, news: GroupStatus) -> str | None:
        """Names the workers that have held up the others for too long."""
        notes = list(news.workers.values())
        begun = all(note.step is not None for note in notes)
        limit = self._seconds if begun else max(self._seconds, START_SECONDS)
        silent = [note for note in notes if news.silent_seconds[note.rank] > limit and not note.ending]
        if silent:
            return f"{_names(silent)} has not answered for {limit:g} s{_at(silent[0].step)}."
        beats = {note.rank: note.beats for note in notes}
        # Storage has a time limit of its own.
        if beats != self._beats or not notes or any(note.activity == "storing" for note in notes):
            self._beats, self._moved_at = beats, time.monotonic()
        # The grace lets a frozen worker, which stopped answering at about the same time, be named as that.
        if time.monotonic() - self._moved_at <= limit + 1:
            return None
        stuck = [note for note in notes if note.activity == "working"] or notes
        return f"{_names(stuck)} has been stuck for {limit:g} s{_at(stuck[0].step)}, in {stuck[0].place}."


class ControllerWatch:
    """Workers train without Ray Train's controller, but only it can end them and start others."""

    def __init__(self) -> None:
        self._needed_since: float | None = None

    def require_answer(self, news: GroupStatus, aborting: bool) -> None:
        has_left = any(note.ending or note.failure for note in news.workers.values())
        has_gone_silent = any(seconds > SILENT_SECONDS for seconds in news.silent_seconds.values())
        if not (aborting or has_left or has_gone_silent):
            self._needed_since = None
        elif self._needed_since is None:
            self._needed_since = time.monotonic()
        # It is silent as it starts the workers too, so that time does not count.
        elif min(news.controller_silent_seconds, time.monotonic() - self._needed_since) > ANSWER_SECONDS:
            raise_own_failure(news)
            raise UnansweredError("Ray Train's controller", news.controller_silent_seconds)


class Restarts:
    def __init__(self, cluster: ClusterSettings) -> None:
        self._limit, self._used = cluster.max_restarts, 0
        self._seen: set[object] = set()

    def after_failure(self, news: GroupStatus, lost_nodes: list[str]) -> str:
        """Says why the group ended. Raises if another would end in the same way."""
        assert news.controller is not None
        for note in news.workers.values():
            if note.failure and not note.failure.in_collective:
                return self._retry(note, note.failure)
        if lost_nodes:
            return f"Lost the node{'s' * (len(lost_nodes) > 1)} {', '.join(lost_nodes)}."
        if problem := news.controller.start_problem:
            if self._recurs(problem.rpartition("\n")[2]):  # The lines before may hold process ids.
                raise TrainingError(f"The workers cannot start: {problem}\nRay's log has more. {_RESUMES}")
            return f"The workers did not start: {problem}"
        if dead := [note for rank, note in news.workers.items() if rank in news.controller.dead_ranks]:
            return f"{_names(dead)} died{_at(dead[0].step)}."
        if news.controller.dead_ranks or not news.workers:
            return "A worker died as it started."
        # The others may notice a death before Ray does, so the first worker to fall silent is the cause.
        first = max(news.workers.values(), key=lambda note: news.silent_seconds[note.rank])
        if first.failure:
            return f"{first.failure.message}\n{self._retry(first, first.failure)}"
        return f"{first} died{_at(first.step)}."

    def spend(self, reason: str) -> str:
        if self._used == self._limit:
            hint = " It may have run out of memory." if " died" in reason else ""
            raise TrainingError(
                f"{reason}{hint} cluster.max_restarts={self._limit} allows no more restarts. {_RESUMES}"
            )
        self._used += 1
        return f"{reason} Restart {self._used} of {self._limit}."

    def _retry(self, note: WorkerStatus, failure: WorkerFailure) -> str:
        if not failure.retryable or self._recurs((failure.kind, failure.step)) or self._used == self._limit:
            raise failure.as_error()
        return f"{note} raised {failure.kind}{_at(failure.step)}. If it recurs there, the run fails with it."

    def _recurs(self, fault: object) -> bool:
        seen = fault in self._seen
        self._seen.add(fault)
        return seen


def raise_own_failure(news: GroupStatus) -> None:
    for note in news.workers.values():
        if note.failure and not note.failure.in_collective:
            raise note.failure.as_error()


def _names(notes: list[WorkerStatus]) -> str:
    return f"{notes[0]}{f', like {len(notes) - 1} more,' if len(notes) > 1 else ''}"


def _at(step: int | None) -> str:
    return "" if step is None else f" at step {step + 1}"
