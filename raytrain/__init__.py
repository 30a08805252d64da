"""Distributed training on Ray: kill a run, move it, resize it, and the same model comes out."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrain.errors import InputError, Interrupted, RaytrainError, TrainingError
from raytrain.version import __version__ as __version__

if TYPE_CHECKING:
    from raytrain.api.checking import check
    from raytrain.api.clusters import k8s, submit
    from raytrain.api.evaluating import evaluate
    from raytrain.api.evaluating import evaluate as eval
    from raytrain.api.exporting import export
    from raytrain.api.inference import generate, load_model
    from raytrain.api.language import load_language_model, score
    from raytrain.api.listing import list_runs
    from raytrain.api.logs import logs
    from raytrain.api.predicting import predict
    from raytrain.api.sweeping import sweep
    from raytrain.api.training import prepare, train
    from raytrain.api.watching import status, stop, sync, verify
    from raytrain.runs.status import Status
    from raytrain.tasks.callback import Callback, Event
    from raytrain.tasks.metrics import auroc
    from raytrain.tasks.task import Loss, Phase, Review, Slice, Task

__all__ = [
    "Callback",
    "Event",
    "InputError",
    "Interrupted",
    "Loss",
    "Phase",
    "RaytrainError",
    "Review",
    "Slice",
    "Status",
    "Task",
    "TrainingError",
    "auroc",
    "check",
    "eval",
    "evaluate",
    "export",
    "generate",
    "k8s",
    "list_runs",
    "load_language_model",
    "load_model",
    "logs",
    "predict",
    "prepare",
    "score",
    "status",
    "stop",
    "submit",
    "sweep",
    "sync",
    "train",
    "verify",
]

# Imported on first use, so that `raytrain status` does not wait for torch.
_LAZY_EXPORTS = {
    "api.checking": ("check",),
    "api.clusters": ("k8s", "submit"),
    "api.evaluating": ("evaluate",),
    "api.exporting": ("export",),
    "api.inference": ("generate", "load_model"),
    "api.language": ("load_language_model", "score"),
    "api.listing": ("list_runs",),
    "api.logs": ("logs",),
    "api.sweeping": ("sweep",),
    "tasks.callback": ("Callback", "Event"),
    "api.predicting": ("predict",),
    "api.training": ("prepare", "train"),
    "api.watching": ("status", "stop", "sync", "verify"),
    "runs.status": ("Status",),
    "tasks.metrics": ("auroc",),
    "tasks.task": ("Loss", "Phase", "Review", "Slice", "Task"),
}


def __getattr__(name: str) -> Any:
    name = {"eval": "evaluate", "list": "list_runs"}.get(name, name)
    for module, names in _LAZY_EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"raytrain.{module}"), name)
    raise AttributeError(f"module 'raytrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
