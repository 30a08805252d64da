"""The weights that a run stores once: a LoRA base, and what a task holds without training it, such as a teacher.

The driver writes them before step 1, and each rank reads them from the store. A checkpoint holds one of them only if
the user's code has changed it since, as it may a target network.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.models import LoraSettings
from raytrain.data.files.downloads import ChecksumError, cached_download, file_sha256
from raytrain.deferred import DeferredTensor, computed
from raytrain.engine.checkpoint.weights import stored_weights, write_safetensors
from raytrain.engine.checksum import checksum
from raytrain.engine.progress import CONFIG_FILE
from raytrain.engine.sharding.shards import ModelShards
from raytrain.errors import InputError
from raytrain.models.lora import adapted_layers, is_base, merge_adapters
from raytrain.nested import Tensors, is_plain
from raytrain.optim.gradients import whole_shape
from raytrain.runs.checkpoints import StoredFile
from raytrain.runs.frozen import FrozenRecord
from raytrain.runs.pieces import TensorIndex
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError
from raytrain.stored_tensors import indexed_tensors
from raytrain.tasks.modules import TaskModules

_OF_MODEL = "model/"
_OF_TASK = "task/"


@dataclass(frozen=True)
class FrozenFile:
    """This is a run's file of frozen weights, checked and on this machine."""

    record: FrozenRecord
    path: Path

    @classmethod
    def open(cls, home: Location, files: Mapping[str, bytes]) -> "FrozenFile | None":
        """Opens the one that a checkpoint's files name, if they name one. `home` is the run folder."""
        if (record := FrozenRecord.among(files)) is None:
            return None
        file = record.location(home)
        sha256 = record.stored.sha256
        if file.is_local and file.info() and file_sha256(Path(file.url)) == sha256:
            return cls(record, Path(file.url))
        if not file.is_local and file.info():
            with contextlib.suppress(ChecksumError):
                return cls(record, cached_download(file, None, sha256, lambda _: None))
        raise DamagedError(
            f"{file}, which holds the run's frozen weights, is missing or damaged. Restore it from a copy."
        )

    def tensors(self, prefix: str) -> Tensors:
        """Returns the tensors below the prefix, by their names without it. They are deferred."""
        index = TensorIndex.of_file(Location.of(self.path))
        index.aliases = self.record.aliases
        tensors = indexed_tensors(index)
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def plain_weights(
    home: Location, files: Mapping[str, bytes], averaged: bool, keeps: LoraSettings | None = None
) -> Tensors:
    """Reads all of a checkpoint's model. Adapters are merged into their base, unless they are like those it `keeps`."""
    weights = stored_weights(files, averaged)
    stored = json.loads(files[CONFIG_FILE])["model"].get("lora")
    if not stored or not (frozen := FrozenFile.open(home, files)):
        return weights
    lora = LoraSettings.model_validate(stored)
    weights = frozen.tensors(_OF_MODEL) | weights
    if keeps and all(getattr(lora, key) == getattr(keeps, key) for key in ("rank", "scale", "include", "trainable")):
        return weights
    return merge_adapters(weights, lora.scale, frozen.record.transposed)


def frozen_parameters(modules: TaskModules) -> Tensors:
    """Finds what no phase trains among a LoRA base and the task's own parameters, by their names in the file."""
    model = modules.model
    members = (module for phase in modules.task.phases() for module in modules.members_of(phase))
    trained = {id(parameter) for module in members for parameter in module.parameters(recurse=False)}
    of_model = set(map(id, model.parameters()))
    base = {name: tensor for name, tensor in _parameters_of(model).items() if is_base(tensor)}
    held = {
        name: tensor
        for name, tensor in _parameters_of(modules.held).items()
        if id(tensor) not in of_model and not (tensor.requires_grad and id(tensor) in trained)
    }
    return {_OF_MODEL + name: base[name] for name in base} | {_OF_TASK + name: held[name] for name in held}


def write_frozen(modules: TaskModules, home: Location, is_as_built: bool) -> FrozenFile | None:
    """Stores the frozen parameters in a local folder, as a run folder would hold them."""
    named = frozen_parameters(modules)
    if not named:
        return None
    keys = {id(tensor): name for name, tensor in reversed(named.items())}
    draft = Path(home.url, "frozen", "draft")
    with storage_errors("write", str(draft)):
        draft.parent.mkdir(exist_ok=True)
        write_safetensors({name: named[name] for name in keys.values()}, draft)
    layers = adapted_layers(modules.model)
    record = FrozenRecord(
        stored=StoredFile(size=draft.stat().st_size, sha256=file_sha256(draft)),
        aliases={name: keys[id(tensor)] for name, tensor in named.items() if name != keys[id(tensor)]},
        prefix=next((f"{name}." for name, part in modules.model.named_modules() if name and _is_adapted(part)), ""),
        transposed=[name for name, layer in layers.items() if getattr(layer, "fan_in_fan_out", False)],
        is_as_built=is_as_built,
    )
    os.rename(draft, record.location(home).url)
    return FrozenFile(record, Path(record.location(home).url))


class FrozenWeights:
    """Loads the file into one build of a task, and from then on tells which parameters still have its values."""

    def __init__(self, file: FrozenFile | None = None, base_dtype: torch.dtype | None = None) -> None:
        """A base in half precision is turned into `base_dtype`, if there is one."""
        self.file = file
        self._base_dtype = base_dtype
        self._checksums: dict[Tensor, Tensor | None] = {}
        """A deferred parameter has none, since that would read it."""
        self._shards: ModelShards | None = None

    def follow(self, shards: ModelShards) -> None:
        """Takes note that the parameters have been cut into rows. From now on, all ranks must make the same calls."""
        self._shards = shards
        self._checksums = {parameter: checksum(parameter) for parameter in self._checksums}

    def load_base(self, model: nn.Module) -> None:
        """Fills the model as it was built, so that the task's constructor sees its weights."""
        if self.file:
            self._load(model, _OF_MODEL + self.file.record.prefix, self._base_dtype)

    def load(self, modules: TaskModules) -> None:
        """Gives the file's values to all parameters that do not have them."""
        if self.file:
            self._load(modules.model, _OF_MODEL, self._base_dtype)
            self._load(modules.held, _OF_TASK, None)

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor in self._checksums

    def without_unchanged(self, state: dict[str, Any]) -> dict[str, Any]:
        """Drops from a state dict, made with `keep_vars`, what the file holds already."""
        for name, item in state.items():
            if item in self and item.requires_grad and getattr(item, "is_lora_base", False):
                raise InputError(f"{name} was thawed, but model.lora leaves it out. List it in model.lora.trainable.")
        unchanged = self._unchanged([item for item in state.values() if item in self])
        return {name: item for name, item in state.items() if id(item) not in unchanged}

    def _load(self, module: nn.Module, prefix: str, dtype: torch.dtype | None) -> None:
        assert self.file
        parameters = _parameters_of(module)
        done = self._unchanged([each for each in parameters.values() if self._checksums.get(each) is not None])
        for name, stored in self.file.tensors(prefix).items():
            parameter = parameters.get(name)
            if parameter is None or id(parameter) in done:
                continue
            if isinstance(parameter, nn.UninitializedParameter):
                parameter.materialize(stored.shape)
            if stored.shape != (shape := whole_shape(parameter)):
                raise InputError(
                    f"The run's frozen {name} is {tuple(stored.shape)}, and is now built as {tuple(shape)}. "
                    "Use the code that it was trained with, or a new run.dir."
                )
            is_half = stored.dtype in (torch.float16, torch.bfloat16)
            wanted = dtype if dtype and is_half else stored.dtype
            if wanted != parameter.dtype:
                parameter.data = torch.empty_like(parameter, dtype=wanted)
            if self._shards and parameter in self._shards:
                stored = computed(stored, self._shards.rows(parameter))
            parameter.data.copy_(stored)
            self._checksums[parameter] = None if isinstance(parameter, DeferredTensor) else checksum(parameter)
            done.add(id(parameter))

    def _unchanged(self, parameters: list[Tensor]) -> set[int]:
        unique = list(dict.fromkeys(parameters))
        changed = [(old := self._checksums[each]) is not None and not checksum(each).equal(old) for each in unique]
        if self._shards and changed:
            changed = self._shards.group.any(*changed)
        return {id(each) for each, has_changed in zip(unique, changed, strict=True) if not has_changed}


def _parameters_of(module: nn.Module) -> Tensors:
    state = module.state_dict(keep_vars=True)
    return {name: item for name, item in state.items() if isinstance(item, nn.Parameter) and is_plain(item)}


def _is_adapted(module: nn.Module) -> bool:
    return "peft_config" in vars(module)
