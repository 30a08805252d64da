"""Each option of a task reaches the task's loss. The other files here check the mathematics behind the options."""

from pathlib import Path

import pytest
import torch

from raytrain.tasks.transforms import color_jitter, crop_and_flip, resized_crop
from tests.support.images import as_floats, image_slice, image_task
from tests.support.own import darkened
from tests.support.runs import train


def cropped_and_flipped(rows, padding, flip):
    return crop_and_flip(rows["image"], padding, flip).movedim(3, 1) / 255


@pytest.mark.parametrize(
    ("settings", "augment"),
    [
        ({}, as_floats),
        ({"crop_padding": 2}, lambda rows: cropped_and_flipped(rows, 2, False)),
        ({"flip": True}, lambda rows: cropped_and_flipped(rows, 0, True)),
        ({"resized_crop": 0.4}, lambda rows: resized_crop(as_floats(rows), 0.4)),
        ({"color_jitter": 0.3}, lambda rows: color_jitter(as_floats(rows), 0.3)),
        (
            {"augmentation": {"kind": "tests.support.own:darkened", "args": {"by": 0.5}}},
            lambda rows: darkened(as_floats(rows), 0.5),
        ),
    ],
    ids=["none", "crop_padding", "flip", "resized_crop", "color_jitter", "own"],
)
def test_the_model_trains_on_augmented_images_and_is_evaluated_on_plain_ones(settings, augment):
    task = image_task("model.kind=softmax", {"task": settings})
    rows = image_slice()
    inputs = []
    task.model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    torch.manual_seed(0)
    task.loss(rows)
    task.evaluate(rows)
    torch.manual_seed(0)
    torch.testing.assert_close(inputs, [augment(rows), as_floats(rows)])


@pytest.mark.parametrize(
    ("loss", "phase", "option", "term"),
    [
        ("wgan_gp", "discriminator", "penalty_weight", "penalty"),
        ("vae_gan", "generator", "reconstruction_weight", "reconstruction"),
        ("vae_gan", "encoder", "kl_weight", "kl"),
    ],
)
def test_a_gans_weight_multiplies_its_term_of_the_loss(loss, phase, option, term):
    def loss_with(weight):
        task = image_task({"task": {"kind": "gan", "loss": loss, option: weight}, "model": {"width": 4, "latent": 3}})
        phases = {phase.name: phase for phase in task.phases()}
        torch.manual_seed(0)
        return phases[phase].loss(image_slice())

    unweighted = loss_with(0)
    added = loss_with(3000).total - unweighted.total
    assert added.item() == pytest.approx(3000 * unweighted.terms[term].item(), rel=1e-3)


@pytest.mark.usefixtures("corpus")
@pytest.mark.parametrize(("tokens", "lengths"), [(0, []), (17, [17])])
def test_an_evaluation_writes_a_sample_of_the_asked_length(tokens, lengths):
    train("data.tokenizer=char", "train.steps=0", "eval.final_splits=[]", {"task.sample_tokens": tokens})
    assert [len(path.read_text()) for path in Path().glob("run/samples/*")] == lengths
