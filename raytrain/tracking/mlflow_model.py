"""Writes a trained model in MLflow's format, and registers it."""

import importlib.metadata
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data.sequences.schema import ChatSchema
from raytrain.engine.checkpoint.trained import Trained
from raytrain.errors import RaytrainError
from raytrain.exports import serving
from raytrain.exports.predictors import Field, predictor_for
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_client import connect, quiet_mlflow
from raytrain.tracking.mlflow_failures import explain
from raytrain.user_code.importer import user_code_errors

_REQUIREMENTS = (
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


def write_mlflow_model(trained: Trained, folder: Path, classes: list[str] | None = None) -> None:
    """Writes a pyfunc model. raytrain's own source goes with it, so that it predicts as this release does."""
    mlflow = quiet_mlflow()
    with user_code_errors("The task's predict, tried on a row of zeros,"):
        predictor = predictor_for(trained, classes)
    params = [
        mlflow.types.ParamSpec(name, "double" if isinstance(value, float) else "long", value)
        for name, value in predictor.params.items()
    ]
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch, warnings.catch_warnings(action="ignore"):
        signature = mlflow.models.ModelSignature(
            _schema(mlflow.types, predictor.inputs, predictor.tabular_inputs),
            _schema(mlflow.types, predictor.outputs, predictor.tabular_outputs),
            mlflow.types.ParamSchema(params) if params else None,
        )
        files = Path(scratch, "model")
        serving.write_served_files(trained, files, classes)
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
        path = f"models/step-{step:08d}"
        client.log_artifacts(run_id, str(folder), path)
        registry = quiet_mlflow().MlflowClient(address.uri)  # MLFLOW_REGISTRY_URI may name another server.
        try:
            registry.create_registered_model(name)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
                raise
        version = registry.create_model_version(name, f"{client.get_run(run_id).info.artifact_uri}/{path}", run_id)
    except Exception as error:  # Whatever MLflow, its database or its artifact store raises.
        reason = explain(error, "Check the server, MLFLOW_REGISTRY_URI and the name.")
        raise RaytrainError(
            f"The model is written, and cannot be registered from {address}: {reason} "
            "Then run this again with --overwrite."
        ) from None
    return f"models:/{name}/{version.version}"


def _schema(types: Any, fields: list[Field], tabular: bool) -> Any:
    if not tabular:
        return types.Schema(
            [types.TensorSpec(np.dtype(field.dtype), (-1, *field.shape), field.name) for field in fields]
        )
    columns = []
    for field in fields:
        kind = types.DataType[_COLUMN_TYPES.get(field.dtype, field.dtype)]
        for _ in field.shape:
            kind = types.schema.Array(kind)
        columns.append(types.ColSpec(kind, field.name))
    return types.Schema(columns)


def _requirements(trained: Trained) -> list[str]:
    """Pins the packages that raytrain needs, and the installed ones that the user's code imports."""
    packages = importlib.metadata.packages_distributions()
    names = list(_REQUIREMENTS)
    if trained.config.model.package:
        names.append(trained.config.model.package)
    if isinstance(trained.schema, ChatSchema):  # It renders the chat template.
        names.append("transformers")
    if trained.config.model.lora:
        names += ["transformers", "peft"]
    for module in trained.code.imported_names:
        names += [name for name in packages.get(module, []) if name != "raytrain"]
    return [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in dict.fromkeys(names)]
