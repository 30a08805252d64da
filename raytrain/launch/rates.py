"""Refuses steps that would change no weight because the schedule has run out."""

from typing import Any

from raytrain.config.importing import resolve
from raytrain.config.settings import Config
from raytrain.engine.building import explained
from raytrain.optim.schedules import SPENT, Schedule, Span
from raytrain.user_code.tracebacks import own_faults_explained

_MOST_PROBES = 1000


def require_learning(config: Config, phases: list[str], span: Span, added: range) -> None:
    """`added` are the steps that no earlier command has asked for."""
    schedules = [_schedule(config, phase, span) for phase in phases]
    length = max(schedule.steps for schedule in schedules)
    beyond = range(max(length, added.start), added.stop)
    # A short tail after the schedule's end is only a rounded length.
    for steps in filter(None, (added, beyond if 2 * len(beyond) > len(added) else None)):
        with own_faults_explained("optimizer.schedule"):
            is_idle = all(_is_spent(schedule, steps) for schedule in schedules)
        if is_idle:
            raise config.mistake("optimizer.schedule", _problem(steps, length))


def _schedule(config: Config, phase: str, span: Span) -> Schedule[Any]:
    settings = config.optimizer.for_phase(phase)
    with explained(config, "optimizer.schedule."):
        return resolve(settings.schedule.target)(settings.schedule, span, settings.lr)  # type: ignore[no-any-return]


def _is_spent(schedule: Schedule[Any], steps: range) -> bool:
    probes = [*steps[:: len(steps) // _MOST_PROBES + 1], steps[-1]]
    return all(schedule.shape(step, int(step / schedule.span.epoch_steps)) <= SPENT for step in probes)


def _problem(steps: range, length: int) -> str:
    way = "Give it a higher rate there"
    if steps.stop > length:
        way = f"It is {length:,} steps long. Stretch it with optimizer.schedule.steps={steps.stop}"
    return (
        f"has fallen to 0 for steps {steps.start + 1:,} to {steps.stop:,}, so they would learn nothing. {way}. "
        "A run that has begun takes that with --allow-change."
    )
