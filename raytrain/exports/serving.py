"""The files of an exported MLflow model, and the loader that MLflow calls on them. Nothing in it is a pickle."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.engine.checkpoint.task_state import ModelState
from raytrain.engine.checkpoint.trained import MODEL_FILES, Trained, open_trained_files
from raytrain.engine.checkpoint.weights import write_safetensors
from raytrain.engine.progress import CONFIG_FILE
from raytrain.exports.classes import CLASSES_FILE
from raytrain.exports.predictors import predictor_for
from raytrain.redaction import redact_settings
from raytrain.runs.checkpoints import AVERAGE_FILE, MODEL_FILE, TASK_FILE
from raytrain.runs.code import CODE_FILE, store_code
from raytrain.storage.location import Location
from raytrain.stored_tensors import open_tensors


def write_served_files(trained: Trained, folder: Path, classes: list[str] | None) -> None:
    """Writes all that rebuilds the model without the run folder: weights, settings, schema and the user's code."""
    folder.mkdir()
    if classes:
        (folder / CLASSES_FILE).write_text(json.dumps(classes))
    weights = ModelState(trained.task.model, trained.runtime.device, trained.frozen).state_dict()["tensors"]
    write_safetensors(weights, folder / MODEL_FILE)
    if frozen := trained.frozen.file:
        frozen.record.location(Location.of(folder)).upload(frozen.path)
    if TASK_FILE in trained.files:
        write_safetensors(open_tensors(trained.files[TASK_FILE]), folder / TASK_FILE)
    names = trained.files.keys() - {MODEL_FILE, AVERAGE_FILE, TASK_FILE, CONFIG_FILE}
    if not trained.code.sources:
        names.discard(CODE_FILE)
    for name in names:
        (folder / name).write_bytes(trained.files[name])
    # An earlier release stored secret arguments in the clear.
    (folder / CONFIG_FILE).write_text(json.dumps(redact_settings(json.loads(trained.files[CONFIG_FILE])), indent=1))
    store_code(Location.of(folder), trained.code)


class _PyfuncModel:
    """Adapts a Predictor to the DataFrames and arrays of MLflow's pyfunc interface."""

    def __init__(self, folder: str) -> None:
        files = {name: Path(folder, name).read_bytes() for name in MODEL_FILES if Path(folder, name).exists()}
        classes = Path(folder, CLASSES_FILE)
        # Whoever loads an MLflow model runs its code in any case.
        with open_trained_files(Location.of(folder), files, [], trust=True) as trained:
            self._predictor = predictor_for(trained, json.loads(classes.read_bytes()) if classes.exists() else None)

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        import pandas as pd

        if isinstance(data, pd.DataFrame):
            data = {name: column.tolist() for name, column in data.items()}
        elif not isinstance(data, Mapping):
            data = {None: data}
        if self._predictor.tabular_inputs:
            for field in self._predictor.inputs:
                # MLflow makes a dict of lists into one row.
                if not field.shape and isinstance(data[field.name][0], list):
                    data[field.name] = data[field.name][0]
        outputs = self._predictor(data, params or {})
        if self._predictor.tabular_outputs:
            return pd.DataFrame(outputs)
        return np.stack(outputs[None]) if None in outputs else {name: np.stack(rows) for name, rows in outputs.items()}


def _load_pyfunc(folder: str) -> _PyfuncModel:
    """Loads an exported model. MLflow looks for this name in this module."""
    return _PyfuncModel(folder)
