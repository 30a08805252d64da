"""The files that a new run starts from, as the `init` section asks."""

from collections.abc import Callable

import safetensors.torch
from torch import nn

from raytrain.config.section import SettingError
from raytrain.config.settings import Config
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import SCHEMA_FILE, parse_schema
from raytrain.engine.building import explained
from raytrain.engine.checkpoint.state import CARRY_FILE
from raytrain.engine.checkpoint.weights import MODEL_FILE, Tensors, aliases, stored_weights
from raytrain.engine.distributed.group import host_copy
from raytrain.engine.progress import CONFIG_FILE, STATE_FILE, Progress
from raytrain.warm_start.matching import listed, matched
from raytrain.warm_start.sources import Weights, open_checkpoint, read_weights
from raytrain.warm_start.vectors import embedded

Note = Callable[[str], None]


def initial_files(config: Config, model: nn.Module, dataset: Dataset, note: Note) -> dict[str, bytes]:
    """Some of the weights, or for a fork a whole checkpoint."""
    if origin := getattr(model, "origin", None) if config.model.kind == "huggingface" else None:
        note(origin)
    with explained(config, "init."):
        if config.init.fork:
            return _forked(config, model, dataset, note)
        tied, chosen = aliases(model), Tensors()
        for source in config.init.sources():
            loaded = matched(source, read_weights(source, note), model, dataset.schema, note)
            chosen |= {alias: tensor for name, tensor in loaded.items() for alias in tied[name]}
        if chosen and (new := tied.keys() - chosen.keys()):
            note(f"Left new: {listed(new, tied)}.")
        if config.init.vectors:
            model.load_state_dict(chosen, strict=False)
            vectors = embedded(config.init.vectors, config.init.encoding, model, dataset, note)
            chosen |= {alias: tensor for name, tensor in vectors.items() for alias in tied[name]}
    return {MODEL_FILE: safetensors.torch.save(host_copy(chosen))} if chosen else {}


def _forked(config: Config, model: nn.Module, dataset: Dataset, note: Note) -> dict[str, bytes]:
    (source,) = config.init.sources()
    run, checkpoint = open_checkpoint(source, "latest", lambda _: True, note)
    files, name = dict(checkpoint.files), f"{run} at step {checkpoint.name.step}"
    weights = Weights(name, stored_weights(files, averaged=False), parse_schema(files[SCHEMA_FILE]))
    if different := weights.tensors.keys() ^ model.state_dict().keys():
        raise SettingError(
            "fork",
            f"needs the model of {run}, and this one differs in {listed(different)}. Remove it, to load what fits.",
        )
    matched(source, weights, model, dataset.schema, lambda _: None)
    progress, record = Progress.model_validate_json(files[STATE_FILE]), run.record()
    progress.retire_best()
    progress.earlier_bests = []  # They are the other run's.
    progress.metrics, progress.evaluation = {}, "owed" if config.eval.at_start else "none"
    is_same_data = record is not None and record.fingerprint == dataset.fingerprint
    if not is_same_data:
        progress.epoch = progress.batch = 0
        progress.averages = {phase: {**state, "scores": []} for phase, state in progress.averages.items()}
    if not is_same_data or checkpoint.json(CONFIG_FILE)["train"]["batch_size"] != config.train.batch_size:
        files[CARRY_FILE] = safetensors.torch.save({})
    note(f"Forked {name}, with its optimizer state.{' The data is new, so epochs count from 0.' * (not is_same_data)}")
    return {**files, STATE_FILE: progress.to_bytes()}
