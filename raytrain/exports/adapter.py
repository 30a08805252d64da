"""Writes a LoRA adapter as a folder that PEFT opens."""

import os
from pathlib import Path
from typing import Any

from raytrain.config.models import HuggingFaceSettings, LoraSettings
from raytrain.data.files.downloads import name_and_revision
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.text.tokenizers.base import tokenizer_of
from raytrain.engine.checkpoint.trained import Trained
from raytrain.engine.checkpoint.weights import aliases, write_safetensors
from raytrain.errors import InputError
from raytrain.exports.huggingface import is_peft_model, write_preprocessing
from raytrain.models.lora import ADAPTER, adapted_layers, is_adapter, peft_config, trained_in_full
from raytrain.tasks.huggingface import is_huggingface

_MERGE = "Export the merged model, with --format huggingface or safetensors."


def write_adapter(trained: Trained, folder: Path) -> None:
    settings = trained.config.model
    model: Any = trained.task.model
    folder.mkdir()
    if is_peft_model(model):
        model.save_pretrained(folder, save_embedding_layers=False)
    elif settings.lora is None:
        raise InputError("This run has no adapter, as it was trained without model.lora. Choose another --format.")
    else:
        _require_published_base(trained)
        _write(trained, settings.lora, folder)
    if is_huggingface(getattr(model, "network", model)):
        write_preprocessing(trained, folder)


def _require_published_base(trained: Trained) -> None:
    """Refuses an adapter that would compute something else on the base that its config names."""
    settings = trained.config.model
    assert trained.frozen.file
    record = trained.frozen.file.record
    if record.prefix:
        raise InputError(f"The task has wrapped this model, so its adapter would not be all of it. {_MERGE}")
    state = trained.task.model.state_dict(keep_vars=True)
    has_moved = any(item in trained.frozen for item in trained.frozen.without_unchanged(state).values())
    is_published = record.is_as_built and getattr(settings, "pretrained", True) is not False
    if has_moved or (settings.package and not is_published):
        raise InputError(f"The base of this adapter is no longer {settings.base() or 'as it began'}. {_MERGE}")


def _write(trained: Trained, lora: LoraSettings, folder: Path) -> None:
    model: Any = trained.task.model
    prefix = "network." if trained.config.model.package and hasattr(model, "network") else ""
    full = trained_in_full(model, lora)
    weights = {
        f"base_model.model.{name.removeprefix(prefix).replace(f'.{ADAPTER}.weight', '.weight')}": tensor
        for name, tensor in model.state_dict().items()
        if is_adapter(name) or name.startswith(tuple(f"{module}." for module in full))
    }
    tied = [names for name, names in aliases(model).items() if name.rpartition(".")[0] in full]
    if any(len(names) > 1 for names in tied):
        raise InputError(f"model.lora.trainable has a tied tensor, which PEFT would untie. {_MERGE}")
    write_safetensors(weights, folder / "adapter_model.safetensors")
    layers = adapted_layers(model)
    peft_config(
        lora,
        _shortest([name.removeprefix(prefix) for name in layers], model.network if prefix else model),
        modules_to_save=[name.removeprefix(prefix) for name in full] or None,
        fan_in_fan_out=all(layer.fan_in_fan_out for layer in layers.values()),
        inference_mode=True,
        **_origin(trained),
    ).save_pretrained(folder)


def _shortest(targets: list[str], model: Any) -> list[str]:
    """Names the layers by their last parts, as serving engines expect, if that takes in no other module."""
    ends = {name.rpartition(".")[2] for name in targets}
    matched = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in ends}
    return sorted(ends) if matched == set(targets) else targets


def _origin(trained: Trained) -> dict[str, Any]:
    """Tells PEFT which model the adapter is for, so that it can load both."""
    settings = trained.config.model
    schema = trained.schema
    if not isinstance(settings, HuggingFaceSettings):
        return {}
    name, revision = name_and_revision(settings.name)
    task_type = "CAUSAL_LM" if tokenizer_of(schema) else None
    if isinstance(schema, TextsSchema):
        task_type = "SEQ_2_SEQ_LM" if schema.answers == "texts" else "SEQ_CLS"
    path = os.path.abspath(name) if os.path.isdir(name) else name
    return {"base_model_name_or_path": path, "revision": revision, "task_type": task_type}
