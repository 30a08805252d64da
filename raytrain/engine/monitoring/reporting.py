"""Turns what training measures into journal entries."""

import collections
import contextlib
import io
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.monitoring.inspection import graph, histograms, inspected
from raytrain.engine.step.feed import Feed
from raytrain.engine.step.sums import means_of
from raytrain.engine.step.update import Updater
from raytrain.runs.journal import Entry
from raytrain.runs.recorder import Recorder
from raytrain.storage.location import Location
from raytrain.tasks.pictures import as_picture
from raytrain.tasks.task import Sample, Slice, Task

# Each GPU's dense peak in half precision. A device gets the first entry whose words are all in its name.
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


@dataclass
class Reporter:
    """Computes a run's metrics, and logs them with its samples and messages.

    Every rank has one, since the metrics need collectives. Only rank 0's has a recorder, and the others write nothing.
    """

    task: Task
    state: TrainingState
    feed: Feed
    recorder: Recorder | None
    last_step: int

    def __post_init__(self) -> None:
        state = self.state
        self._progress = state.progress
        self._wants_graph = state.config.tracking.tensorboard and not state.passes
        self._peak_speed = None
        if (peak := peak_flops(state.group.device)) and (flops := self._flops()):
            self._peak_speed = peak * state.group.world_size * (state.config.cluster.gpus_per_worker or 1) / flops
        # The readings when the speed was last logged.
        self._clock = time.perf_counter()
        self._units_seen = 0.0
        self._seconds_waited = 0.0

    def log(self, **fields: Any) -> None:
        """Adds an entry with these fields to the journal, at the current step."""
        if self.recorder:
            progress = self._progress
            self.recorder.log(Entry(step=progress.step, epoch=progress.epochs_done, last_step=self.last_step, **fields))
            self.publish_progress()

    def log_training(self, lr_factors: Mapping[str, float], reset: bool) -> dict[str, float]:
        """Logs and returns the speed, and the means of the loss's terms since their last reset. All ranks call it."""
        updaters = self.state.updaters
        by_phase = {updater.phase.name: self._phase_metrics(updater, lr_factors) for updater in updaters}
        metrics = _merge_phases(by_phase)
        if getattr(self.task.scalars, "__func__", None) is not Task.scalars:
            passes = self.state.passes
            with torch.no_grad(), passes.elementwise("scalars") if passes else contextlib.nullcontext():
                metrics |= {name: float(value) for name, value in self.task.scalars().items()}
        if loss_scale := updaters[0].loss_scale:
            metrics["loss_scale"] = float(loss_scale.value)
        if self._progress.skipped:
            metrics["skipped_updates"] = self._progress.skipped
        if self.state.config.train.skip_spikes:
            metrics["skipped_spikes"] = self._progress.skipped_spikes
        if self.state.config.train.rollbacks:
            metrics["rollbacks"] = len(self._progress.rollbacks)
        if reset:
            for updater in updaters:
                updater.metrics.clear()
        metrics = prefixed("train", metrics) | prefixed("speed", self._speed())
        self.log_metrics(metrics)
        return metrics

    def log_metrics(self, metrics: dict[str, float]) -> None:
        # A new dict, since the heartbeat's thread may be reading the old one.
        self._progress.metrics = self._progress.metrics | metrics
        self.log(kind="metrics", metrics=metrics)

    def log_samples(self, prefix: str, samples: Mapping[str, Sample]) -> None:
        if self.recorder is None:
            return
        for key, sample in samples.items():
            name = re.sub(r"[^\w.-]+", "-", f"{prefix}-{key}")
            if isinstance(sample, str):
                self.log_file(f"{name}.txt", sample.encode(), sample)
            else:
                png = io.BytesIO()
                as_picture(sample).save(png, "PNG")
                self.log_file(f"{name}.png", png.getvalue())

    def log_file(self, name: str, content: bytes, text: str | None = None) -> Location | None:
        """Keeps a file among the run's samples, and returns where it will be."""
        return self.recorder.log_sample(self._progress.step, name, content, text) if self.recorder else None

    def log_histograms(self) -> None:
        """All ranks must call it, since rank 0 gathers a sharded model a tensor at a time."""
        passes = self.state.passes
        tensors = inspected(self.state.model, passes.shards.gather if passes else lambda _, tensor: tensor)
        if self.recorder:
            self.log(kind="histograms", histograms=histograms(tensors))
        elif passes:
            collections.deque(tensors, 0)

    def log_graph(self, example: Slice | None) -> None:
        """Logs the model's graph, once in each attempt, if TensorBoard is on."""
        if self.recorder and self._wants_graph and example:
            self._wants_graph = False
            try:
                self.log_file("graph.pb", graph(self.task, example))
            except Exception as error:  # Tracing fails in many ways, and training does not need it.
                reason = str(error).strip()[:200].rstrip(".")
                self.warn(f"TensorBoard gets no graph, as the model cannot be traced: {reason}. It gets the rest.")

    def log_system(self, usage: dict[str, float], warnings: list[str]) -> None:
        self.log(kind="system", usage=usage)
        for warning in warnings:
            self.warn(warning)

    def note(self, text: str) -> None:
        self.log(kind="note", text=text)

    def warn(self, text: str) -> None:
        self.log(kind="warning", text=text)

    def publish_progress(self) -> None:
        """Hands the progress to the heartbeat. It raises if one of the recorder's writes has failed."""
        if self.recorder:
            progress = self._progress
            self.recorder.set_progress(progress.step, progress.epoch, progress.metrics, self.last_step)

    @contextlib.contextmanager
    def clock_paused(self) -> Iterator[None]:
        """Leaves the block's time out of the training speed."""
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start

    def _flops(self) -> float | None:
        passes = self.state.passes
        with passes.shards.distributed() if passes else contextlib.nullcontext():  # It counts by the whole shapes.
            return self.task.flops()

    def _phase_metrics(self, updater: Updater, lr_factors: Mapping[str, float]) -> dict[str, float]:
        lr = updater.optimizer.settings.lr * lr_factors[updater.phase.name]
        totals = updater.metrics.totals()
        if not totals.get("updates"):  # All of them were skipped.
            return {"lr": lr}
        norm = float(totals.pop("grad_norm") / totals.pop("updates"))
        return {**self.task.summarize(means_of(totals), totals), "grad_norm": norm, "lr": lr}

    def _speed(self) -> dict[str, float]:
        """Measures the speed since the last call."""
        units_seen = float(self.state.updaters[0].units_seen)  # This waits for the device, so it precedes the clock.
        now = time.perf_counter()
        seconds = now - self._clock
        rate = (units_seen - self._units_seen) / seconds
        waited = self.feed.seconds_waited
        speed = {f"{self.task.unit}_per_second": rate, "data_wait": (waited - self._seconds_waited) / seconds}
        if self._peak_speed:
            speed["flop_utilisation"] = rate / self._peak_speed
        self._clock = now
        self._units_seen = units_seen
        self._seconds_waited = waited
        return speed


def peak_flops(device: torch.device) -> float | None:
    return peak_of(torch.cuda.get_device_name(device)) if device.type == "cuda" else None


def peak_of(gpu_name: str) -> float | None:
    """Returns the peak FLOP/s of the GPU with this name, or None for an unknown one or a MIG slice."""
    words = set(re.split(r"[ -]", gpu_name))
    if "MIG" in words:
        return None
    return next((1e12 * peak for model, peak in _TERAFLOPS.items() if words.issuperset(model.split())), None)


def _merge_phases(by_phase: dict[str, dict[str, float]]) -> dict[str, float]:
    """Names the metrics of several phases PHASE/NAME, beside their summed loss and the first one's rate and norm."""
    first, *others = by_phase.values()
    if not others:
        return first
    merged: dict[str, float] = {name: first[name] for name in ("lr", "grad_norm") if name in first}
    for phase, metrics in by_phase.items():
        merged |= prefixed(phase, metrics)
    if all("loss" in metrics for metrics in by_phase.values()):
        merged["loss"] = sum(metrics["loss"] for metrics in by_phase.values())
    return merged


def prefixed(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
