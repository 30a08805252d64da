"""Each option of a model shows in the model that a run builds."""

import json
from pathlib import Path

import pytest
import torch

import raytrain
from tests.support.images import IMAGES
from tests.support.pretrained import write_image_model, write_language_model
from tests.support.probes import probe
from tests.support.runs import LSTM, refusal, stored, train

pytestmark = pytest.mark.usefixtures("corpus", "images")
TEXT = {**LSTM, "model": {}}  # Its vocabulary has 13 words.
GAN = {**IMAGES, "task": {"kind": "gan"}}


def build(config, **model):
    """Stores the model's first weights in a run."""
    train({"model": model}, "train.steps=0", "eval.splits=[]", "eval.final_splits=[]", config=config)


# For each kind: a config, the model's options, and the shapes of some tensors. None says that there is no such tensor.
SHAPES = {
    "gru": (TEXT, {"hidden": 5, "layers": 3}, {"layers.2.weight_hh_l0": (15, 5), "layers.3.weight_hh_l0": None}),
    "transformer": (
        TEXT,
        {"hidden": 8, "layers": 3, "context": 9, "bias": True},
        {"positions.weight": (9, 8), "blocks.2.mlp_in.bias": (32,), "blocks.3.mlp_in.bias": None},
    ),
    "llama": (
        TEXT,
        {"hidden": 16, "layers": 3, "heads": 8, "kv_heads": 2, "mlp_hidden": 5},
        {"blocks.2.attention_in.weight": (24, 16), "blocks.2.mlp_in.weight": (10, 16), "blocks.3.mlp_in.weight": None},
    ),
    "awd_lstm": (
        TEXT,
        {"embedding": 5, "hidden": 7, "layers": 2},
        {"layers.0.input_weight": (28, 5), "layers.1.input_weight": (20, 7), "layers.2.input_weight": None},
    ),
    "resnet": (
        IMAGES,
        {"layers": 8, "width": 2},
        {"blocks.2.first.weight": (8, 4, 3, 3), "blocks.3.first.weight": None},
    ),
    "preact_resnet": (IMAGES, {"width": 2}, {"stem.weight": (2, 3, 3, 3), "output.weight": (3, 16)}),
    "wide_resnet": (IMAGES, {"layers": 10, "widen": 1}, {"output.weight": (3, 64), "blocks.3.first.weight": None}),
    "convnet": (IMAGES, {"width": 3, "hidden": 7}, {"second.weight": (6, 3, 4, 4), "output.weight": (3, 7)}),
    "dcgan": (
        GAN,
        {"width": 2, "latent": 5, "conditional": True, "encoder": True, "norm": "spectral"},
        {
            "generator.project.weight": (32, 5),
            "generator.classes.weight": (3, 32),
            "encoder.output.weight": (10, 4),
            "discriminator.output.parametrizations.weight.original": (1, 4),
        },
    ),
}


@pytest.mark.parametrize("kind", SHAPES)
def test_the_options_give_the_tensors_their_shapes(kind):
    config, options, expected = SHAPES[kind]
    build(config, kind=kind, **options)
    shapes = {name: tuple(tensor.shape) for name, tensor in stored().items()}
    assert {name: shapes.get(name) for name in expected} == expected


@pytest.mark.parametrize("kind", ["lstm", "transformer", "llama", "qrnn"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_output_shares_the_embedding_only_if_it_is_tied(kind, tied):
    build(TEXT, kind=kind, hidden=8, layers=1, tied=tied)
    model = raytrain.load_model("run")
    assert (model.output.weight is model.embedding.weight) == tied


@pytest.mark.parametrize(
    ("config", "model", "inputs"),
    [
        (TEXT, {"kind": "lstm", "hidden": 8}, torch.arange(6)[None]),
        (TEXT, {"kind": "transformer", "hidden": 8}, torch.arange(6)[None]),
        (TEXT, {"kind": "llama", "hidden": 8}, torch.arange(6)[None]),
        (IMAGES, {"kind": "wide_resnet", "layers": 10, "widen": 1}, torch.linspace(0, 1, 384).view(2, 3, 8, 8)),
    ],
    ids=["lstm", "transformer", "llama", "wide_resnet"],
)
def test_dropout_is_on_in_training_and_off_in_evaluation(config, model, inputs):
    build(config, **model, dropout=0.5)
    network = raytrain.load_model("run")
    assert network.eval()(inputs)[0].equal(network(inputs)[0])
    assert not network.train()(inputs)[0].equal(network(inputs)[0])


def test_every_first_weight_is_drawn_within_the_range():
    build(TEXT, kind="lstm", hidden=32, init_range=0.01)
    assert all(0.005 < weight.abs().max() <= 0.01 for weight in stored().values())


def test_rotary_positions_have_no_table_and_still_tell_the_order():
    build(TEXT, kind="transformer", hidden=8, heads=2, layers=1, positions="rotary")
    assert "positions.weight" not in stored()
    # Without positions, one layer would give the last token the same logits whatever the order before it.
    logits = raytrain.load_model("run").double()(torch.tensor([[1, 2, 3], [2, 1, 3]]))[:, -1]
    assert (logits[0] - logits[1]).abs().max() > 1e-8


def test_a_llama_has_the_context_and_the_rotary_base_that_it_is_given():
    build(TEXT, kind="llama", hidden=16, context=9, rotary_base=50)
    raytrain.export("run", "out", format="huggingface")
    config = json.loads(Path("out/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_theta"], config["intermediate_size"]) == (9, 50, 64)


@pytest.mark.parametrize(("key", "value", "problem"), [("kv_heads", 3, "a multiple of 3"), ("hidden", 12, "3 wide")])
def test_a_llamas_heads_must_group_and_rotate(key, value, problem):
    assert problem in refusal({"model": {"kind": "llama", key: value}}, config=TEXT)


def test_a_hugging_face_model_takes_changes_to_its_config_and_can_start_afresh():
    original = write_language_model()
    build(
        {**TEXT, "run": {"dir": "run", "seed": 1}},
        kind="huggingface",
        name="tiny-gpt",
        pretrained=False,
        args={"resid_pdrop": 0.25},
    )
    block = raytrain.load_model("run").transformer.h[0]
    assert block.mlp.dropout.p == 0.25
    assert not block.mlp.c_fc.weight.equal(original.transformer.h[0].mlp.c_fc.weight)


def test_a_hugging_face_model_gets_images_of_the_asked_size():
    write_image_model()
    build(IMAGES, kind="huggingface", name="tiny-resnet", size=12)
    model = raytrain.load_model("run")
    shapes = []
    model.network.register_forward_pre_hook(lambda _, arguments: shapes.append(arguments[0].shape))
    model(torch.rand(1, 3, 8, 8))
    assert shapes == [(1, 3, 12, 12)]


def test_a_users_model_gets_its_arguments():
    train("model.args.dropout=0.25", "train.steps=0", config=probe("KnownGradients", "Layers"))
    assert raytrain.load_model("run", trust=True).dropout == 0.25
