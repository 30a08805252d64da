"""The preflight: builds the task, batches and schedules once in the driver, where a mistake is cheap.

torch is imported inside the functions, so that the quicker checks, and the start of Ray, need not wait for it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raytrain.collector import collector_paused
from raytrain.config.importing import resolve
from raytrain.config.settings import Config
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.manifest import StreamManifest
from raytrain.engine.progress import ARCHITECTURE_FILE, STATE_FILE, Progress, architecture_in
from raytrain.runs.checkpoints import Checkpoints
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal
from raytrain.user_code.importer import user_code_errors

if TYPE_CHECKING:
    from raytrain.optim.schedules import Schedule

_MAX_SCHEDULE_PROBES = 1000


@dataclass(frozen=True)
class Preflight:
    """What the driver has learned of a run by building its task."""

    phases: list[str]
    batches_per_epoch: int
    batches_per_step: int
    first_step: int
    """0, unless the run is a fork."""
    steps: int
    """The last step, for a run that starts now."""
    initial: dict[str, bytes]
    """The files that `init` gives a new run to start from."""
    initial_home: Location
    """The folder that holds the frozen weights that those files name."""


def run_preflight(
    config: Config, dataset: Dataset, saved: Checkpoints | None, scratch: Location, terminal: Terminal, defers: bool
) -> Preflight:
    """Builds what a worker would. If the run has `saved` checkpoints, nothing that it started from is needed.

    With `defers` the model gets no memory.
    """
    with collector_paused():
        from raytrain.engine.building import (
            best_metric,
            build_batches,
            build_freezer,
            build_optimizer,
            build_task,
            require_evaluable,
        )
        from raytrain.engine.callbacks import callback_classes
        from raytrain.engine.lazy import initialize_lazy_modules
        from raytrain.engine.step.capturable import require_capturable
        from raytrain.optim.schedules import Span
        from raytrain.rng import CPU, generators_restored
        from raytrain.warm_start.initialization import initial_files

    _require_splits(config, dataset)
    callback_classes(config)
    if stream := dataset.streams.get("train"):
        _require_suitable_for_stream(config, stream)
    with generators_restored():
        task = build_task(config, dataset.schema, CPU, _saved_architecture(config, saved), defers=defers)
        batches = build_batches(config, task, dataset)
        initialize_lazy_modules(config, task, dataset, batches, CPU)
        per_epoch = batches.per_epoch
        per_step = max(phase.repeats for phase in task.phases())
        initial, home = ({}, scratch) if saved else initial_files(config, task, dataset, scratch, terminal.note)
    require_capturable(config, task)
    require_evaluable(config, dataset.schema)
    _require_metric(config, dataset, best_metric(config, task) is not None)
    if STATE_FILE in initial:
        progress = Progress.model_validate_json(initial[STATE_FILE])
    else:
        progress = Progress(batches_per_epoch=per_epoch)
    progress.fit_epoch(per_epoch)
    steps = progress.last_step(config, per_step)
    if steps == progress.step > 0:
        key = "train.steps" if config.train.steps is not None else "train.epochs"
        raise config.mistake(key, f"counts what the forked run has done too, and it is at step {steps}. Raise it.")
    for phase in task.phases():
        if config.optimizer.for_phase(phase.name).references():  # A built-in one would only cost seconds of imports.
            parameters = build_freezer(config, task).parameters[phase.name]
            build_optimizer(config, phase.name, task.model, parameters, Span(steps, per_epoch / per_step))
    return Preflight([phase.name for phase in task.phases()], per_epoch, per_step, progress.step, steps, initial, home)


def _saved_architecture(config: Config, saved: Checkpoints | None) -> dict[str, object] | None:
    if not saved or not config.model.package:
        return None
    checkpoint = saved.load_latest(lambda _: None, lambda name: name == ARCHITECTURE_FILE)
    return architecture_in(checkpoint.files) if checkpoint else None


def _require_splits(config: Config, dataset: Dataset) -> None:
    for key in ("splits", "final_splits"):
        for split in getattr(config.eval, key) or ():
            if split not in dataset.splits:
                raise config.mistake(f"eval.{key}", f"has {split}, and the data has no such split. Set data.{split}.")


def _require_suitable_for_stream(config: Config, stream: StreamManifest) -> None:
    if getattr(config.task, "class_weights", None) == "balanced":
        raise config.mistake("task.class_weights", "cannot count the classes of a stream. Give the weights by name.")
    if stream.length:
        return
    if config.train.steps is None:
        raise config.mistake(
            "train.steps",
            "must be set, since the stream has no __len__. If it ends, a new run may set train.epochs instead, and "
            "its samples are then counted once.",
        )
    for phase in ("", *config.optimizer.phases):
        if key := config.optimizer.for_phase(phase).schedule.length_in_epochs():
            problem = "goes by the length of an epoch, and the stream has no __len__. Give that length in steps."
            raise config.mistake(f"optimizer.schedule.{key}", problem)


def _require_metric(config: Config, dataset: Dataset, has_metric: bool) -> None:
    if has_metric and "valid" in dataset.splits and "valid" in config.eval.scheduled:
        return
    problem = "follows a validation metric, and this run has none. Set data.valid, or remove it."
    if config.eval.patience:
        raise config.mistake("eval.patience", problem)
    if config.optimizer.average and config.optimizer.average.kind == "triggered":
        raise config.mistake("optimizer.average", problem)


def require_learning(config: Config, preflight: Preflight, schedule_steps: int, added: range) -> None:
    """Refuses steps that would change no weight, because every phase's learning rate has fallen to 0.

    `added` are the steps that no earlier command has asked for.
    """
    from raytrain.engine.building import locate_setting_errors
    from raytrain.optim.schedules import Span

    span = Span(schedule_steps, preflight.batches_per_epoch / preflight.batches_per_step)
    schedules = []
    for phase in preflight.phases:
        settings = config.optimizer.for_phase(phase)
        with locate_setting_errors(config, "optimizer.schedule."):
            schedules.append(resolve(settings.schedule.target)(settings.schedule, span, settings.lr))
    length = max(schedule.steps for schedule in schedules)
    _require_rate(config, schedules, added, length)
    beyond = range(max(length, added.start), added.stop)
    if 2 * len(beyond) > len(added):  # A short tail after the schedule's end is only a rounded length.
        _require_rate(config, schedules, beyond, length)


def _require_rate(config: Config, schedules: "list[Schedule[Any]]", steps: range, length: int) -> None:
    with user_code_errors("optimizer.schedule"):
        if not steps or not all(_is_zero(schedule, steps) for schedule in schedules):
            return
    advice = "Give it a higher rate there"
    if steps.stop > length:
        advice = f"It is {length:,} steps long. Stretch it with optimizer.schedule.steps={steps.stop}"
    raise config.mistake(
        "optimizer.schedule",
        f"has fallen to 0 for steps {steps.start + 1:,} to {steps.stop:,}, so they would learn nothing. {advice}. "
        "A run that has begun takes that with --allow-change.",
    )


def _is_zero(schedule: "Schedule[Any]", steps: range) -> bool:
    from raytrain.optim.schedules import NEGLIGIBLE_FACTOR

    probes = [*steps[:: len(steps) // _MAX_SCHEDULE_PROBES + 1], steps[-1]]
    return all(schedule.shape(step, int(step / schedule.span.epoch_steps)) <= NEGLIGIBLE_FACTOR for step in probes)
