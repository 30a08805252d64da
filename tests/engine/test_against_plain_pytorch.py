"""The engine against loops that share none of its code: torch's own layers, one whole batch, no slices."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import raytrain
from raytrain.data.batches.base import Position
from raytrain.data.batches.tokens import ShuffledWindows
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.location import Location
from tests.support.ranks import finish_on
from tests.support.runs import LSTM, TRANSFORMER, curve, stored, train
from tests.support.toys import toy

pytestmark = pytest.mark.usefixtures("corpus")
PLAIN = {
    "model.dropout": 0,
    "optimizer.kind": "sgd",
    "optimizer.lr": 2,
    "optimizer.clip": 0.2,
    "data.valid": None,
    "data.valid_fraction": 0,
}


def ids_of(name):
    """Returns a split's token ids, and the id that ends a line."""
    words = {split: Path(f"{split}.txt").read_text().replace("\n", " <eos> ").split() for split in ("train", name)}
    vocabulary = sorted(set(words["train"]), key=lambda word: (-words["train"].count(word), word))
    return torch.tensor([vocabulary.index(word) for word in words[name]]), vocabulary.index("<eos>")


def first_weights(*overrides):
    train(*overrides, "run.dir=start", "train.steps=0")
    return {name: tensor.requires_grad_() for name, tensor in stored(run="start").items()}


def descend(weights, loss):
    """Takes a clipped step of SGD, and returns the gradient's norm."""
    gradients = torch.autograd.grad(loss, list(weights.values()))
    norm = math.sqrt(sum(gradient.square().sum() for gradient in gradients))
    for weight, gradient in zip(weights.values(), gradients, strict=True):
        weight.data -= 2 * min(1, 0.2 / norm) * gradient
    return norm


def recurrent_logits(kind, weights, inputs, state):
    stacked = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}[kind](12, 12, num_layers=2)
    own = {name: weights[f"layers.{name[-1]}.{name[:-1]}0"] for name, _ in stacked.named_parameters()}
    outputs, state = torch.func.functional_call(stacked, own, (weights["embedding.weight"][inputs.T], state))
    state = tuple(part.detach() for part in state) if kind == "lstm" else state.detach()
    return (outputs @ weights["output.weight"].T + weights["output.bias"]).transpose(0, 1), state


def transformer_logits(weights, inputs):
    names = {
        "self_attn.in_proj_weight": "attention_in",
        "self_attn.out_proj.weight": "attention_out",
        "linear1.weight": "mlp_in",
        "linear2.weight": "mlp_out",
        "norm1.weight": "attention_norm",
        "norm2.weight": "mlp_norm",
    }
    layer = nn.TransformerEncoderLayer(12, 2, 48, 0, "gelu", batch_first=True, norm_first=True, bias=False)
    hidden = weights["embedding.weight"][inputs] + weights["positions.weight"][: inputs.shape[1]]
    for block in range(2):
        own = {theirs: weights[f"blocks.{block}.{ours}.weight"] for theirs, ours in names.items()}
        hidden = torch.func.functional_call(
            layer, own, (hidden, nn.Transformer.generate_square_subsequent_mask(inputs.shape[1]))
        )
    return F.layer_norm(hidden, [12], weights["norm.weight"]) @ weights["embedding.weight"].T


@pytest.mark.parametrize(("kind", "workers"), [("lstm", 1), ("lstm", 2), ("gru", 1), ("rnn", 1)])
def test_recurrent_steps_match_with_state_carried_and_zeroed_each_epoch(kind, workers):
    settings = {**PLAIN, "model.kind": kind, "task.window": 60}
    weights = first_weights(settings)
    finish_on(workers, settings, "train.steps=3")
    ids, _ = ids_of("train")
    rows = ids[: len(ids) // 8 * 8].view(8, -1)
    for step, start in enumerate((0, 60, 0), 1):
        if start == 0:
            state = None
        logits, state = recurrent_logits(kind, weights, rows[:, start : start + 60], state)
        targets = rows[:, start + 1 : start + 61]
        loss = F.cross_entropy(logits.transpose(1, 2), targets)
        assert curve("train/loss")[step] == pytest.approx(loss.item(), rel=1e-5)
        assert curve("train/perplexity")[step] == pytest.approx(loss.exp().item(), rel=1e-5)
        assert curve("train/accuracy")[step] == pytest.approx((logits.argmax(2) == targets).float().mean().item())
        assert curve("train/grad_norm")[step] == pytest.approx(descend(weights, loss), rel=1e-4)
    torch.testing.assert_close(stored(), weights)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_tied_transformers_step_matches(workers):
    weights = first_weights(PLAIN, TRANSFORMER)
    del weights["output.weight"]
    finish_on(workers, PLAIN, TRANSFORMER, "train.steps=1")
    split = Dataset.open(Location.of(raytrain.prepare(LSTM, PLAIN)["dir"])).splits["train"]
    columns = ShuffledWindows(split, 8, 6, 0).read(Position(0, 0), 0, 8)
    batch = {name: torch.tensor(rows) for name, rows in columns.items()}
    loss = F.cross_entropy(transformer_logits(weights, batch["inputs"]).transpose(1, 2), batch["targets"])
    assert curve("train/loss")[1] == pytest.approx(loss.item(), rel=1e-5)
    assert curve("train/grad_norm")[1] == pytest.approx(descend(weights, loss), rel=1e-4)
    torch.testing.assert_close(stored(), {**weights, "output.weight": weights["embedding.weight"]})


def test_a_recurrent_evaluation_matches_reading_each_stream_whole():
    train()
    ids, end = ids_of("valid")
    inputs = torch.cat([torch.tensor([end]), ids[:-1]])
    length = len(ids) // 8
    streams = inputs.tensor_split([row * length for row in range(1, 8)])  # The last takes what is left over.
    weights = stored()
    logits = torch.cat([recurrent_logits("lstm", weights, stream[None], None)[0][0] for stream in streams])
    scores = raytrain.eval("run", split="valid", checkpoint="latest")
    assert (scores["count"], scores["loss"]) == (155, pytest.approx(F.cross_entropy(logits, ids).item(), rel=1e-5))
    assert scores["loss"] == curve("valid/loss")[30]


def test_a_transformers_evaluation_matches_reading_each_window():
    train(TRANSFORMER)
    ids, end = ids_of("test")
    windows = torch.cat([torch.tensor([end]), ids[:-1]]).split(6)
    weights = stored()
    logits = torch.cat([transformer_logits(weights, window[None])[0] for window in windows])
    scores = raytrain.eval("run", checkpoint="latest")
    assert (scores["count"], scores["loss"]) == (115, pytest.approx(F.cross_entropy(logits, ids).item(), rel=1e-5))


@pytest.mark.parametrize(("workers", "slice_size", "exact"), [(1, 8, True), (1, 2, True), (2, 2, True), (3, 2, False)])
def test_slices_with_unequal_counts_give_the_whole_batchs_gradient(workers, slice_size, exact):
    settings = {"train.batch_size": 8, "train.micro_batch_size": slice_size, "train.exact": exact}
    config = toy("Uneven", samples=8)
    train(settings, "run.dir=start", "train.steps=0", config=config)
    finish_on(workers, settings, "optimizer.kind=sgd", "optimizer.lr=0.1", "train.steps=2", config=config)
    counts = (torch.arange(8) % 5)[:, None]
    expected = stored(run="start")["rows.weight"] * (1 - 0.1 * 2 * counts / counts.sum()) ** 2
    torch.testing.assert_close(stored()["rows.weight"], expected)
