"""The training state: a mapping of names to parts, and the place of each part in a checkpoint's files."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

from raytrain.config.settings import Config
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema
from raytrain.engine.building import architecture_files
from raytrain.engine.checkpoint.frozen import FrozenWeights
from raytrain.engine.checkpoint.part import SHARDED_FILES, PartReader, PartSnapshot
from raytrain.engine.checkpoint.task_state import ModelState, TaskState
from raytrain.engine.checkpoint.weights import ReadFile, TensorFile, hashed, safetensors_bytes, weights_sha256
from raytrain.engine.distributed.group import Group
from raytrain.engine.progress import CONFIG_FILE, PART_FIELDS, STATE_FILE, Progress
from raytrain.engine.sharding.passes import Passes
from raytrain.engine.step.snapshot import MutableState
from raytrain.engine.step.update import Updater
from raytrain.nested import Tensors
from raytrain.optim.gradients import whole_shape
from raytrain.runs.checkpoints import MODEL_FILE, Contents, Manifest, StoredFile
from raytrain.runs.code import CODE_FILE, CodeRecord
from raytrain.runs.frozen import FROZEN_FILE
from raytrain.runs.pieces import weights_digest
from raytrain.runs.saving import Serialize
from raytrain.user_code.code import Code

STREAMS = "streams"
CARRY_FILE = "carry.safetensors"
HISTORY_FILES = ("norms.safetensors", "window.safetensors")


class Stateful(Protocol):
    """Is one part of the training state.

    Its state dict has "tensors", a dict of tensors by name, or "values", which is anything that JSON can hold, or both.
    All ranks call both methods, so they may use collectives. What rank 0 returns is saved, and every rank loads that.
    Of a sharded model, each rank saves and loads its own rows of what is shaped like a parameter.
    """

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class TrainingState:
    """Holds all that training depends on, and converts it to a checkpoint's files and back.

    To add state, write a `Stateful` and put it in `parts`, as KIND or, if each phase has its own, as KIND/PHASE. Its
    tensors then go to KIND.safetensors, and its values to state.json.
    """

    config: Config
    schema: Schema
    code: Code
    mutable: MutableState
    frozen: FrozenWeights
    updaters: list[Updater]
    progress: Progress
    group: Group
    passes: Passes | None = None
    """They run the model, if it is sharded."""
    streams: Stateful | None = None
    """The places in the training data, if it is an IterableDataset."""

    def __post_init__(self) -> None:
        self.model = self.mutable.root.model
        self.task_state = TaskState(self.mutable, self.frozen)
        self.parts: dict[str, Stateful] = {
            "task": self.task_state,
            "model": ModelState(self.model, self.group.device, self.frozen),
            "progress": self.progress,
        }
        if self.streams:
            self.parts[STREAMS] = self.streams
        for updater in self.updaters:
            of_phase: dict[str, Stateful | None] = {
                "optimizer": updater.shards or updater.optimizer,
                "schedule": updater.optimizer.schedule,
                "average": updater.average,
                "loss_scale": updater.loss_scale,
                "carry": updater.carry,
                "metrics": updater.metrics,
                "norms": updater.norms,
                "window": updater.window,
            }
            self.parts |= {f"{kind}/{updater.phase.name}": part for kind, part in of_phase.items() if part}
        self.read = PartReader(self.passes.shards if self.passes else None, self.group)
        self._files: dict[str, TensorFile] = {}
        self._part: PartSnapshot | None = None

    def evaluated_averages(self) -> Tensors:
        """Returns the averages that an evaluation uses in place of the model's weights, if `eval.weights` asks so."""
        weights: Tensors = {}
        for updater in self.updaters:
            if updater.average and self.config.eval.weights == "averaged":
                weights |= updater.average.weights
        return weights

    def parameter_count(self) -> int:
        """Counts the model's parameters, and those of the task's own that are not frozen for good."""
        of_model = set(self.model.parameters())
        parameters = self.mutable.parameters.values()
        return sum(whole_shape(each).numel() for each in parameters if each in of_model or each not in self.frozen)

    def release_snapshot(self) -> None:
        """Leaves the last snapshot's memory to its writer, so that the next takes new memory."""
        self._files = {}
        self._part = None

    def snapshot(self, is_last: bool = False) -> tuple[Serialize, int]:
        """Copies the state into host memory, over the last snapshot. All ranks must call it.

        Rank 0 gets all of a whole model, and each rank its own part of a sharded one, which is hashed if `is_last`.
        It returns a function for the slow rest of the work, which may run as training goes on, and the copy's size.
        """
        files, progress = self._collect()
        if self.passes:
            self._part = self._part or PartSnapshot(self.passes.shards)
            self._part.fill(files)
            digest = self._part.weights_sha256(files[MODEL_FILE]) if is_last else None
            return partial(self._serialize_part, self._part, progress, digest), self._part.size
        if self.group.rank == 0:
            self._files = {file: self._files.get(file) or TensorFile() for file in files}
            for file, tensors in files.items():
                self._files[file].fill(tensors)
        size = sum(len(file.content) for file in self._files.values())
        return partial(self._serialize_whole, self._files, progress), size

    def in_memory(self, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, bytes]:
        """Returns files that `restore` takes on these same ranks, which must all call it. Nothing is stored."""
        tensors, progress = self._collect()
        files = {name: bytes(content) for name, content in self._describe(progress, None)[1].items() if wanted(name)}
        own = {}
        for name in filter(wanted, tensors):
            if self.passes and name in SHARDED_FILES:
                own[name] = safetensors_bytes(tensors[name])
            elif self.group.rank == 0:
                files[name] = safetensors_bytes(tensors[name])
        return self.group.broadcast_files(files) | own

    def digest(self, names: Iterable[str]) -> str:
        """Hashes what this rank holds of some files, without a copy. All ranks must call it."""
        files, _ = self._collect()
        return weights_digest(hashed(key, files[name][key].cpu()) for name in names for key in sorted(files[name]))

    def restore(self, files: dict[str, bytes], warn: Callable[[str], None]) -> None:
        """Loads each part from a checkpoint's files. A part that the checkpoint lacks stays as it was built."""
        fields = Progress.model_validate_json(files[STATE_FILE]).model_dump()
        saved_config = Config.model_validate_json(files[CONFIG_FILE])
        optimizers = {f"optimizer/{updater.phase.name}": updater for updater in self.updaters}
        for name, part in self.parts.items():
            state = {"values": fields} if name == "progress" else _Location(name).read(files, fields, self.read)
            if name in optimizers:
                state = self._usable_optimizer_state(optimizers[name], state, saved_config, warn)
            if state:
                part.load_state_dict(state)

    def _usable_optimizer_state(
        self, updater: Updater, state: dict[str, Any], saved_config: Config, warn: Callable[[str], None]
    ) -> dict[str, Any]:
        """Returns an empty state if the phase has had no update, or if its optimizer has changed too much."""
        phase = updater.phase.name
        if not self.progress.updates.get(phase):
            return {}
        saved_by = saved_config.optimizer.for_phase(phase)
        if saved_by == updater.optimizer.settings:
            return state
        if updater.optimizer.can_load(saved_by, set(state["tensors"])):
            return state | {"settings_changed": True}
        warn(f"The new optimizer keeps other state than the old one, so phase {phase} starts with none.")
        self.progress.updates[phase] = 0
        return {}

    def _collect(self) -> tuple[dict[str, Tensors], Progress]:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        fields = states.pop("progress")["values"]
        files: dict[str, Tensors] = defaultdict(dict)
        for name, state in states.items():
            _Location(name).write(state, files, fields)
        return files, Progress.model_validate(fields).model_copy(deep=True)

    def _serialize_whole(self, copies: dict[str, TensorFile], progress: Progress) -> tuple[Manifest, Contents]:
        manifest, files = self._describe(progress, weights_sha256(copies[MODEL_FILE].tensors))
        return manifest, {name: file.content for name, file in copies.items()} | files

    def _serialize_part(self, part: PartSnapshot, progress: Progress, digest: str | None) -> tuple[Manifest, Contents]:
        manifest, files = self._describe(progress, digest)
        manifest.format = 2
        manifest.parts = self.group.world_size
        return manifest, (files if self.group.rank == 0 else {}) | part.files()

    def _describe(self, progress: Progress, digest: str | None) -> tuple[Manifest, dict[str, bytes | bytearray]]:
        """Returns the manifest, and the files that hold no tensors."""
        manifest = Manifest(
            step=progress.step,
            epoch=progress.epoch,
            batch=progress.batch,
            weights_sha256=digest,
            best=progress.overall_best.folder if progress.overall_best else None,
            scheduled_best=progress.best.folder if progress.best else None,
            earlier_bests=progress.earlier_bests,
            anchors=list(map(str, progress.health.anchors)),
            rollbacks=progress.rollbacks,
            skipped_spikes=progress.skipped_spikes,
        )
        files: dict[str, bytes | bytearray] = {STATE_FILE: progress.to_bytes(), **self._constant_files}
        if self.config.model.lora:  # A tokenizer may well be larger than the adapter.
            manifest.shared = {SCHEMA_FILE: StoredFile.of(files[SCHEMA_FILE])}
        return manifest, files | architecture_files(self.config, self.model)

    @cached_property
    def _constant_files(self) -> dict[str, bytes]:
        files = {CONFIG_FILE: json.dumps(self.config.stored_values(), indent=1).encode()}
        files[SCHEMA_FILE] = self.schema.to_bytes()
        if self.code.sources:
            files[CODE_FILE] = CodeRecord.of(self.code).to_bytes()
        if self.frozen.file:
            files[FROZEN_FILE] = self.frozen.file.record.to_bytes()
        return files


class _Location:
    """Knows where the part with a given name lies among a checkpoint's tensor files and the fields of state.json."""

    def __init__(self, name: str) -> None:
        self.has_phase = "/" in name
        kind, _, self.phase = name.partition("/")
        self.file = f"{kind}.safetensors"
        self.field = PART_FIELDS.get(kind, kind)
        # Averages keep the model's own names, so that they load as weights.
        self.prefix = f"{self.phase}/" if self.has_phase and kind != "average" else ""

    def write(self, state: dict[str, Any], files: dict[str, Tensors], fields: dict[str, Any]) -> None:
        if "tensors" in state:
            files[self.file] |= {self.prefix + key: tensor for key, tensor in state["tensors"].items()}
        if (values := state.get("values")) is None:
            return
        if self.has_phase:
            fields.setdefault(self.field, {})[self.phase] = values
        else:
            fields[self.field] = values

    def read(self, files: dict[str, bytes], fields: dict[str, Any], read: ReadFile) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self.file in files:
            tensors = read(self.file, files[self.file])
            keys = [key for key in tensors if key.startswith(self.prefix)]
            state["tensors"] = {key.removeprefix(self.prefix): tensors[key] for key in keys}
        values = fields.get(self.field, {}).get(self.phase) if self.has_phase else fields.get(self.field)
        if values is not None:
            state["values"] = values
        return state
