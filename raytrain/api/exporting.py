"""Exports a checkpoint for other programs."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from raytrain.api.watching import tracking_settings
from raytrain.config.parsing import Override
from raytrain.config.section import suggestion
from raytrain.engine.checkpoint.frozen import plain_weights
from raytrain.engine.checkpoint.trained import (
    MODEL_FILES,
    ON_CPU,
    open_trained_files,
    require_average,
    weights_override,
)
from raytrain.engine.checkpoint.weights import write_safetensors
from raytrain.engine.progress import CONFIG_FILE
from raytrain.errors import InputError
from raytrain.exports.adapter import write_adapter
from raytrain.exports.huggingface import write_huggingface
from raytrain.exports.npz import write_npz
from raytrain.runs.checkpoints import AVERAGE_FILE
from raytrain.runs.folder import RunFolder
from raytrain.storage.destination import Destination
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location
from raytrain.tracking import mlflow_model
from raytrain.tracking.mlflow_sync import sync_run
from raytrain.tracking.terminal import Terminal

_FILE_WRITERS = {"safetensors": write_safetensors, "npz": write_npz}
_FOLDER_WRITERS = {
    "huggingface": write_huggingface,
    "adapter": write_adapter,
    "mlflow": mlflow_model.write_mlflow_model,
}


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *overrides: Override,
    format: str | None = None,
    checkpoint: str | int = "best",
    weights: str | None = None,
    register: str | None = None,
    overwrite: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Writes a checkpoint as `safetensors`, `npz`, `huggingface`, `adapter` or `mlflow`. The last three are folders.

    The first three merge a LoRA adapter into its base.
    `register` adds an MLflow model to the registry under that name. Overrides such as "tracking.uri=..." say where.
    """
    folder = RunFolder.open(run)
    target = Location.of(out)
    settings = [ON_CPU, *weights_override(weights)]
    format = _choose_format(format, target, register)
    if format in _FILE_WRITERS and (target.info() or {}).get("type") == "directory":
        target /= f"model.{format}"
    destination = Destination(target, overwrite, is_folder=format in _FOLDER_WRITERS)
    if overrides and not register:
        raise InputError("export takes settings only to say where --register goes, as in tracking.uri=... Remove them.")
    tracking = tracking_settings(folder, overrides) if register else None
    saved = folder.checkpoints.choose(checkpoint, Terminal().warn, MODEL_FILES.__contains__, streams=True)
    require_average(saved.files, weights)
    stored = json.loads(saved.files[CONFIG_FILE])
    if stored["model"]["kind"] == "huggingface":
        _require_other_than_base(target, Location.of(stored["model"]["name"]))
    weights = weights or stored["eval"].get("weights", "averaged")
    if AVERAGE_FILE not in saved.files:
        weights = "raw"
    report = {"path": str(target), "format": format, "step": saved.name.step, "weights": weights}
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        draft = Path(scratch, "export")
        if format in _FILE_WRITERS:
            with storage_errors("write", str(draft)):
                _FILE_WRITERS[format](plain_weights(folder.location, saved.files, weights == "averaged"), draft)
        else:
            opened = open_trained_files(folder.location, saved.files, settings, trust, as_stored=True, defers=True)
            with opened as trained:
                _FOLDER_WRITERS[format](trained, draft)
        destination.publish(draft)
        if register and tracking:
            address, tracking_section = tracking
            run_id = sync_run(address, folder, tracking_section)["mlflow_run_id"]
            report["registered"] = mlflow_model.register(address, run_id, draft, register, saved.name.step)
    return report


def _require_other_than_base(target: Location, base: Location) -> None:
    """Refuses to replace the base model. It may be an earlier export, but the run's settings still name it."""
    if os.path.realpath(target.url) == os.path.realpath(base.url):
        raise InputError(f"{target} is the model that this run started from. Name another folder in --out.")


def _choose_format(given: str | None, target: Location, register: str | None) -> str:
    """Chooses the format from --format, --register and the target's suffix, and refuses them if they disagree."""
    suffix = target.name.rpartition(".")[2].lower() if "." in target.name else None
    implied = suffix if suffix in _FILE_WRITERS else None
    if given:
        format = "huggingface" if given == "hf" else given
    elif register:
        format = "mlflow"
    else:
        format = implied or "safetensors"
    if format not in (*_FILE_WRITERS, *_FOLDER_WRITERS):
        raise InputError(f"--format cannot be {given!r}. {suggestion(format, [*_FILE_WRITERS, *_FOLDER_WRITERS])}")
    if implied not in (None, format) or suffix in ("pt", "pth", "pkl", "onnx"):
        raise InputError(
            f"--out ends in .{suffix}, and the format is {format}. Change one of them; no pickle is written."
        )
    if register and format != "mlflow":
        raise InputError("--register takes an MLflow model. Pass --format mlflow.")
    return format
