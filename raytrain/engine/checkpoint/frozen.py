"""The weights that a run stores once: a LoRA base, and what a task holds without training it, such as a teacher.

The driver writes them before step 1, and each rank reads them from the store. A checkpoint holds one of them only if
the user's code has changed it since, as it may a target network.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from raytrain.config.models import LoraSettings
from raytrain.data.files.downloads import ChecksumError, cached_download, file_sha256
from raytrain.engine.checkpoint.weights import stored_weights, write_safetensors
from raytrain.engine.progress import CONFIG_FILE
from raytrain.errors import InputError
from raytrain.models.lora import adapted_layers, is_base, merge_adapters
from raytrain.nested import Tensors, is_plain
from raytrain.runs.checkpoints import StoredFile
from raytrain.runs.frozen import FrozenRecord
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError
from raytrain.tasks.modules import TaskModules

_OF_MODEL = "model/"
_OF_TASK = "task/"
_CHECKSUM_WORDS = 1 << 18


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

    def names(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Yields each name below the prefix, without it, and the key that its tensor is stored under."""
        with safetensors.safe_open(self.path, "pt") as file:
            keys = {key: key for key in file.keys()} | self.record.aliases  # noqa: SIM118
        return ((name.removeprefix(prefix), key) for name, key in keys.items() if name.startswith(prefix))

    def read(self, key: str) -> Tensor:
        """Maps one tensor. Its pages are given back as soon as it is dropped."""
        with safetensors.safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor


def plain_weights(
    home: Location, files: Mapping[str, bytes], averaged: bool, keeps: LoraSettings | None = None
) -> Tensors:
    """Reads all of a checkpoint's model. Adapters are merged into their base, unless they are like those it `keeps`."""
    weights = stored_weights(files, averaged)
    stored = json.loads(files[CONFIG_FILE])["model"].get("lora")
    if not stored or not (frozen := FrozenFile.open(home, files)):
        return weights
    lora = LoraSettings.model_validate(stored)
    tensors = safetensors.torch.load_file(frozen.path)
    weights = {name: tensors[key] for name, key in frozen.names(_OF_MODEL)} | weights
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
        self._checksums: dict[Tensor, Tensor] = {}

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
        done = self._unchanged([parameter for parameter in parameters.values() if parameter in self])
        for name, key in self.file.names(prefix):
            parameter = parameters.get(name)
            if parameter is None or id(parameter) in done:
                continue
            stored = self.file.read(key)
            if isinstance(parameter, nn.UninitializedParameter):
                parameter.materialize(stored.shape)
            if stored.shape != parameter.shape:
                raise InputError(
                    f"The run's frozen {name} is {tuple(stored.shape)}, and is now built as {tuple(parameter.shape)}. "
                    "Use the code that it was trained with, or a new run.dir."
                )
            is_half = stored.dtype in (torch.float16, torch.bfloat16)
            wanted = dtype if dtype and is_half else stored.dtype
            if wanted != parameter.dtype:
                parameter.data = torch.empty_like(parameter, dtype=wanted)
            parameter.data.copy_(stored)
            self._checksums[parameter] = checksum(parameter)
            done.add(id(parameter))

    def _unchanged(self, parameters: list[Tensor]) -> set[int]:
        return {id(each) for each in set(parameters) if checksum(each).equal(self._checksums[each])}


def checksum(tensor: Tensor) -> Tensor:
    """Hashes a dense tensor's bits where it lies, about as fast as they can be read. It notices change, not malice."""
    content = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    is_aligned = not (len(content) % 8 or content.storage_offset() % 8)
    words = content.view(torch.int64) if is_aligned else content
    factors = _odd_factors(tensor.device)
    return torch.stack([(part * factors[: len(part)]).sum() for part in words.split(_CHECKSUM_WORDS)]).cpu()


@functools.cache
def _odd_factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_CHECKSUM_WORDS,), generator=generator) | 1).to(device)


def _parameters_of(module: nn.Module) -> Tensors:
    state = module.state_dict(keep_vars=True)
    return {name: item for name, item in state.items() if isinstance(item, nn.Parameter) and is_plain(item)}


def _is_adapted(module: nn.Module) -> bool:
    return "peft_config" in vars(module)
