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
    Trained,
    open_trained_files,
    require_average,
    weights_override,
)
from raytrain.engine.checkpoint.weights import write_safetensors
from raytrain.engine.progress import CONFIG_FILE
from raytrain.errors import InputError
from raytrain.exports.adapter import write_adapter
from raytrain.exports.classes import class_names, name_classes
from raytrain.exports.huggingface import write_huggingface
from raytrain.exports.npz import write_npz
from raytrain.exports.onnx import write_onnx
from raytrain.runs.checkpoints import AVERAGE_FILE
from raytrain.runs.folder import RunFolder
from raytrain.storage.destination import Destination
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location
from raytrain.tracking import mlflow_model
from raytrain.tracking.mlflow_sync import sync_run
from raytrain.tracking.terminal import Terminal

_FILE_WRITERS = {"safetensors": write_safetensors, "npz": write_npz}
_FOLDER_FORMATS = ("huggingface", "adapter", "mlflow")
_FILE_FORMATS = (*_FILE_WRITERS, "onnx")


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *overrides: Override,
    format: str | None = None,
    checkpoint: str | int = "best",
    weights: str | None = None,
    classes: str | os.PathLike[str] | None = None,
    register: str | None = None,
    overwrite: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Writes a checkpoint as `safetensors`, `npz` or `onnx`, or as a `huggingface`, `adapter` or `mlflow` folder.

    `classes` is a file with a name for each class, or "data" for the data's own, which the model then gives.
    `register` adds an MLflow model to the registry under that name. Overrides such as "tracking.uri=..." say where.
    """
    folder = RunFolder.open(run)
    target = Location.of(out)
    settings = [ON_CPU, *weights_override(weights)]
    format = _choose_format(format, target, register)
    if classes and format not in ("onnx", "mlflow", "huggingface"):
        raise InputError(f"--format {format} has no place for --classes. Choose onnx, mlflow or huggingface.")
    if format in _FILE_FORMATS and (target.info() or {}).get("type") == "directory":
        target /= f"model.{format}"
    destination = Destination(target, overwrite, is_folder=format in _FOLDER_FORMATS)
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
            defers = format != "onnx"
            opened = open_trained_files(folder.location, saved.files, settings, trust, as_stored=True, defers=defers)
            with opened as trained:
                names = class_names(os.fspath(classes), trained.schema) if classes else None
                report |= _write_model(format, trained, draft, names)
        destination.publish(draft)
        if register and tracking:
            address, tracking_section = tracking
            run_id = sync_run(address, folder, tracking_section)["mlflow_run_id"]
            report["registered"] = mlflow_model.register(address, run_id, draft, register, saved.name.step)
    return report


def _write_model(format: str, trained: Trained, draft: Path, classes: list[str] | None) -> dict[str, Any]:
    """Writes a format that needs the model built, and returns what to add to the report."""
    if format == "onnx":
        return write_onnx(trained, draft, classes)
    if format == "mlflow":
        mlflow_model.write_mlflow_model(trained, draft, classes)
    elif format == "adapter":
        write_adapter(trained, draft)
    else:
        write_huggingface(trained, draft)
        if classes:
            name_classes(draft, classes)
    return {}


def _require_other_than_base(target: Location, base: Location) -> None:
    """Refuses to replace the base model. It may be an earlier export, but the run's settings still name it."""
    if os.path.realpath(target.url) == os.path.realpath(base.url):
        raise InputError(f"{target} is the model that this run started from. Name another folder in --out.")


def _choose_format(given: str | None, target: Location, register: str | None) -> str:
    """Chooses the format from --format, --register and the target's suffix, and refuses them if they disagree."""
    suffix = target.name.rpartition(".")[2].lower() if "." in target.name else None
    implied = suffix if suffix in _FILE_FORMATS else None
    if given:
        format = "huggingface" if given == "hf" else given
    elif register:
        format = "mlflow"
    else:
        format = implied or "safetensors"
    if format not in (*_FILE_FORMATS, *_FOLDER_FORMATS):
        raise InputError(f"--format cannot be {given!r}. {suggestion(format, [*_FILE_FORMATS, *_FOLDER_FORMATS])}")
    if implied not in (None, format) or suffix in ("pt", "pth", "pkl"):
        raise InputError(
            f"--out ends in .{suffix}, and the format is {format}. Change one of them; no pickle is written."
        )
    if register and format != "mlflow":
        raise InputError("--register takes an MLflow model. Pass --format mlflow.")
    return format
