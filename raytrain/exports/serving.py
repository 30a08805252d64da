"""The files of an exported MLflow model, and the loader that MLflow calls on them. Nothing in it is a pickle."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.engine.checkpoint.trained import MODEL_FILES, Trained, rebuilt
from raytrain.engine.checkpoint.weights import AVERAGE_FILE, MODEL_FILE
from raytrain.engine.progress import CONFIG_FILE
from raytrain.exports.answering import answerer_for
from raytrain.exports.tensors import write_safetensors
from raytrain.redaction import redact_settings
from raytrain.runs.code import CODE_FILE, keep_code
from raytrain.storage.location import Location


def write_served_files(trained: Trained, folder: Path) -> None:
    folder.mkdir()
    write_safetensors(trained.task.model.state_dict(), folder / MODEL_FILE)
    for name in trained.files.keys() - {
        MODEL_FILE,
        AVERAGE_FILE,
        CONFIG_FILE,
        *[CODE_FILE] * (not trained.code.sources),
    }:
        (folder / name).write_bytes(trained.files[name])
    # An earlier release stored secret arguments in the clear.
    (folder / CONFIG_FILE).write_text(json.dumps(redact_settings(json.loads(trained.files[CONFIG_FILE])), indent=1))
    keep_code(Location.of(folder), trained.code)


class _Served:
    def __init__(self, folder: str) -> None:
        files = {name: Path(folder, name).read_bytes() for name in MODEL_FILES if Path(folder, name).exists()}
        # Whoever loads an MLflow model runs its code in any case.
        with rebuilt(Location.of(folder), files, [], trust=True) as trained:
            self._answerer = answerer_for(trained)

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        import pandas as pd

        if isinstance(data, pd.DataFrame):
            data = {name: column.tolist() for name, column in data.items()}
        for field in self._answerer.inputs if self._answerer.takes_columns else ():
            if not field.shape and isinstance(data[field.name][0], list):  # MLflow makes a dict of lists into one row.
                data[field.name] = data[field.name][0]
        answers = self._answerer(data if isinstance(data, Mapping) else {None: data}, params or {})
        if self._answerer.gives_columns:
            return pd.DataFrame(answers)
        return np.stack(answers[None]) if None in answers else {name: np.stack(rows) for name, rows in answers.items()}


def _load_pyfunc(folder: str) -> _Served:
    """MLflow looks for this name."""
    return _Served(folder)
