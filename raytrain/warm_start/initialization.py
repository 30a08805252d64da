"""Builds the files that a new run starts from, as the `init` section asks."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raytrain.config.checking import check_stored
from raytrain.config.section import SettingError
from raytrain.config.settings import Config, differences
from raytrain.data.notes import Note
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.building import architecture_files, locate_setting_errors
from raytrain.engine.checkpoint.frozen import FrozenWeights, frozen_parameters, write_frozen
from raytrain.engine.checkpoint.state import CARRY_FILE, HISTORY_FILES, STREAMS
from raytrain.engine.checkpoint.task_state import TaskState
from raytrain.engine.checkpoint.weights import aliases, load_state, read_state, safetensors_bytes, write_safetensors
from raytrain.engine.checksum import checksum
from raytrain.engine.progress import CONFIG_FILE, STATE_FILE, Health, Progress
from raytrain.engine.step.snapshot import MutableState
from raytrain.models.huggingface import UNTRAINED
from raytrain.models.lora import is_adapter, is_base
from raytrain.nested import Tensors, from_tensors, to_tensors
from raytrain.rng import CPU, reseed
from raytrain.runs.checkpoints import MODEL_FILE, TASK_FILE
from raytrain.runs.frozen import FROZEN_FILE
from raytrain.runs.pieces import TensorIndex
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location
from raytrain.stored_tensors import open_tensors
from raytrain.tasks.chat import ChatTask
from raytrain.tasks.modules import TaskModules
from raytrain.tasks.task import Task
from raytrain.user_code.importer import user_code_errors
from raytrain.warm_start.matching import match_tensors, names_text
from raytrain.warm_start.sources import Weights, open_checkpoint, read_weights
from raytrain.warm_start.vectors import load_embedding

Files = dict[str, bytes]
_STREAM_KEYS = ("data.kind", "data.args", "data.train", "train.batch_size", "train.micro_batch_size", "run.seed")


def initial_files(
    config: Config, task: Task, dataset: Dataset, scratch: Location, note: Note
) -> tuple[Files, Location]:
    """Returns the files that workers start from, and the folder with the frozen weights that those name.

    They hold the weights that the sources supply, or for a fork a whole checkpoint. Tensors lie in `scratch`, and
    their indices stand in for them.
    """
    model = task.model
    if config.model.package and (report := getattr(model, "load_report", None)):
        note(report)
    if isinstance(task, ChatTask) and task.cannot_pack:
        note("This model cannot keep packed rows apart, so they are padded.")
    with locate_setting_errors(config, "init."):
        if config.init.fork:
            return _fork(config, task, dataset, scratch, note)
        chosen = _chosen_weights(config, task, dataset, note)
    return _starting_files(config, task, chosen, scratch), scratch


def _chosen_weights(config: Config, task: Task, dataset: Dataset, note: Note) -> dict[str, Any]:
    model = task.model
    tied = aliases(model)
    chosen: dict[str, Any] = {}
    for source in config.init.sources():
        weights = read_weights(source, config.model.lora, note)
        loaded = match_tensors(source, weights, model, dataset.schema, note, task.needs_weights)
        chosen |= {alias: tensor for name, tensor in loaded.items() for alias in tied[name]}
    new = {name for name in tied.keys() - chosen.keys() if not is_adapter(name)}
    for module in task.needs_weights:
        if any(name.startswith(f"{module}.") for name in new):
            raise SettingError(
                "source", f"must give all of the {module}, which this task does not train. Name a run with it."
            )
    if chosen and new:
        note(f"Left new: {names_text(new, tied)}.")
    if config.init.vectors:
        model.load_state_dict(chosen, strict=False)  # Words without a vector keep their loaded rows.
        name, weight = load_embedding(config.init.vectors, config.init.encoding, model, dataset, note)
        chosen |= dict.fromkeys(tied[name], weight)
    return chosen


def _starting_files(config: Config, task: Task, chosen: dict[str, Any], scratch: Location) -> Files:
    """Stores what is frozen. Where workers could not build the rest as it is here, they get all of that too."""
    modules = TaskModules(task)
    task_state = TaskState(MutableState(modules, CPU), FrozenWeights())
    base = [parameter for parameter in task.model.parameters() if is_base(parameter)]
    has_hook = type(task).before_training is not Task.before_training
    as_built = list(map(checksum, base))
    if base or has_hook:
        load_state(task.model, chosen, strict=False)
        reseed(CPU, config.run.seed, "before training")
        with torch.no_grad(), user_code_errors(config.task.kind):
            task.before_training()
    frozen = write_frozen(modules, scratch, is_as_built=all(map(Tensor.equal, as_built, map(checksum, base))))
    files = {FROZEN_FILE: frozen.record.to_bytes()} if frozen else {}
    if base or has_hook:
        stored = set(map(id, frozen_parameters(modules).values()))
        chosen = {name: item for name, item in task.model.state_dict(keep_vars=True).items() if id(item) not in stored}
        held = task_state.state_dict().get("tensors", {})
        held = {name: tensor for name, tensor in held.items() if id(tensor) not in stored}
        files[TASK_FILE] = _saved(held, scratch / TASK_FILE)
        files |= architecture_files(config, task.model)
    elif config.train.shard_model and config.model.kind == "huggingface":
        files |= architecture_files(config, task.model, {UNTRAINED: True})
    return files | ({MODEL_FILE: _saved(to_tensors(chosen), scratch / MODEL_FILE)} if chosen else {})


def _saved(tensors: Tensors, file: Location) -> bytes:
    with storage_errors("write", file.url):
        write_safetensors(tensors, Path(file.url))
    return TensorIndex.of_file(file).pack()


def _fork(config: Config, task: Task, dataset: Dataset, scratch: Location, note: Note) -> tuple[Files, Location]:
    """Copies another run's checkpoint, less what holds only for that run, its data or its batch size."""
    (source,) = config.init.sources()
    run, checkpoint = open_checkpoint(source, "latest", lambda _: True, note)
    stored = checkpoint.json(CONFIG_FILE)
    if stored["model"].get("lora") != config.model.values()["lora"]:
        raise SettingError("fork", f"needs the model.lora of {run}. Remove init.fork, to start from its weights.")
    if stored["task"]["kind"] != config.task.kind and type(task).before_training is not Task.before_training:
        raise SettingError("fork", f"would skip the start that task {config.task.kind} needs. Remove it.")
    weights = Weights.of_checkpoint(run, checkpoint, False, config.model.lora)
    model = task.model
    if TASK_FILE in checkpoint.files:  # It gives buffers that have grown their shapes.
        tensors = read_state(TASK_FILE, checkpoint.files[TASK_FILE])
        TaskState(MutableState(TaskModules(task), CPU), FrozenWeights()).load_state_dict({"tensors": tensors})
    if different := from_tensors(weights.tensors).keys() ^ model.state_dict().keys():
        raise SettingError(
            "fork",
            f"needs the model of {run}, and this one differs in {names_text(different)}. Remove it, to load what fits.",
        )
    match_tensors(source, weights, model, dataset.schema, lambda _: None)  # Only for its checks.

    files = {
        name: _saved(open_tensors(content), scratch / name) if TensorIndex.unpack(content) else content
        for name, content in checkpoint.files.items()
        if name not in HISTORY_FILES
    }
    progress = Progress.model_validate_json(files[STATE_FILE])
    progress.retire_best()
    progress.earlier_bests = []  # They are the other run's.
    progress.health = Health()
    progress.rollbacks = []
    progress.metrics = {}
    progress.evaluation = "owed" if config.eval.at_start else "none"
    record = run.record()
    is_same_data = record is not None and record.fingerprint == dataset.fingerprint
    if "train" in dataset.streams:  # A stream's fingerprint says little of its samples.
        is_same_data &= not any(key.startswith(_STREAM_KEYS) for key in differences(check_stored(stored, run), config))
    message = f"Forked {weights.name}, with its optimizer state."
    if not is_same_data:
        setattr(progress, STREAMS, None)
        progress.epoch = 0
        progress.batch = 0
        progress.averages = {phase: {**state, "scores": []} for phase, state in progress.averages.items()}
        message += " The data is new, so epochs count from 0."
    if not is_same_data or stored["train"]["batch_size"] != config.train.batch_size:
        files[CARRY_FILE] = safetensors_bytes({})
    note(message)
    return {**files, STATE_FILE: progress.to_bytes()}, run.location
