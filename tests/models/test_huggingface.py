import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from torch.nn import functional as F

import raytrain
from raytrain.config.loading import load_config
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.building import build_task
from raytrain.storage.location import Location
from tests.support.images import IMAGES
from tests.support.pretrained import write_image_model, write_language_model
from tests.support.ranks import require_same_bits
from tests.support.runs import LSTM, curve, train

pytestmark = pytest.mark.usefixtures("corpus", "images")
GPT = {"model.kind": "huggingface", "model.name": "tiny-gpt"}
RESNET = {"model.kind": "huggingface", "model.name": "tiny-resnet"}


def test_the_loss_at_step_zero_is_transformers_own():
    model = write_language_model()
    tokenizer = tokenizers.Tokenizer.from_file("tiny-gpt/tokenizer.json")
    ids = torch.tensor([0, *tokenizer.encode(Path("valid.txt").read_text()).ids, 0])
    windows = [ids[None, start : start + 7] for start in range(0, len(ids) - 1, 6)]
    total = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    expected = total / (len(ids) - 1)
    assert train(GPT, "train.epochs=0").metrics["valid/loss"] == pytest.approx(expected, abs=1e-5)


def test_a_language_model_learns_keeps_its_bits_and_needs_only_the_run_folder(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Or it would retry the hub for 20 s.
    write_language_model()
    require_same_bits(GPT, "eval.at_start=true")
    assert curve("valid/loss")[30] < curve("valid/loss")[0] / 2
    shutil.rmtree("tiny-gpt")
    assert train(GPT, "train.steps=31").step == 31
    model = raytrain.load_model("run")
    assert model.lm_head.weight is model.transformer.wte.weight


def test_a_pretrained_model_would_fetch_no_kernels_from_the_hub():
    """transformers does by default, once the model is on a GPU."""
    write_language_model()
    config = load_config(LSTM, [GPT])
    dataset = Dataset.open(Location.of(raytrain.prepare(LSTM, GPT, quiet=True)["dir"]))
    model = build_task(config, dataset.schema, torch.device("cpu")).model
    assert not model.use_kernels


def test_an_image_model_has_its_own_normalisation_and_a_new_head_for_other_classes(capsys):
    original = write_image_model()
    images = torch.rand(2, 3, 8, 8)
    train(RESNET, "train.steps=0", config=IMAGES)
    assert "Left new: network.classifier.1.bias, network.classifier.1.weight." in capsys.readouterr().err
    model = raytrain.load_model("run")
    assert not model.network.classifier[1].weight.equal(original.classifier[1].weight)
    original.classifier = model.network.classifier
    mean, deviation = torch.tensor([[0.1, 0.2, 0.3], [0.5, 0.6, 0.7]])[..., None, None]
    torch.testing.assert_close(
        model(images), original((F.interpolate(images, 16, mode="bilinear") - mean) / deviation).logits
    )


def test_an_image_model_keeps_its_bits_through_unfreezing_and_its_head_for_the_same_classes():
    write_image_model(classes=5)
    frozen = {"optimizer.freeze": {"exclude": "network.classifier", "until_epoch": 1}}
    status = require_same_bits(RESNET, frozen, config=IMAGES, kill_after=5)
    raytrain.export("run", "tuned", format="huggingface", checkpoint="latest")
    again = train(RESNET, "model.name=tuned", "train.steps=0", "run.dir=again", config=IMAGES)
    assert again.weights_sha256 == status.weights_sha256


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.window=13"], "task.window must be at most 12"),
        (["model.args.resid_drop=0"], "Did you mean resid_pdrop"),
        (["model.name=tiny-resnet", "data.tokenizer=tiny-gpt"], "this data needs a causal language model"),
        (["model.name=tiny-resnet"], "has no tokenizer.json"),
    ],
)
def test_a_mistake_is_explained(overrides, message):
    write_language_model()
    write_image_model()
    with pytest.raises(raytrain.InputError, match=message):
        train(GPT, *overrides)
