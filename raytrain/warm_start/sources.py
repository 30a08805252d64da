"""Reads the tensors of a run or of a file. A .pt file is opened in torch's weights-only mode, which runs no code."""

import io
import pickle
import warnings
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from raytrain.config.environment import supplied
from raytrain.config.init import SourceSettings
from raytrain.config.section import SettingError
from raytrain.data.files.npz_arrays import read_array
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema, parse_schema
from raytrain.engine.checkpoint.weights import AVERAGE_FILE, MODEL_FILE, Tensors, stored_weights
from raytrain.errors import InputError
from raytrain.runs.checkpoints import Checkpoint, CheckpointName
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "weights")
_WRAPPERS = ("module.", "_orig_mod.")


@dataclass(frozen=True)
class Weights:
    name: str
    tensors: Tensors
    schema: Schema | None = None


def read_weights(source: SourceSettings, warn: Callable[[str], None]) -> Weights:
    location = Location.of(supplied(source.source, "init", "source"))
    name = location.name.partition("?")[0].lower()
    if not name.endswith((".safetensors", ".npz", *_TORCH_SUFFIXES)):
        if (file := location / MODEL_FILE).info() and not CheckpointName.parse(location.name):
            return Weights(str(file), _parse(file, MODEL_FILE))
        run, checkpoint = open_checkpoint(source, "best", (MODEL_FILE, AVERAGE_FILE, SCHEMA_FILE).__contains__, warn)
        if source.weights == "averaged" and AVERAGE_FILE not in checkpoint.files:
            problem = f"{run} has no average at step {checkpoint.name.step}"
            raise SettingError("weights", f"cannot be averaged: {problem}. Use raw, or a later init.checkpoint.")
        tensors = stored_weights(checkpoint.files, source.weights == "averaged")
        return Weights(f"{run} at step {checkpoint.name.step}", tensors, parse_schema(checkpoint.files[SCHEMA_FILE]))
    return Weights(str(location), _parse(location, name))


def open_checkpoint(
    source: SourceSettings, usual: str, wanted: Callable[[str], bool], warn: Callable[[str], None]
) -> tuple[RunFolder, Checkpoint]:
    """The source is a run, or one of its checkpoint folders."""
    location = Location.of(supplied(source.source, "init", "source"))
    named = CheckpointName.parse(location.name)
    run = RunFolder(location.parent.parent if named else location)
    if (run.location.is_local and (run.location.info() or {}).get("type") == "file") or run.record() is None:
        raise SettingError(
            "source", f"is {location}, which is neither a run nor a .safetensors, .pt or .npz file. Correct it."
        )
    try:
        which = usual if source.checkpoint is None else source.checkpoint
        return run, run.checkpoints.load(named, wanted) if named else run.checkpoints.choose(which, warn, wanted)
    except InputError as error:
        raise SettingError(
            "source", f"cannot be used. {str(error).replace('--checkpoint', 'init.checkpoint')}"
        ) from None


def _parse(location: Location, name: str) -> Tensors:
    if (content := location.read()) is None:
        raise SettingError("source", f"is {location}, which does not exist. Correct the path.")
    try:
        if name.endswith(".safetensors"):
            return _unwrapped(safetensors.torch.load(content))
        if name.endswith(".npz"):
            return _arrays(np.lib.npyio.NpzFile(io.BytesIO(content)), location)
        with warnings.catch_warnings(action="ignore"):
            return _unwrapped(_state_dict(torch.load(io.BytesIO(content), "cpu", weights_only=True), location))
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
        if isinstance(error, SettingError):
            raise
        reason = str(error).strip().partition(". ")[0][:200] or "it is cut short"
        problem = f"cannot be read: {reason}. Download or save it again"
    raise SettingError("source", f"is {location}, which {problem}.")


def _arrays(archive: np.lib.npyio.NpzFile, location: Location) -> Tensors:
    checked = {key: read_array(archive, key, str(location)) for key in archive}
    # A scalar, such as a norm's count of batches, comes back as a row.
    return {key: torch.from_numpy(archive[key] if each.size == 1 else each) for key, each in checked.items()}


def _state_dict(saved: Any, location: Location) -> Tensors:
    def is_weights(value: Any) -> bool:
        return isinstance(value, Mapping) and bool(value) and all(isinstance(each, Tensor) for each in value.values())

    if is_weights(saved):
        return {str(key): value for key, value in saved.items()}
    inner = {key: value for key, value in saved.items() if is_weights(value)} if isinstance(saved, Mapping) else {}
    if not inner:
        raise SettingError("source", f"is {location}, which holds no named tensors. Save model.state_dict().")
    if chosen := next((key for key in _USUAL_KEYS if key in inner), None) or (len(inner) == 1 and next(iter(inner))):
        return dict(inner[chosen])
    return {f"{part}.{key}": value for part, tensors in inner.items() for key, value in tensors.items()}


def _unwrapped(tensors: Tensors) -> Tensors:
    """Without the prefixes that DDP and torch.compile add."""
    while prefix := next(
        (each for each in _WRAPPERS if tensors and all(name.startswith(each) for name in tensors)), None
    ):
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return tensors
