"""Builds the files that a new run starts from, as the `init` section asks."""

from typing import Any

import safetensors.torch

from raytrain.config.section import SettingError
from raytrain.config.settings import Config
from raytrain.data.notes import Note
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.building import locate_setting_errors
from raytrain.engine.checkpoint.state import CARRY_FILE
from raytrain.engine.checkpoint.task_state import TASK_FILE, TaskState
from raytrain.engine.checkpoint.weights import MODEL_FILE, aliases
from raytrain.engine.distributed.group import host_copy
from raytrain.engine.progress import CONFIG_FILE, STATE_FILE, Progress
from raytrain.engine.step.snapshot import MutableState
from raytrain.nested import from_tensors, to_tensors
from raytrain.rng import CPU
from raytrain.tasks.modules import TaskModules
from raytrain.tasks.task import Task
from raytrain.warm_start.matching import match_tensors, names_text
from raytrain.warm_start.sources import Weights, open_checkpoint, read_weights
from raytrain.warm_start.vectors import load_embedding


def initial_files(config: Config, task: Task, dataset: Dataset, note: Note) -> dict[str, bytes]:
    """Returns a file with the weights that the sources supply, or for a fork the files of a whole checkpoint."""
    model = task.model
    if config.model.package and (report := getattr(model, "load_report", None)):
        note(report)
    with locate_setting_errors(config, "init."):
        if config.init.fork:
            return _fork(config, task, dataset, note)
        tied = aliases(model)
        chosen: dict[str, Any] = {}
        for source in config.init.sources():
            loaded = match_tensors(source, read_weights(source, note), model, dataset.schema, note)
            chosen |= {alias: tensor for name, tensor in loaded.items() for alias in tied[name]}
        if chosen and (new := tied.keys() - chosen.keys()):
            note(f"Left new: {names_text(new, tied)}.")
        if config.init.vectors:
            model.load_state_dict(chosen, strict=False)  # Words without a vector keep their loaded rows.
            name, weight = load_embedding(config.init.vectors, config.init.encoding, model, dataset, note)
            chosen |= dict.fromkeys(tied[name], weight)
    return {MODEL_FILE: safetensors.torch.save(host_copy(to_tensors(chosen)))} if chosen else {}


def _fork(config: Config, task: Task, dataset: Dataset, note: Note) -> dict[str, bytes]:
    """Copies another run's checkpoint, less what holds only for that run, its data or its batch size."""
    (source,) = config.init.sources()
    run, checkpoint = open_checkpoint(source, "latest", lambda _: True, note)
    weights = Weights.of_checkpoint(run, checkpoint, averaged=False)
    model = task.model
    if TASK_FILE in checkpoint.files:  # It gives buffers that have grown their shapes.
        tensors = safetensors.torch.load(checkpoint.files[TASK_FILE])
        TaskState(MutableState(TaskModules(task), CPU)).load_state_dict({"tensors": tensors})
    if different := from_tensors(weights.tensors).keys() ^ model.state_dict().keys():
        raise SettingError(
            "fork",
            f"needs the model of {run}, and this one differs in {names_text(different)}. Remove it, to load what fits.",
        )
    match_tensors(source, weights, model, dataset.schema, lambda _: None)  # Only for its checks.

    files = dict(checkpoint.files)
    progress = Progress.model_validate_json(files[STATE_FILE])
    progress.retire_best()
    progress.earlier_bests = []  # They are the other run's.
    progress.metrics = {}
    progress.evaluation = "owed" if config.eval.at_start else "none"
    record = run.record()
    is_same_data = record is not None and record.fingerprint == dataset.fingerprint
    message = f"Forked {weights.name}, with its optimizer state."
    if not is_same_data:
        progress.epoch = 0
        progress.batch = 0
        progress.averages = {phase: {**state, "scores": []} for phase, state in progress.averages.items()}
        message += " The data is new, so epochs count from 0."
    if not is_same_data or checkpoint.json(CONFIG_FILE)["train"]["batch_size"] != config.train.batch_size:
        files[CARRY_FILE] = safetensors.torch.save({})
    note(message)
    return {**files, STATE_FILE: progress.to_bytes()}
