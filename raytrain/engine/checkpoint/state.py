"""All that training depends on, to a checkpoint's files and back."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import safetensors.torch
from torch import nn

from raytrain.config.section import Custom
from raytrain.config.settings import Config
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema
from raytrain.engine.checkpoint.weights import (
    AVERAGE_FILE,
    MODEL_FILE,
    TensorFile,
    Tensors,
    aliases,
    load_weights,
    stored_weights,
    weights_sha256,
)
from raytrain.engine.distributed.group import Group
from raytrain.engine.progress import ARCHITECTURE_FILE, CONFIG_FILE, STATE_FILE, Progress
from raytrain.engine.step.update import Updater
from raytrain.runs.checkpoints import Contents, Manifest
from raytrain.runs.code import CODE_FILE, CodeRecord
from raytrain.user_code.code import Code

_OPTIMIZER_FILE = "optimizer.safetensors"
CARRY_FILE = "carry.safetensors"
_WINDOW_FILE = "metrics.safetensors"

Note = Callable[[str], None]


@dataclass
class TrainingState:
    config: Config
    schema: Schema
    code: Code
    model: nn.Module
    updaters: list[Updater]
    progress: Progress
    group: Group
    _files: dict[str, TensorFile] = field(default_factory=lambda: defaultdict(TensorFile))

    def averages(self) -> Tensors:
        return {name: tensor for each in self.updaters if each.average for name, tensor in each.average.tensors.items()}

    def snapshot(self) -> Callable[[], tuple[Manifest, Contents]]:
        """Copies the state to host memory, over the last snapshot, and returns the slow rest of the work.

        All ranks call it, and rank 0 saves.
        """
        phases = {updater.phase.name: updater for updater in self.updaters}
        optimizers = {name: _optimizer_state(each) for name, each in phases.items()}
        tensors = {
            CARRY_FILE: _by_phase({name: each.carry.gather() for name, each in phases.items()}),
            _WINDOW_FILE: _by_phase({name: each.window.gather() for name, each in phases.items()}),
            _OPTIMIZER_FILE: _by_phase({name: state for name, (_, state) in optimizers.items()}),
            MODEL_FILE: self.model.state_dict(),
        }
        if averages := self.averages():
            names = aliases(self.model)
            tensors[AVERAGE_FILE] = {alias: each for name, each in averages.items() for alias in names[name]}
        for name, content in tensors.items() if self.group.rank == 0 else ():
            self._files[name].fill(content)
        progress = self.progress.model_copy(deep=True)
        progress.schedules = {name: each.optimizer.schedule.state for name, each in phases.items()}
        progress.averages = {name: each.average.state for name, each in phases.items() if each.average}
        progress.loss_scales = {name: each.scale.state() for name, each in phases.items() if each.scale}
        progress.optimizer_layouts = {name: layout for name, (layout, _) in optimizers.items() if layout}
        progress.carry_layouts = {name: each.carry.layout for name, each in phases.items() if each.carry.layout}
        return lambda: self._serialize(progress)

    def restore(self, files: dict[str, bytes], note: Note) -> None:
        load_weights(self.model, stored_weights(files, averaged=False))
        batches = self.progress.batches_per_epoch
        self.progress = Progress.model_validate_json(files[STATE_FILE])
        self.progress.fit_epoch(batches)
        before = Config.model_validate_json(files[CONFIG_FILE])
        optimizers, carries, windows, averages = (
            safetensors.torch.load(files[name]) if name in files else {}
            for name in (_OPTIMIZER_FILE, CARRY_FILE, _WINDOW_FILE, AVERAGE_FILE)
        )
        for updater in self.updaters:
            name = updater.phase.name
            self._restore_optimizer(updater, _of_phase(optimizers, name), before, note)
            updater.carry.scatter(self.progress.carry_layouts.get(name), _of_phase(carries, name))
            updater.window.load(_of_phase(windows, name))
            if updater.scale and name in self.progress.loss_scales:
                updater.scale.load(self.progress.loss_scales[name])
            if (average := updater.average) and name in self.progress.averages:
                average.state = self.progress.averages[name]
                if all(each in averages for each in average.names):
                    average.tensors = {each: averages[each].to(self.group.device, copy=True) for each in average.names}

    def _serialize(self, progress: Progress) -> tuple[Manifest, Contents]:
        best = progress.closing_best or progress.best
        manifest = Manifest(
            step=progress.step,
            epoch=progress.epoch,
            batch=progress.batch,
            weights_sha256=weights_sha256(self._files[MODEL_FILE].tensors),
            best=best.folder if best else None,
            scheduled_best=progress.best.folder if progress.best else None,
            earlier_bests=progress.earlier_bests,
        )
        files: dict[str, bytes | bytearray] = {
            **{name: file.content for name, file in self._files.items()},
            STATE_FILE: progress.to_bytes(),
            CONFIG_FILE: json.dumps(self.config.stored_values(), indent=1).encode(),
            SCHEMA_FILE: self.schema.to_bytes(),
        }
        if self.code.sources:
            files[CODE_FILE] = CodeRecord.of(self.code).to_bytes()
        if not isinstance(self.config.model, Custom) and (architecture := getattr(self.model, "architecture", None)):
            files[ARCHITECTURE_FILE] = json.dumps(architecture, indent=1).encode()
        return manifest, files

    def _restore_optimizer(self, updater: Updater, tensors: Tensors, before: Config, note: Note) -> None:
        name, optimizer = updater.phase.name, updater.optimizer
        optimizer.schedule.state = self.progress.schedules.get(name, {})
        if not self.progress.updates.get(name):
            return
        old, new = before.optimizer.for_phase(name), optimizer.settings
        if isinstance(old, Custom) or isinstance(new, Custom):
            fits = old.kind == new.kind
        else:
            fits = old == new or (set(tensors) <= (keys := optimizer.state_keys()) and _kinds(tensors) == _kinds(keys))
        if not fits:
            note(f"The new optimizer keeps other state than the old one, so phase {name} starts with none.")
            self.progress.updates[name] = 0
            return
        optimizer.load(self.progress.optimizer_layouts.get(name), tensors, changed=old != new)


def _optimizer_state(updater: Updater) -> tuple[str | None, Tensors]:
    layout, tensors = updater.optimizer.state()
    return layout, updater.shards.whole(tensors) if updater.shards else tensors


def _kinds(keys: Tensors | set[str]) -> set[str]:
    return {key.rpartition("/")[2] for key in keys}


def _by_phase(phases: dict[str, Tensors]) -> Tensors:
    return {f"{phase}/{key}": value for phase, tensors in phases.items() for key, value in tensors.items()}


def _of_phase(tensors: Tensors, phase: str) -> Tensors:
    return {key.removeprefix(f"{phase}/"): value for key, value in tensors.items() if key.startswith(f"{phase}/")}
