"""Writes a trained model in MLflow's format, and registers it."""

import importlib.metadata
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.engine.checkpoint.trained import Trained
from raytrain.errors import RaytrainError
from raytrain.exports import serving
from raytrain.exports.answering import Field, answerer_for
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_run import connect, quiet_mlflow
from raytrain.user_code.tracebacks import own_faults_explained

_NEEDED = (
    "mlflow",
    "torch",
    "numpy",
    "pandas",
    "pillow",
    "pyarrow",
    "pydantic",
    "ruamel.yaml",
    "safetensors",
    "tokenizers",
    "filelock",
    "fsspec",
    "psutil",
)
_COLUMN_TYPES = {"float64": "double", "int64": "long", "bool": "boolean"}


def write_mlflow_model(trained: Trained, folder: Path) -> None:
    """raytrain's own source goes with it, so that the model answers as this release does."""
    mlflow = quiet_mlflow()
    with own_faults_explained("The task's predict, tried on a row of zeros,"):
        answerer = answerer_for(trained)
    options = [
        mlflow.types.ParamSpec(name, "double" if isinstance(value, float) else "long", value)
        for name, value in answerer.options.items()
    ]
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch, warnings.catch_warnings(action="ignore"):
        signature = mlflow.models.ModelSignature(
            _schema(mlflow.types, answerer.inputs, answerer.takes_columns),
            _schema(mlflow.types, answerer.outputs, answerer.gives_columns),
            mlflow.types.ParamSchema(options) if options else None,
        )
        serving.write_served_files(trained, files := Path(scratch, "model"))
        mlflow.pyfunc.save_model(
            folder,
            loader_module=serving.__name__,
            data_path=str(files),
            code_paths=[str(Path(__file__).parents[1])],
            signature=signature,
            pip_requirements=_requirements(trained),
            metadata={"step": trained.progress.step, "task": trained.config.task.kind},
        )


def register(address: TrackingAddress, run_id: str, folder: Path, name: str, step: int) -> str:
    """Uploads the model to its run, and returns the address of the new version."""
    try:
        client = connect(address)
        client.log_artifacts(run_id, str(folder), place := f"models/step-{step:08d}")
        registry = quiet_mlflow().MlflowClient(address.uri)  # MLflow's own settings say where, or else it is there.
        try:
            registry.create_registered_model(name)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
                raise
        version = registry.create_model_version(name, f"{client.get_run(run_id).info.artifact_uri}/{place}", run_id)
    except Exception as error:  # Whatever MLflow, its database or its artifact store raises.
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise RaytrainError(
            f"The model is written, and cannot be registered from {address}: {reason}. "
            "Check the server, MLFLOW_REGISTRY_URI and the name, and run this again with --overwrite."
        ) from None
    return f"models:/{name}/{version.version}"


def _schema(types: Any, fields: list[Field], as_columns: bool) -> Any:
    if not as_columns:
        return types.Schema([types.TensorSpec(np.dtype(each.dtype), (-1, *each.shape), each.name) for each in fields])
    columns = []
    for each in fields:
        kind = types.DataType[_COLUMN_TYPES.get(each.dtype, each.dtype)]
        for _ in each.shape:
            kind = types.schema.Array(kind)
        columns.append(types.ColSpec(kind, each.name))
    return types.Schema(columns)


def _requirements(trained: Trained) -> list[str]:
    """Ours, and the installed packages that the user's code imports."""
    packages = importlib.metadata.packages_distributions()
    theirs = [name for module in trained.code.imported_names for name in packages.get(module, []) if name != "raytrain"]
    names = dict.fromkeys([*_NEEDED, *["transformers"] * (trained.config.model.kind == "huggingface"), *theirs])
    return [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in names]
