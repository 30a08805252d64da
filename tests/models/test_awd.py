import pytest
import torch
from torch import nn

import raytrain
from raytrain.config.loading import load_config
from raytrain.data.text.tokenizers.counted import CharacterTokenizer
from raytrain.engine.building import build_task
from raytrain.models.awd import Qrnn, WeightDroppedLstm
from raytrain.tasks.task import Slice
from tests.support.ranks import require_same_bits
from tests.support.runs import LSTM, curve, entries, stored, train

AWD = {"model.embedding": 8, "task.variable_window": True, "task.activation_penalty": 2, "task.temporal_penalty": 1}
RATES = ("dropout", "input_dropout", "layer_dropout", "embedding_dropout", "weight_drop")
TOKENS = torch.randint(5, (4, 9), generator=torch.Generator().manual_seed(0))


def task_with(kind, **rates):
    config = load_config(LSTM, [{"model.kind": kind}, AWD, {f"model.{name}": rates.get(name, 0) for name in RATES}])
    return build_task(config, CharacterTokenizer("\nabcd"), torch.device("cpu"))


def test_the_lstm_is_torchs_with_a_mask_on_its_recurrent_weights():
    layer = WeightDroppedLstm(3, 5, 0.5)
    plain = nn.LSTM(3, 5, batch_first=True)
    inputs = torch.randn(2, 4, 3)
    torch.manual_seed(1)
    mask = nn.functional.dropout(torch.ones(20, 5), 0.5)
    for ours, theirs, factor in zip(layer.parameters(), plain.parameters(), (1, mask, 1, 1), strict=True):
        theirs.data = ours.data * factor
    torch.manual_seed(1)
    outputs = layer(inputs, None)[0]
    expected = plain(inputs)[0]
    torch.testing.assert_close(outputs, expected)
    outputs.sum().backward()
    expected.sum().backward()
    torch.testing.assert_close(layer.hidden_weight.grad, plain.weight_hh_l0.grad * mask)


def test_the_qrnn_is_a_causal_convolution_with_pooling():
    layer = Qrnn(3, 5, 0, window=2)
    inputs = torch.randn(2, 6, 3)
    kernel = torch.stack(layer.gates.weight.chunk(2, 1)[::-1], 2)
    gates = nn.functional.conv1d(nn.functional.pad(inputs.mT, (1, 0)), kernel, layer.gates.bias)
    cell = 0
    expected = []
    for z, f, o in (gates[..., time].chunk(3, 1) for time in range(6)):
        cell = f.sigmoid() * z.tanh() + (1 - f.sigmoid()) * cell
        expected.append(o.sigmoid() * cell)
    first, state = layer(inputs[:, :2], None)
    torch.testing.assert_close(torch.cat([first, layer(inputs[:, 2:], state)[0]], 1), torch.stack(expected, 1))


@pytest.mark.parametrize("kind", ["awd_lstm", "qrnn"])
@pytest.mark.parametrize("rate", RATES)
def test_each_dropout_is_on_in_training_and_off_in_evaluation(kind, rate):
    model = task_with(kind, **{rate: 0.5}).model
    assert not model(TOKENS)[0].equal(model(TOKENS)[0])
    assert model.eval()(TOKENS)[0].equal(task_with(kind).model(TOKENS)[0])


def test_a_mask_holds_for_a_whole_window_and_a_word_is_dropped_whole():
    model = task_with("awd_lstm", dropout=0.5, embedding_dropout=0.5).model
    seen = []
    model.layers[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    dropped, _, raw = model.with_activations(TOKENS, None)
    assert (dropped / raw).equal((dropped / raw)[:, :1].expand_as(raw))
    factors = [set((seen[0] / model.embedding(TOKENS))[word == TOKENS].flatten().tolist()) for word in range(5)]
    assert all(factor in ({0}, {2}) for factor in factors)
    assert {0} in factors


def test_the_penalties_are_those_of_the_paper_and_stay_out_of_the_perplexity():
    task = task_with("awd_lstm", dropout=0.5)
    rows = Slice({"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:]})
    torch.manual_seed(0)
    loss = task.loss(rows)
    torch.manual_seed(0)
    dropped, _, raw = task.model.with_activations(rows["inputs"], None)
    logits = task.model.output(dropped)
    entropy = nn.functional.cross_entropy(logits.mT, rows["targets"])
    expected = entropy + 2 * dropped.pow(2).mean() + (raw[:, 1:] - raw[:, :-1]).pow(2).mean()
    torch.testing.assert_close(loss.total / loss.count, expected, rtol=1e-6, atol=0)
    assert task.summarize({"loss": 9.0, "cross_entropy": 0.0}, {})["perplexity"] == 1
    assert set(task.evaluate(rows).terms) == {"accuracy"}


@pytest.mark.usefixtures("corpus")
@pytest.mark.parametrize("kind", ["awd_lstm", "qrnn"])
def test_it_ends_with_the_same_bits_when_killed_after_averaging_has_begun(kind):
    settings = {"model.kind": kind, **AWD, "optimizer.average": {"kind": "triggered", "window": 1}}
    require_same_bits(settings, "eval.every_steps=2", "eval.mode=max")
    assert next(entry.step for entry in entries() if "averaged from here" in (entry.text or "")) < 16
    torch.testing.assert_close(stored("average.safetensors"), stored("average.safetensors", "unbroken"), rtol=0, atol=0)


@pytest.mark.usefixtures("corpus")
def test_a_step_is_scaled_by_its_window_and_moves_the_recurrent_weights():
    settings = {"model.kind": "awd_lstm", **AWD, "task.window": 20, "optimizer": {"kind": "sgd", "lr": 1, "clip": None}}
    train(settings, "train.steps=0", "run.dir=first")
    train(settings, "train.steps=1")
    before = raytrain.load_model("first")
    after = raytrain.load_model("run")
    changes = {name: parameter - before.get_parameter(name) for name, parameter in after.named_parameters()}
    window = 20 * torch.nn.utils.get_total_norm(changes.values()).item() / curve("train/grad_norm")[1]
    assert window == pytest.approx(round(window), abs=1e-2)
    assert round(window) != 20
    assert changes["layers.0.hidden_weight"].any()
