"""Reads the tensors of a run or of a file. A .pt file is opened in torch's weights-only mode, which runs no code."""

import contextlib
import io
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from raytrain.config.environment import resolve_env
from raytrain.config.init import SourceSettings
from raytrain.config.models import LoraSettings
from raytrain.config.section import SettingError
from raytrain.data.files.npz_arrays import read_array
from raytrain.data.notes import Note
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema, parse_schema
from raytrain.engine.checkpoint.frozen import plain_weights
from raytrain.engine.progress import CONFIG_FILE
from raytrain.errors import InputError
from raytrain.nested import Tensors
from raytrain.runs.checkpoints import AVERAGE_FILE, MODEL_FILE, Checkpoint, CheckpointName
from raytrain.runs.folder import RunFolder
from raytrain.runs.frozen import FROZEN_FILE
from raytrain.runs.pieces import TensorIndex
from raytrain.storage.location import Location
from raytrain.stored_tensors import indexed_tensors, pretrained_tensors

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net", "weights")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


@dataclass(frozen=True)
class Weights:
    """The tensors of one source. Those of a run also have a step, and the schema of the run's data."""

    origin: str
    """The file or the run folder."""
    tensors: Tensors
    step: int | None = None
    schema: Schema | None = None

    @classmethod
    def of_checkpoint(
        cls, run: RunFolder, checkpoint: Checkpoint, averaged: bool, lora: LoraSettings | None
    ) -> "Weights":
        """Keeps the run's adapters if they have the settings in `lora`, and otherwise merges them into their base."""
        files = checkpoint.files
        tensors = plain_weights(run.location, files, averaged, keeps=lora)
        return cls(str(run), tensors, checkpoint.name.step, parse_schema(files[SCHEMA_FILE]))

    @property
    def name(self) -> str:
        """How messages refer to the source."""
        return self.origin if self.step is None else f"{self.origin} at step {self.step}"


def read_weights(source: SourceSettings, lora: LoraSettings | None, warn: Note) -> Weights:
    """Reads a file of tensors, a Hugging Face folder, a run, or one of a run's checkpoints."""
    location = Location.of(resolve_env(source.source, "init", "source"))
    name = location.name.partition("?")[0].lower()
    if name.endswith((".safetensors", ".npz", *_TORCH_SUFFIXES)):
        return _read_file(location, name)
    if (location / MODEL_FILE).info() and not CheckpointName.parse(location.name):
        return _read_file(location / MODEL_FILE, MODEL_FILE)
    with _explained(location):
        if tensors := pretrained_tensors(partial(_other_file_in, location)):
            return Weights(str(location), _strip_wrappers(tensors))
    wanted = (MODEL_FILE, AVERAGE_FILE, SCHEMA_FILE, CONFIG_FILE, FROZEN_FILE)
    run, checkpoint = open_checkpoint(source, "best", wanted.__contains__, warn)
    averaged = source.weights == "averaged"
    if averaged and AVERAGE_FILE not in checkpoint.files:
        problem = f"{run} has no average at step {checkpoint.name.step}"
        raise SettingError("weights", f"cannot be averaged: {problem}. Use raw, or a later init.checkpoint.")
    return Weights.of_checkpoint(run, checkpoint, averaged, lora)


def open_checkpoint(
    source: SourceSettings, default: str, wanted: Callable[[str], bool], warn: Note
) -> tuple[RunFolder, Checkpoint]:
    """Loads the `wanted` files of a source that is a run, or one of its checkpoint folders."""
    location = Location.of(resolve_env(source.source, "init", "source"))
    name = CheckpointName.parse(location.name)
    run = RunFolder(location.parent.parent if name else location)
    is_file = run.location.is_local and (run.location.info() or {}).get("type") == "file"
    if is_file or run.record() is None:
        raise SettingError(
            "source", f"is {location}, which is neither a run nor a .safetensors, .pt or .npz file. Correct it."
        )
    try:
        if name:
            return run, run.checkpoints.load(name, wanted, streams=True)
        which = default if source.checkpoint is None else source.checkpoint
        return run, run.checkpoints.choose(which, warn, wanted, "init.checkpoint", streams=True)
    except InputError as error:
        raise SettingError("source", f"cannot be used. {error}") from None


def _read_file(location: Location, name: str) -> Weights:
    with _explained(location):
        # A web server need not serve ranges.
        if name.endswith(".safetensors") and not location.url.startswith("http") and location.info():
            return Weights(str(location), _strip_wrappers(indexed_tensors(TensorIndex.of_file(location))))
        if (content := location.read()) is None:
            raise SettingError("source", f"is {location}, which does not exist. Correct the path.")
        return Weights(str(location), _parse(content, name, location))


def _other_file_in(folder: Location, name: str) -> Location | None:
    return folder / name if name != MODEL_FILE and (folder / name).info() else None


@contextlib.contextmanager
def _explained(location: Location) -> Iterator[None]:
    try:
        yield
        return
    except SettingError:
        raise
    except pickle.UnpicklingError:
        problem = "holds more than tensors, and opening it could run code. Save only model.state_dict()"
    except (
        safetensors.SafetensorError,
        RuntimeError,
        EOFError,
        KeyError,
        TypeError,
        OSError,
        zipfile.BadZipFile,
        ValueError,
    ) as error:
        reason = str(error).strip().partition(". ")[0][:200] or "it is cut short"
        problem = f"cannot be read: {reason}. Download or save it again"
    raise SettingError("source", f"is {location}, which {problem}.")


def _parse(content: bytes, name: str, location: Location) -> Tensors:
    if name.endswith(".safetensors"):
        return _strip_wrappers(safetensors.torch.load(content))
    if name.endswith(".npz"):
        archive = np.lib.npyio.NpzFile(io.BytesIO(content))
        arrays = {key: read_array(archive, key, str(location)) for key in archive}
        # `read_array` turns a scalar, such as a norm's count of batches, into a row.
        return {key: torch.from_numpy(archive[key] if array.size == 1 else array) for key, array in arrays.items()}
    with warnings.catch_warnings(action="ignore"):
        return _strip_wrappers(_find_state_dict(torch.load(io.BytesIO(content), "cpu", weights_only=True), location))


def _find_state_dict(saved: Any, location: Location) -> Tensors:
    """Finds the weights in what a script gave to `torch.save`. Several state dicts are joined under their keys."""

    def is_state_dict(value: Any) -> bool:
        if not isinstance(value, Mapping) or not value:
            return False
        return all(isinstance(item, Tensor) or str(key).endswith("_extra_state") for key, item in value.items())

    if is_state_dict(saved):
        return {str(key): value for key, value in saved.items()}
    parts = {key: value for key, value in saved.items() if is_state_dict(value)} if isinstance(saved, Mapping) else {}
    if not parts:
        raise SettingError("source", f"is {location}, which holds no named tensors. Save model.state_dict().")
    for key in _STATE_DICT_KEYS:
        if key in parts:
            return dict(parts[key])
    if len(parts) == 1:
        return dict(*parts.values())
    return {f"{part}.{key}": value for part, tensors in parts.items() for key, value in tensors.items()}


def _strip_wrappers(tensors: Tensors) -> Tensors:
    """Removes the prefixes that DDP and torch.compile put before every name."""
    for prefix in _WRAPPER_PREFIXES:
        if tensors and all(name.startswith(prefix) for name in tensors):
            return _strip_wrappers({name.removeprefix(prefix): tensor for name, tensor in tensors.items()})
    return tensors
