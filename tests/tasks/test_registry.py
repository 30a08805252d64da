"""Every registered task and model is held to the promise. A new one joins these tests by being registered."""

import numpy as np
import pytest
import torch

import raytrain
from raytrain.config.loading import load_config, shipped_configs
from raytrain.config.models import ModelSettings
from raytrain.config.tasks import TaskSettings
from raytrain.data.images.schema import ImageSchema, Shape
from raytrain.data.text.tokenizers.counted import CharacterTokenizer
from raytrain.engine.building import best_metric, build_task
from tests.support.finetuning import ON_USERS_FILES
from tests.support.images import coloured
from tests.support.ranks import KillAfter, finish_on, train_on
from tests.support.registry import combinations
from tests.support.runs import train

NEEDS_TIMM = "imagenet-resnet50"  # tests/vision trains it.


def error_of(run):
    """The validation loss. A task that has no such measure is a generator: its mean image should near the data's."""
    model = raytrain.load_model(run, "latest")
    if not hasattr(model, "generator"):
        return raytrain.status(run).metrics["valid/loss"]
    images, labels = coloured(60, 5)
    made = model(torch.randn(60, model.latent, generator=torch.Generator().manual_seed(0)), torch.tensor(labels))
    return np.abs(made.detach().movedim(1, 3).mean(0).numpy() - images.mean(0) / 255).mean()


def test_every_model_has_a_task():
    families = {task.model_family for task in TaskSettings.kinds().values()}
    assert {model.family for model in ModelSettings.kinds().values()} <= families


@pytest.mark.usefixtures("corpus", "images", "sequences")
@pytest.mark.parametrize(("config", "settings"), list(combinations()))
def test_it_learns_and_ends_with_the_same_bits_when_killed_and_resumed_on_two_workers(config, settings):
    settings = {**settings, "train.steps": 9, "checkpoint.every_steps": 4, "eval.every_steps": 99}
    unbroken = train(settings, "run.dir=unbroken", config=config)
    assert train_on(1, settings, config=config, setup=KillAfter(5)) == [None]
    resumed = finish_on(2, settings, config=config)
    assert (resumed.attempts, resumed.weights_sha256) == (2, unbroken.weights_sha256)
    assert resumed.metrics["valid/loss"] == unbroken.metrics["valid/loss"]
    train(settings, "run.dir=untrained", "train.steps=0", config=config)
    train(settings, "train.steps=28", "checkpoint.every_steps=null", config=config)
    assert error_of("run") < 0.8 * error_of("untrained")


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name not in (*ON_USERS_FILES, NEEDS_TIMM)])
def test_every_shipped_config_builds(name):
    config = load_config(name, [{"model.layers": 2}] if name.startswith(("gpt2", "awd", "llama")) else [])
    images = ImageSchema(Shape(32, 32, 3), list("abcdefghij"), [1] * 10, [0.5] * 3, [0.25] * 3)
    task = build_task(
        config, images if config.data.kind == "images" else CharacterTokenizer("\nab"), torch.device("cpu")
    )
    updated = {id(parameter) for phase in task.phases() for parameter in phase.module.parameters()}
    assert updated == {id(parameter) for parameter in task.model.parameters() if parameter.requires_grad}
    metric = best_metric(config, task)
    first = {"lm": "loss", "classifier": "accuracy", "adversarial": "robust_accuracy", "gan_encoder": "reconstruction"}
    assert (metric and metric[0]) == first.get(config.task.kind)
