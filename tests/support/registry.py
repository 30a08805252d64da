"""A small run for each registered task, with each model that it takes."""

import contextlib
from typing import get_args

import pytest
from pydantic import ValidationError

from raytrain.config.models import ModelSettings
from raytrain.config.section import CUSTOM
from raytrain.config.tasks import TaskSettings
from tests.support.finetuning import DPO, TEXTS
from tests.support.images import IMAGES
from tests.support.runs import LSTM

BASES = {"tokens": {**LSTM, "task": {}, "model": {}}, "images": IMAGES}
for kind, config in (("preferences", DPO), ("texts", TEXTS)):
    BASES[kind] = {**BASES["tokens"], "data": {"kind": kind, **config["data"]}}
BASES["preferences"]["data"] |= {"tokenizer": "tiny"}
# These need a published model or a finished run, and have tests of their own.
NOT_FROM_SCRATCH = {"seq2seq", "gan_encoder"}
# For whichever of these keys a task or a model has: small, and with every source of randomness on.
SMALL = {
    "window": 6,
    "crop_padding": 1,
    "flip": True,
    "attack": {"epsilon": 0.03, "steps": 2},
    "ramp_epochs": 1,
    "repeats": {"discriminator": 2},
    "resized_crop": 0.9,
    "color_jitter": 0.1,
    "hidden": 16,
    "embedding": 12,
    "kv_heads": 2,
    "width": 4,
    "widen": 1,
    "latent": 4,
    **dict.fromkeys(["dropout", "input_dropout", "layer_dropout", "weight_drop"], 0.1),
    "conditional": True,
}


def small(kind, settings):
    values = {"kind": kind, **{key: value for key, value in SMALL.items() if key in settings.model_fields}}
    if "layers" not in settings.model_fields:
        return values
    for layers in range(1, 20):  # The fewest that this model takes.
        with contextlib.suppress(ValidationError):
            settings.model_validate(values | {"layers": layers})
            break
    return values | {"layers": layers}


def combinations():
    for task_kind, task in TaskSettings.kinds().items():
        if task_kind in (CUSTOM, *NOT_FROM_SCRATCH):
            continue
        models = [small(*item) for item in ModelSettings.kinds().items() if item[1].family == task.model_family]
        assert models
        losses = get_args(task.model_fields["loss"].annotation) if "loss" in task.model_fields else ()
        cases = [({}, model) for model in models] + [({"loss": loss}, models[0]) for loss in losses[1:]]
        cases += [({}, model | {"positions": "rotary"}) for model in models if model["kind"] == "transformer"]
        for variant, model in cases:
            data_kind = "texts" if model["kind"] == "sentence_lstm" else task.data_kind
            if data_kind not in (task.data_kind, *task.other_data_kinds) or (data_kind == "texts") != (
                model["kind"] == "sentence_lstm"
            ):
                continue
            if task_kind == "dpo" and (model["kind"] not in ("lstm", "transformer") or "positions" in model):
                continue  # It reads with a model as `lm` does.
            settings = {"task": small(task_kind, task) | variant, "model": model}
            if data_kind == "texts":
                settings["task"] = {"kind": task_kind}  # The other keys are for images.
            if task_kind == "dpo":
                settings["task"] |= {"window": 64, "sample_tokens": 3}
            settings["optimizer.lr"] = 0.03 if task_kind == "lm" else 0.01
            name = "-".join([task_kind, model["kind"], *variant.values(), *filter(None, [model.get("positions")])])
            yield pytest.param(BASES[data_kind], settings, id=name)
