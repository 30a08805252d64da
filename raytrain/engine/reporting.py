"""Turns what training measures into journal entries. All ranks call these methods, and rank 0 writes."""

import contextlib
import io
import time
from collections.abc import Iterator, Mapping
from typing import Literal

from raytrain.engine.state import TrainingState
from raytrain.engine.sums import means_of
from raytrain.engine.update import Updater
from raytrain.runs.journal import Entry
from raytrain.runs.recorder import Recorder
from raytrain.tasks.task import Sample, Task


class Reporter:
    def __init__(self, task: Task, state: TrainingState, recorder: Recorder | None, last_step: int) -> None:
        self._task, self._state, self._recorder, self._last_step = task, state, recorder, last_step
        self._clock, self._counted = time.perf_counter(), 0.0

    def training(self, rates: Mapping[str, float], close_window: bool) -> None:
        """The means since the last record. A record off the schedule leaves the window open, as if it were not made."""
        updaters = self._state.updaters
        by_phase = {each.phase.name: {**self._means(each), "lr": rates[each.phase.name]} for each in updaters}
        metrics = next(iter(by_phase.values()))
        if len(updaters) > 1:
            metrics = {key: metrics[key] for key in ("lr", "grad_norm") if key in metrics}
            metrics.update({f"{phase}/{key}": value for phase, own in by_phase.items() for key, value in own.items()})
            if all("loss" in own for own in by_phase.values()):
                metrics["loss"] = sum(own["loss"] for own in by_phase.values())
        if self._state.progress.skipped:
            metrics["skipped_updates"] = self._state.progress.skipped
        if close_window:
            for updater in updaters:
                updater.window.clear()
        self._record({**{f"train/{key}": value for key, value in metrics.items()}, **self._speed()})

    def scores(self, split: str, metrics: Mapping[str, float]) -> None:
        self._record({f"{split}/{key}": value for key, value in metrics.items()})

    def samples(self, samples: Mapping[str, Sample]) -> None:
        if self._recorder is None:
            return
        for name, sample in samples.items():
            if isinstance(sample, str):
                self._recorder.log_sample(self._state.progress.step, f"{name}.txt", sample.encode(), sample)
            else:
                sample.save(picture := io.BytesIO(), "PNG")
                self._recorder.log_sample(self._state.progress.step, f"{name}.png", picture.getvalue(), None)

    def census(self, usage: dict[str, float], warnings: list[str]) -> None:
        self._log(Entry(kind="system", step=self._state.progress.step, usage=usage))
        for warning in warnings:
            self.say("warning", warning)

    def say(self, kind: Literal["restart", "started", "note", "warning"], text: str) -> None:
        workers = self._state.group.size if kind == "started" else None
        self._log(Entry(kind=kind, step=self._state.progress.step, text=text, workers=workers))

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Time that the training speed leaves out."""
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start

    def _means(self, updater: Updater) -> dict[str, float]:
        if not (totals := updater.window.totals()):
            return {}
        norm = float(totals.pop("grad_norm") / totals.pop("updates"))
        return {**self._task.summarize(means_of(totals), totals), "grad_norm": norm}

    def _speed(self) -> dict[str, float]:
        counted, now = float(self._state.updaters[0].counted), time.perf_counter()
        speed = (counted - self._counted) / (now - self._clock)
        self._clock, self._counted = now, counted
        return {f"speed/{self._task.unit}_per_second": speed}

    def _record(self, metrics: dict[str, float]) -> None:
        progress = self._state.progress
        progress.metrics = {**progress.metrics, **metrics}
        self._log(Entry(kind="metrics", step=progress.step, metrics=metrics))

    def _log(self, entry: Entry) -> None:
        if self._recorder:
            progress = self._state.progress
            entry.epoch, entry.last_step = progress.epoch + progress.batch / progress.batches_per_epoch, self._last_step
            self._recorder.log(entry)
            self._recorder.progress(progress.step, progress.epoch, progress.metrics)
