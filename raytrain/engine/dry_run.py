"""The dry run of `raytrain check`: a few steps, a save and a restore, in this process and in memory."""

import contextlib
import math
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from raytrain.engine.assembly import TrainingSpec, assemble
from raytrain.engine.checkpoint.weights import weights_sha256
from raytrain.engine.distributed.group import Group, host_copy
from raytrain.engine.loop import Loop
from raytrain.engine.monitoring.system import SystemMonitor
from raytrain.engine.runtime import Runtime

_LR_POINTS = 60


@dataclass
class DryRunReport:
    """Holds what a dry run has measured. Its fields are keys in the output of `raytrain check --json`."""

    parameters: int
    trained_parameters: int
    """Those that are not frozen at the first step."""
    steps_per_epoch: float
    first_step: int
    losses: list[float]
    step_seconds: float
    evaluation_seconds: float | None
    """The time of a whole validation, estimated from its first batch."""
    memory_bytes: int
    checkpoint_bytes: int
    resumes_exactly: bool
    rates: list[tuple[int, float]]
    """The learning rate at evenly spaced steps of the whole run."""


def dry_run(spec: TrainingSpec, initial: dict[str, bytes], runtime: Runtime, steps: int) -> DryRunReport:
    """Trains `steps` steps, and then the later half of them again from a checkpoint."""
    half = steps // 2
    with _short_loop(spec, initial, runtime) as loop:
        first_step = loop.progress.step
        timed = [_timed_step(loop)]
        trained = sum(weight.numel() for weight in loop.task.model.parameters() if weight.requires_grad)
        timed += [_timed_step(loop) for _ in range(half - 1)]
        files = _checkpoint_files(loop)
        timed += [_timed_step(loop) for _ in range(steps - half)]
        unbroken = _digest(loop)
        losses, seconds = zip(*timed, strict=True)
        report = DryRunReport(
            parameters=sum(weight.numel() for weight in loop.task.model.parameters()),
            trained_parameters=trained,
            steps_per_epoch=loop.state.updaters[0].optimizer.schedule.span.epoch_steps,
            first_step=first_step,
            losses=list(losses),
            step_seconds=statistics.median(seconds[1:]),
            evaluation_seconds=_evaluation_seconds(spec, loop),
            memory_bytes=_peak_memory(runtime.device),
            checkpoint_bytes=sum(map(len, files.values())),
            resumes_exactly=False,
            rates=_learning_rates(loop, first_step, spec.schedule_steps - 1),
        )
    del loop  # Two models may not fit in memory.
    with _short_loop(spec, files, runtime) as loop:
        for _ in range(steps - half):
            loop.step()
        report.resumes_exactly = _digest(loop) == unbroken
    return report


@contextlib.contextmanager
def _short_loop(spec: TrainingSpec, files: dict[str, bytes], runtime: Runtime) -> Iterator[Loop]:
    """Builds a loop that writes nothing, logs every step, and evaluates only one batch."""
    config = spec.config
    sections = {
        "eval": config.eval.model_copy(update={"max_batches": 1}),
        "log": config.log.model_copy(update={"every_steps": 1}),
    }
    spec = replace(spec, config=config.model_copy(update=sections))
    group = Group(runtime.device, alone=True)
    training = assemble(spec, files, runtime, group, lambda _: None)
    with contextlib.closing(training.prefetcher):
        yield Loop(training, 0, None, SystemMonitor(group, ""), lambda: False)


def _timed_step(loop: Loop) -> tuple[float, float]:
    """Returns the loss of the next step, and its seconds."""
    start = time.perf_counter()
    loop.progress.metrics = {}
    loop.step()  # Logging the loss waits for the device.
    return loop.progress.metrics.get("train/loss", math.nan), time.perf_counter() - start


def _checkpoint_files(loop: Loop) -> dict[str, bytes]:
    serialize = loop.state.snapshot()
    _, files = serialize()
    return {name: bytes(content) for name, content in files.items()}


def _digest(loop: Loop) -> str:
    return weights_sha256(host_copy(loop.task.model.state_dict()))


def _evaluation_seconds(spec: TrainingSpec, loop: Loop) -> float | None:
    validator = loop.validator
    validator.validate(scheduled=False)  # With the task's samples and hooks, so that a fault in them shows now.
    if "valid" not in validator.splits:
        return None
    start = time.perf_counter()
    review = validator.evaluator.score(validator.splits["valid"], loop.progress.step)
    seconds = time.perf_counter() - start
    config = spec.config
    length = len(spec.dataset.splits["valid"])
    per_batch = config.train.batch_size * (getattr(config.task, "window", None) or 1)
    scored = max(1, min(per_batch, length)) if review.metrics else 1
    return seconds * min(length / scored, config.eval.max_batches or math.inf)


def _learning_rates(loop: Loop, first: int, last: int) -> list[tuple[int, float]]:
    optimizer = loop.state.updaters[0].optimizer
    length = max(0, last - first)
    rates = {}
    for point in range(_LR_POINTS):
        step = first + round(point * length / (_LR_POINTS - 1))
        batches_ahead = (step - loop.progress.step) * loop.prefetcher.per_step
        position = loop.prefetcher.batches.after(loop.progress.position, batches_ahead)
        rates[step + 1] = optimizer.settings.lr * optimizer.schedule.factor(step, position.epoch)
    return list(rates.items())


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
