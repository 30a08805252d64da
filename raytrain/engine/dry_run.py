"""A few steps, a save and a restore, in this process and in memory: what `raytrain check` measures."""

import contextlib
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

_RATE_POINTS = 60


@dataclass(frozen=True)
class Findings:
    parameters: int
    trained_parameters: int
    """At the first step."""
    steps_per_epoch: float
    first_step: int
    losses: list[float]
    step_seconds: float
    evaluation_seconds: float | None
    """Of a whole validation, from the time of its first batch."""
    memory_bytes: int
    checkpoint_bytes: int
    resumes_exactly: bool
    rates: list[tuple[int, float]]


def dry_run(plan: TrainingSpec, initial: dict[str, bytes], runtime: Runtime, steps: int) -> Findings:
    """Trains `steps` steps, then the later half of them again from a checkpoint."""
    config = plan.config
    brief = {
        "eval": config.eval.model_copy(update={"max_batches": 1}),
        "log": config.log.model_copy(update={"every_steps": 1}),
    }
    short, half = replace(plan, config=config.model_copy(update=brief)), steps // 2
    with _loop(short, initial, runtime) as loop:
        model, first_step = loop.task.model, loop.progress.step
        timed = [_timed_step(loop)]
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        timed += [_timed_step(loop) for _ in range(half - 1)]
        files = {name: bytes(content) for name, content in loop.state.snapshot()()[1].items()}
        timed += [_timed_step(loop) for _ in range(steps - half)]
        unbroken = weights_sha256(host_copy(model.state_dict()))
        evaluation, memory = _evaluation_seconds(plan, loop), _peak_memory(runtime)
        rates, parameters = (
            _rates(loop, first_step, plan.schedule_steps),
            sum(each.numel() for each in model.parameters()),
        )
        per_epoch = loop.feed.batches.per_epoch / loop.feed.per_step
    del loop, model
    with _loop(short, files, runtime) as loop:
        for _ in range(steps - half):
            loop.step()
        resumed = weights_sha256(host_copy(loop.task.model.state_dict()))
    losses, seconds = [loss for loss, _ in timed], statistics.median(seconds for _, seconds in timed[1:])
    size = sum(map(len, files.values()))
    return Findings(
        parameters,
        trained,
        per_epoch,
        first_step,
        losses,
        seconds,
        evaluation,
        memory,
        size,
        resumed == unbroken,
        rates,
    )


@contextlib.contextmanager
def _loop(plan: TrainingSpec, files: dict[str, bytes], runtime: Runtime) -> Iterator[Loop]:
    group = Group(runtime.device, alone=True)
    training = assemble(plan, files, runtime, group, lambda _: None)
    with contextlib.closing(training.feed):
        yield Loop(training, 0, None, SystemMonitor(group, ""), lambda: False)


def _timed_step(loop: Loop) -> tuple[float, float]:
    start = time.perf_counter()
    loop.progress.metrics = {}
    loop.step()  # Its record of the loss waits for the device.
    return loop.progress.metrics.get("train/loss", float("nan")), time.perf_counter() - start


def _evaluation_seconds(plan: TrainingSpec, loop: Loop) -> float | None:
    """The whole evaluation also runs, so that a fault in it shows now."""
    loop.judge.validate(scheduled=False)
    if "valid" not in loop.judge.trials:
        return None
    start = time.perf_counter()
    review = loop.judge.evaluator.score(loop.judge.trials["valid"], loop.progress.step)
    seconds, size = time.perf_counter() - start, plan.config.train.batch_size
    window = getattr(plan.config.task, "window", None)
    scored = max(1, min(size * (window or 1), len(plan.dataset.splits["valid"]))) if review.metrics else 1
    batches = len(plan.dataset.splits["valid"]) / scored
    return seconds * min(batches, plan.config.eval.max_batches or batches)


def _rates(loop: Loop, first: int, last: int) -> list[tuple[int, float]]:
    optimizer, last = loop.state.updaters[0].optimizer, max(first, last - 1)
    steps = sorted({first + round(index * (last - first) / (_RATE_POINTS - 1)) for index in range(_RATE_POINTS)})
    epochs = (
        loop.feed.batches.after(loop.progress.position, (step - loop.progress.step) * loop.feed.per_step).epoch
        for step in steps
    )
    return [
        (step + 1, optimizer.settings.lr * optimizer.schedule.factor(step, epoch))
        for step, epoch in zip(steps, epochs, strict=True)
    ]


def _peak_memory(runtime: Runtime) -> int:
    if runtime.device.type == "cuda":
        return torch.cuda.max_memory_reserved(runtime.device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
