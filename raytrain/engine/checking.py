"""The measurements of `raytrain check`: a dry run and a few timed steps, in this process and in memory."""

import math
import statistics
import time
from dataclasses import dataclass, field, replace

from raytrain.engine.assembly import TrainingSpec
from raytrain.engine.distributed.group import Group
from raytrain.engine.dry_run import DryRun, short_loop
from raytrain.engine.loop import Loop
from raytrain.engine.runtime import Runtime

_LR_POINTS = 60


@dataclass
class CheckReport:
    """Holds what the trial steps have measured, if any ran. Its fields are keys of `raytrain check --json`."""

    losses: list[float] = field(default_factory=list)
    step_seconds: float | None = None
    evaluation_seconds: float | None = None
    """The time of a whole validation, estimated from its first batch."""
    checkpoint_bytes: int | None = None
    resumes_exactly: bool | None = None
    resume_problem: str | None = None
    """What a restart would lose, and the way out."""
    rates: list[tuple[int, float]] = field(default_factory=list)
    """The learning rate at evenly spaced steps of the whole run."""


def check_steps(spec: TrainingSpec, initial: dict[str, bytes], runtime: Runtime, steps: int) -> CheckReport:
    """Makes the dry run that training would, and then times `steps` steps."""
    group = Group(runtime.device, alone=True)
    dry_run = DryRun(spec, initial, runtime, group)
    verdict = dry_run.run()
    with short_loop(replace(spec, rewritten=frozenset(dry_run.rewritten)), dry_run.files, runtime, group) as loop:
        first_step = loop.progress.step
        timed = [_timed_step(loop) for _ in range(steps)]
        losses, seconds = zip(*timed, strict=True)
        return CheckReport(
            losses=list(losses),
            step_seconds=statistics.median(seconds[1:]),
            evaluation_seconds=_evaluation_seconds(spec, loop),
            checkpoint_bytes=sum(map(len, loop.state.in_memory().values())),
            resumes_exactly=verdict.fault is None,
            resume_problem=verdict.fault or verdict.doubt,
            rates=_learning_rates(loop, first_step, spec.schedule_steps - 1),
        )


def _timed_step(loop: Loop) -> tuple[float, float]:
    """Returns the loss of the next step, and its seconds."""
    start = time.perf_counter()
    loop.progress.metrics = {}
    loop.step()  # Logging the loss waits for the device.
    return loop.progress.metrics.get("train/loss", math.nan), time.perf_counter() - start


def _evaluation_seconds(spec: TrainingSpec, loop: Loop) -> float | None:
    validator = loop.validator
    validator.validate(scheduled=False)  # With the task's samples and hooks, so that a fault in them shows now.
    if "valid" not in validator.splits:
        return None
    start = time.perf_counter()
    review = validator.evaluator.score(validator.splits["valid"], loop.progress.step)
    seconds = time.perf_counter() - start
    config = spec.config
    stream = spec.dataset.streams.get("valid")
    length = stream.length if stream else len(spec.dataset.splits["valid"])
    if length is None:
        return seconds * config.eval.max_batches if config.eval.max_batches else None
    per_batch = config.train.batch_size * (getattr(config.task, "window", 1) if config.data.kind == "tokens" else 1)
    scored = max(1, min(per_batch, length)) if review.metrics else 1
    return seconds * min(length / scored, config.eval.max_batches or math.inf)


def _learning_rates(loop: Loop, first: int, last: int) -> list[tuple[int, float]]:
    optimizer = loop.state.updaters[0].optimizer
    length = max(0, last - first)
    rates = {}
    for point in range(_LR_POINTS):
        step = first + round(point * length / (_LR_POINTS - 1))
        batches_ahead = (step - loop.progress.step) * loop.feed.per_step
        position = loop.feed.batches.after(loop.progress.position, batches_ahead)
        rates[step + 1] = optimizer.settings.lr * optimizer.schedule.factor(step, position.epoch)
    return list(rates.items())
