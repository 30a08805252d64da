"""Shipping a model."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from raytrain.api.watching import tracking_settings
from raytrain.config.parsing import Override
from raytrain.config.section import suggestion
from raytrain.engine.checkpoint.trained import MODEL_FILES, ON_CPU, rebuilt, require_average, weights_override
from raytrain.engine.checkpoint.weights import AVERAGE_FILE, stored_weights
from raytrain.engine.progress import CONFIG_FILE
from raytrain.errors import InputError
from raytrain.exports.huggingface import write_huggingface
from raytrain.exports.tensors import write_npz, write_safetensors
from raytrain.runs.folder import RunFolder
from raytrain.storage.destination import Destination
from raytrain.storage.filesystems import explained
from raytrain.storage.location import Location
from raytrain.tracking import mlflow_model
from raytrain.tracking.delivery import deliver_all
from raytrain.tracking.terminal import Terminal

_FILES = {"safetensors": write_safetensors, "npz": write_npz}
_FOLDERS = {"huggingface": write_huggingface, "mlflow": mlflow_model.write_mlflow_model}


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
    """Writes a checkpoint as `safetensors`, `npz`, `huggingface` or `mlflow`. The last two are folders.

    `register` adds an MLflow model to the registry under that name. Overrides such as "tracking.uri=..." say where.
    """
    folder, target, chosen = RunFolder.open(run), Location.of(out), weights_override(weights)
    format = _format(format, target, register)
    if format in _FILES and (target.info() or {}).get("type") == "directory":
        target /= f"model.{format}"
    destination = Destination(target, overwrite, is_folder=format in _FOLDERS)
    if overrides and not register:
        raise InputError("export takes settings only to say where --register goes, as in tracking.uri=... Remove them.")
    tracking = tracking_settings(folder, overrides) if register else None
    saved = folder.checkpoints.choose(checkpoint, Terminal().warn, MODEL_FILES.__contains__)
    require_average(saved.files, weights)
    stored = json.loads(saved.files[CONFIG_FILE])
    if stored["model"]["kind"] == "huggingface":
        _require_other_than_base(target, Location.of(stored["model"]["name"]))
    averaged = AVERAGE_FILE in saved.files and (weights or stored["eval"].get("weights", "averaged")) == "averaged"
    report = {
        "path": str(target),
        "format": format,
        "step": saved.name.step,
        "weights": "averaged" if averaged else "raw",
    }
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        draft = Path(scratch, "export")
        if format in _FILES:
            with explained("write", str(draft)):
                _FILES[format](stored_weights(saved.files, averaged), draft)
        else:
            with rebuilt(folder.location, saved.files, [ON_CPU, *chosen], trust) as trained:
                _FOLDERS[format](trained, draft)
        destination.publish(draft)
        if register and tracking:
            run_id = deliver_all(tracking[0], folder, tracking[1])["mlflow_run_id"]
            report["registered"] = mlflow_model.register(tracking[0], run_id, draft, register, saved.name.step)
    return report


def _require_other_than_base(target: Location, base: Location) -> None:
    """It may be an earlier export, and is still what the run's settings name."""
    if os.path.realpath(target.url) == os.path.realpath(base.url):
        raise InputError(f"{target} is the model that this run started from. Name another folder in --out.")


def _format(given: str | None, target: Location, register: str | None) -> str:
    suffix = target.name.rpartition(".")[2].lower() if "." in target.name else None
    named = suffix if suffix in _FILES else None
    format = {"hf": "huggingface"}.get(given or "", given) or ("mlflow" if register else named or "safetensors")
    if format not in (*_FILES, *_FOLDERS):
        raise InputError(f"--format cannot be {given!r}. {suggestion(format, [*_FILES, *_FOLDERS])}")
    if named not in (None, format) or suffix in ("pt", "pth", "pkl", "onnx"):
        raise InputError(
            f"--out ends in .{suffix}, and the format is {format}. Change one of them; no pickle is written."
        )
    if register and format != "mlflow":
        raise InputError("--register takes an MLflow model. Pass --format mlflow.")
    return format
