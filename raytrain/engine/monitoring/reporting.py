"""Turns what training measures into journal entries. All ranks call these methods, and rank 0 writes."""

import contextlib
import io
import re
import time
from collections.abc import Iterator, Mapping
from typing import Literal

import torch

from raytrain.engine.assembly import Training
from raytrain.engine.monitoring.inspection import graph, histograms
from raytrain.engine.step.sums import means_of
from raytrain.engine.step.update import Updater
from raytrain.runs.journal import Entry
from raytrain.runs.recorder import Recorder
from raytrain.tasks.pictures import as_picture
from raytrain.tasks.task import Sample, Slice


class Reporter:
    def __init__(self, training: Training, recorder: Recorder | None, last_step: int) -> None:
        self._task, self._state, self._feed = training.task, training.state, training.feed
        self._recorder, self._last_step = recorder, last_step
        self._clock, self._counted, self._waited = time.perf_counter(), 0.0, 0.0
        self._wants_graph = self._state.config.tracking.tensorboard
        group, share = self._state.group, self._state.config.cluster.gpus_per_worker or 1
        peak = peak_flops(group.device)
        self._peak_speed = peak * group.world_size * share / flops if peak and (flops := self._task.flops()) else None

    def training(self, factors: Mapping[str, float], close_window: bool) -> None:
        """The means since the last record. A record off the schedule leaves the window open, as if it were not made."""
        updaters = self._state.updaters
        by_phase = {
            each.phase.name: {**self._means(each), "lr": each.optimizer.settings.lr * factors[each.phase.name]}
            for each in updaters
        }
        metrics = next(iter(by_phase.values()))
        if len(updaters) > 1:
            metrics = {key: metrics[key] for key in ("lr", "grad_norm") if key in metrics}
            metrics.update({f"{phase}/{key}": value for phase, own in by_phase.items() for key, value in own.items()})
            if all("loss" in own for own in by_phase.values()):
                metrics["loss"] = sum(own["loss"] for own in by_phase.values())
        with torch.no_grad():
            metrics |= {name: float(value) for name, value in self._task.scalars().items()}
        if scale := updaters[0].scale:
            metrics["loss_scale"] = float(scale.value)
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
        for given, sample in samples.items():
            name = re.sub(r"[^\w.-]+", "-", given)
            if isinstance(sample, str):
                self._recorder.log_sample(self._state.progress.step, f"{name}.txt", sample.encode(), sample)
            else:
                as_picture(sample).save(picture := io.BytesIO(), "PNG")
                self._recorder.log_sample(self._state.progress.step, f"{name}.png", picture.getvalue(), None)

    def file(self, name: str, content: bytes) -> str:
        """Returns where it will be."""
        return str(self._recorder.log_sample(self._state.progress.step, name, content, None)) if self._recorder else ""

    def histograms(self) -> None:
        if self._recorder:
            self._log(
                Entry(kind="histograms", step=self._state.progress.step, histograms=histograms(self._state.model))
            )

    def graph(self, example: Slice | None) -> None:
        """Once for each attempt, if TensorBoard is on."""
        if self._recorder and self._wants_graph and example:
            self._wants_graph = False
            try:
                self._recorder.log_sample(self._state.progress.step, "graph.pb", graph(self._task, example), None)
            except Exception as error:  # Tracing fails in many ways, and training does not need it.
                reason = str(error).strip()[:200].rstrip(".")
                self.say(
                    "warning", f"TensorBoard gets no graph, as the model cannot be traced: {reason}. It gets the rest."
                )

    def census(self, usage: dict[str, float], warnings: list[str]) -> None:
        self._log(Entry(kind="system", step=self._state.progress.step, usage=usage))
        for warning in warnings:
            self.say("warning", warning)

    def say(self, kind: Literal["restart", "started", "note", "warning"], text: str) -> None:
        workers = self._state.group.world_size if kind == "started" else None
        self._log(Entry(kind=kind, step=self._state.progress.step, text=text, workers=workers))

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Time that the training speed leaves out."""
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start

    def _means(self, updater: Updater) -> dict[str, float]:
        if not (totals := updater.window.totals()) or not totals["updates"]:
            return {}
        norm = float(totals.pop("grad_norm") / totals.pop("updates"))
        return {**self._task.summarize(means_of(totals), totals), "grad_norm": norm}

    def _speed(self) -> dict[str, float]:
        counted, now = float(self._state.updaters[0].counted), time.perf_counter()
        seconds, waited = now - self._clock, self._feed.waited
        rate = (counted - self._counted) / seconds
        speed = {f"speed/{self._task.unit}_per_second": rate, "speed/data_wait": (waited - self._waited) / seconds}
        if self._peak_speed:
            speed["speed/flop_utilisation"] = rate / self._peak_speed
        self._clock, self._counted, self._waited = now, counted, waited
        return speed

    def _record(self, metrics: dict[str, float]) -> None:
        progress = self._state.progress
        progress.metrics = {**progress.metrics, **metrics}
        self._log(Entry(kind="metrics", step=progress.step, metrics=metrics))

    def _log(self, entry: Entry) -> None:
        if self._recorder:
            progress = self._state.progress
            entry.epoch, entry.last_step = progress.epochs_done, self._last_step
            self._recorder.log(entry)
            self._recorder.progress(progress.step, progress.epoch, progress.metrics)


# The first whose words are all in the device's name.
_TERAFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "L40S": 362,
    "L4": 121,
    "A100": 312,
    "A10": 125,
    "V100": 125,
    "T4": 65,
}


def peak_flops(device: torch.device) -> float | None:
    return peak_of(torch.cuda.get_device_name(device)) if device.type == "cuda" else None


def peak_of(name: str) -> float | None:
    words = set(re.split(r"[ -]", name))
    known = (1e12 * peak for model, peak in _TERAFLOPS.items() if words.issuperset(model.split()))
    return None if "MIG" in words else next(known, None)
