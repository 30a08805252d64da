"""All that training depends on, to a checkpoint's files and back."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor, nn

from raytrain.config.settings import Config
from raytrain.data.schema import SCHEMA_FILE, Schema
from raytrain.engine.group import Group, host_copy
from raytrain.engine.progress import STATE_FILE, Progress
from raytrain.engine.update import Updater
from raytrain.errors import InputError
from raytrain.runs.checkpoints import Manifest

MODEL_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
_OPTIMIZER_FILE = "optimizer.safetensors"
_CARRY_FILE = "carry.safetensors"
_WINDOW_FILE = "metrics.safetensors"

Tensors = dict[str, Tensor]


@dataclass
class TrainingState:
    config: Config
    schema: Schema
    model: nn.Module
    updaters: list[Updater]
    progress: Progress
    group: Group

    def snapshot(self) -> Callable[[], tuple[Manifest, dict[str, bytes]]]:
        """Copies the state to host memory, and returns the slow rest of the work. All ranks call it; rank 0 saves."""
        tensors = {
            _CARRY_FILE: self._by_phase(self._gather_carry),
            _WINDOW_FILE: self._by_phase(lambda updater: updater.window.gather()),
        }
        if self.group.rank == 0:
            tensors[MODEL_FILE] = host_copy(self.model.state_dict())
            tensors[_OPTIMIZER_FILE] = self._by_phase(lambda updater: host_copy(updater.optimizer.tensors()))
        self.progress.schedules = {each.phase.name: each.optimizer.schedule.state for each in self.updaters}
        progress = self.progress.model_copy(deep=True)
        return lambda: self._serialize(progress, tensors)

    def restore(self, files: dict[str, bytes], note: Callable[[str], None]) -> None:
        load_weights(self.model, files[MODEL_FILE])
        batches = self.progress.batches_per_epoch
        self.progress = Progress.model_validate_json(files[STATE_FILE])
        self.progress.fit_epoch(batches)
        before = Config.model_validate_json(files[CONFIG_FILE])
        optimizers, carries, windows = (
            safetensors.torch.load(files[name]) for name in (_OPTIMIZER_FILE, _CARRY_FILE, _WINDOW_FILE)
        )
        for updater in self.updaters:
            self._restore_optimizer(updater, _of_phase(optimizers, updater), before, note)
            self._scatter_carry(updater, _of_phase(carries, updater))
            updater.window.load(_of_phase(windows, updater))

    def _serialize(self, progress: Progress, tensors: dict[str, Tensors]) -> tuple[Manifest, dict[str, bytes]]:
        best = progress.closing_best or progress.best
        manifest = Manifest(
            step=progress.step,
            epoch=progress.epoch,
            batch=progress.batch,
            weights_sha256=weights_sha256(tensors[MODEL_FILE]),
            best=best.folder if best else None,
            scheduled_best=progress.best.folder if progress.best else None,
        )
        return manifest, {
            **{name: safetensors.torch.save(content) for name, content in tensors.items()},
            STATE_FILE: progress.to_bytes(),
            CONFIG_FILE: json.dumps(self.config.stored_values(), indent=1).encode(),
            SCHEMA_FILE: self.schema.to_bytes(),
        }

    def _restore_optimizer(
        self, updater: Updater, tensors: Tensors, before: Config, note: Callable[[str], None]
    ) -> None:
        name, optimizer = updater.phase.name, updater.optimizer
        optimizer.schedule.state = self.progress.schedules.get(name, {})
        if not self.progress.updates.get(name):
            return
        changed = before.optimizer.for_phase(name) != optimizer.settings
        if changed and {key.rpartition("/")[2] for key in tensors} != optimizer.state_keys():
            note(f"The new optimizer keeps other state than the old one, so phase {name} starts with none.")
            self.progress.updates[name] = 0
        else:
            optimizer.load(tensors)

    def _by_phase(self, tensors_of: Callable[[Updater], Tensors]) -> Tensors:
        return {f"{each.phase.name}/{key}": value for each in self.updaters for key, value in tensors_of(each).items()}

    def _gather_carry(self, updater: Updater) -> Tensors:
        """Recurrent state as rows of the global batch, whoever holds them."""
        own = {f"{index:09d}/{name}": rows for index, carry in updater.carry.items() for name, rows in carry.items()}
        slices = {key: rows for part in self.group.gather_tensors(own) for key, rows in part.items()}
        by_name: dict[str, list[Tensor]] = {}
        for key in sorted(slices):
            by_name.setdefault(key.partition("/")[2], []).append(slices[key])
        return {name: torch.cat(parts) for name, parts in by_name.items()}

    def _scatter_carry(self, updater: Updater, carry: Tensors) -> None:
        for name, whole in carry.items():
            for index, rows in enumerate(whole.split(updater.slice_size)):
                if self.group.owns(index):
                    updater.carry.setdefault(index, {})[name] = rows.to(self.group.device, copy=True)


def _of_phase(tensors: Tensors, updater: Updater) -> Tensors:
    prefix = f"{updater.phase.name}/"
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def load_weights(model: nn.Module, content: bytes) -> None:
    try:
        model.load_state_dict(safetensors.torch.load(content))
    except RuntimeError as error:
        raise InputError(
            f"The checkpoint does not fit the model: {' '.join(str(error).split())} "
            "Use the code that it was trained with, or a new run.dir."
        ) from None


def weights_sha256(weights: Tensors) -> str:
    """A digest of the sorted names, types, shapes and bytes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
