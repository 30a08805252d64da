import importlib
import math
import shutil
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain.config.section import SettingError
from raytrain.tasks.task import Slice
from tests.support.pretrained import write_tokenizer
from tests.support.runs import curve, stored, train

FOLDER = Path("model")


@pytest.fixture
def sweep():
    """It imports transformers, which collecting the tests should not wait for."""
    return importlib.import_module("benchmarks.causal_families")


@pytest.mark.parametrize(
    ("family", "notes"),
    [
        ("mamba2", "padded"),  # This and the next two have an infinity in their configs.
        ("falcon_h1", "padded"),
        ("bamba", "auxiliary loss, padded, whole logits"),  # It has a z-loss, and must be told its positions.
        ("mixtral", "auxiliary loss"),
        ("mamba", "padded, one token at a time after a cache"),
        ("openai-gpt", "padded, no cache"),
        ("roberta", "padded, whole logits"),  # Its positions do not count from 0.
        ("pegasus", "padded"),  # Loading unfreezes its position table.
        ("phimoe", "auxiliary loss"),  # Its router is a subclass of nn.Linear, which LoRA must leave alone.
    ],
)
def test_a_family_rebuilds_from_its_stored_config_and_trains_and_reads_as_in_transformers(sweep, family, notes):
    assert sweep.check(family, FOLDER) == ("equal", notes)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"is_causal": False}, "llama model that reads the tokens that it is to predict"),
        ("prophetnet", {}, "has a loss other than"),
        ("xmod", {"default_language": None}, "fails on tokens alone .*language"),
        ("big_bird", {"attention_type": "block_sparse"}, "replaces its own layers"),
    ],
)
def test_a_model_that_next_token_prediction_cannot_train_is_refused_by_name(sweep, family, changes, message):
    sweep.write_family(family, FOLDER, **changes)
    with pytest.raises(raytrain.InputError, match=message):
        sweep.build(FOLDER)


def test_a_config_that_transformers_refuses_is_a_mistake_in_the_settings(sweep):
    sweep.write_family("llama", FOLDER)
    with pytest.raises(SettingError, match="cannot build: .*hidden_size.* Correct model.args"):
        sweep.build(FOLDER, args={"hidden_size": "wide"})


def test_a_head_that_loading_left_untied_is_untied_in_the_rebuilt_model(sweep):
    sweep.write_family("llama", FOLDER)
    first = sweep.build(FOLDER, args={"tie_word_embeddings": True}).model
    assert not first.lm_head.weight.equal(first.model.embed_tokens.weight)
    rebuilt = sweep.build(FOLDER, first.architecture).model
    rebuilt.load_state_dict(first.state_dict())
    torch.testing.assert_close(dict(rebuilt.named_parameters()), dict(first.named_parameters()))


def test_args_and_the_datas_vocabulary_reach_the_text_config_of_a_model_that_also_sees(sweep):
    sweep.write_family("gemma3", FOLDER)
    args = {"attention_dropout": 0.25, "text_config": {"intermediate_size": 24}}
    config = sweep.build(FOLDER, pretrained=False, args=args).model.config.text_config
    assert (config.attention_dropout, config.intermediate_size) == (0.25, 24)
    assert (config.hidden_size, config.vocab_size) == (32, 257)


def test_the_balancing_loss_follows_the_configs_switch_and_leaves_the_models_own_loss_alone(sweep):
    plain = sweep.write_family("mixtral", FOLDER, output_router_logits=False, router_aux_loss_coef=0.5)
    tokens = sweep.text(2, sweep.WINDOW + 1)
    rows = Slice({"inputs": tokens[:, :-1], "targets": tokens[:, 1:]})
    entropy = sweep.plain_step(plain)[0]
    balance = plain(rows["inputs"], output_router_logits=True).aux_loss
    torch.testing.assert_close(sweep.build(FOLDER).loss(rows).total / 24, entropy)
    task = sweep.build(FOLDER, args={"output_router_logits": True})
    loss = task.loss(rows)
    torch.testing.assert_close(loss.terms["auxiliary_loss"] / 24, 0.5 * balance)
    torch.testing.assert_close(task.evaluate(rows).total / 24, entropy)
    torch.testing.assert_close(sweep.plain_step(task.model)[0], entropy + 0.5 * balance)


def test_the_loss_of_a_rebuilt_mixture_of_experts_compiles_once(sweep):
    expected = sweep.plain_step(sweep.write_family("mixtral", FOLDER, num_hidden_layers=1))
    first = sweep.build(FOLDER).model
    task = sweep.build(FOLDER, first.architecture)
    task.model.load_state_dict(first.state_dict())
    task.loss = torch.compile(task.loss, backend="eager", fullgraph=True)
    sweep.check_step(task, expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        sweep.check_step(task, expected)


def test_flops_count_only_the_chosen_experts(sweep):
    sweep.write_family("mixtral", FOLDER)
    attention = 4 * 32 * 32
    router = 4 * 32
    two_experts = 2 * 3 * 32 * 32
    head = 272 * 32
    assert (
        sweep.build(FOLDER).flops() == 6 * (2 * (attention + router + two_experts) + head) + 12 * 2 * 32 * sweep.WINDOW
    )


@pytest.mark.usefixtures("corpus")
def test_a_run_reports_the_balancing_loss_apart_resumes_without_the_folder_and_exports(sweep, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    sweep.write_family("mixtral", FOLDER, vocab_size=300, output_router_logits=False, bos_token_id=0, eos_token_id=0)
    write_tokenizer(FOLDER, Path("train.txt").read_text())
    model = {"model.kind": "huggingface", "model.name": "model", "model.args.output_router_logits": True}
    settings = (model, "eval.max_batches=1", "train.activation_checkpointing=true")
    unbroken = train(*settings, "train.steps=3", "run.dir=unbroken")
    train(*settings, "train.steps=2")
    shutil.rmtree(FOLDER)
    resumed = train(*settings, "train.steps=3")
    assert resumed.weights_sha256 == unbroken.weights_sha256
    entropy = math.log(curve("train/perplexity")[3])
    assert curve("train/auxiliary_loss")[3] > 0
    assert curve("train/loss")[3] == pytest.approx(entropy + curve("train/auxiliary_loss")[3])
    assert resumed.metrics["valid/perplexity"] == pytest.approx(math.exp(resumed.metrics["valid/loss"]))
    raytrain.export("run", "tuned", format="huggingface")
    exported = sweep.transformers.AutoModelForCausalLM.from_pretrained("tuned")
    prompt = torch.tensor([[1, 2]])
    written = exported.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=3, max_new_tokens=3)
    assert written.shape == (1, 5)


@pytest.mark.usefixtures("corpus")
def test_weights_that_a_family_rescales_for_inference_are_saved_as_training_has_them(sweep):
    published = sweep.write_family("rwkv", FOLDER, vocab_size=300, rescale_every=1).state_dict()
    write_tokenizer(FOLDER, Path("train.txt").read_text())
    settings = ({"model.kind": "huggingface", "model.name": "model"}, "eval.max_batches=1")
    train(*settings, "train.steps=0", "run.dir=start")
    torch.testing.assert_close(stored(run="start"), dict(published), rtol=0, atol=0)
    unbroken = train(*settings, "train.steps=2", "run.dir=unbroken")
    train(*settings, "train.steps=1")
    assert train(*settings, "train.steps=2").weights_sha256 == unbroken.weights_sha256
