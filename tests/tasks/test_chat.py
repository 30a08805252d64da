"""Training on chats and preferences, beside transformers and PEFT alone."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import raytrain
from raytrain.config.loading import load_config
from raytrain.data.batches.base import Position
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.building import build_batches, build_task
from raytrain.engine.step.transfer import on_device
from raytrain.rng import CPU
from raytrain.storage.location import Location
from raytrain.tasks.task import Slice
from tests.support.finetuning import CHAT, DPO, answer_loss, chat_loss, dialogue, write_files, write_model
from tests.support.ranks import require_same_bits
from tests.support.runs import cli, curve, entries, refusal, train

FULL = "model.lora=false"


@pytest.fixture(autouse=True)
def _files(workspace):
    write_files()


def whole_batch(config, *overrides):
    """The task, and one slice of all its validation rows."""
    file = config["data"]["valid"]
    overrides = [*overrides, {"data.train": file, "data.valid_fraction": 0, "train.batch_size": 10}]
    dataset = Dataset.open(Location.of(raytrain.prepare(config, *overrides)["dir"]))
    settings = load_config(config, overrides)
    task = build_task(settings, dataset.schema, CPU)
    columns = build_batches(settings, task, dataset).read(Position(0, 0), 0, 10)
    return task, Slice(on_device(columns, CPU)), list(map(json.loads, Path(file).read_text().splitlines()))


def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained("tiny")


def gradients(model, loss):
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2", "mamba"])
def test_packed_or_padded_the_loss_and_gradients_are_those_of_each_chat_alone(family, pack):
    plain = write_model(family)
    task, rows, chats = whole_batch(CHAT, FULL, {"data.pack": pack})
    assert len(rows["inputs"]) == (1 if pack and family != "mamba" else 10)
    task.model.eval()
    loss = task.loss(rows)
    totals, counts = zip(*(answer_loss(plain, tokenizer(), row["messages"]) for row in chats), strict=True)
    assert loss.count == sum(counts)
    actual = loss.total, gradients(task.model, loss.total)
    torch.testing.assert_close(actual, (sum(totals), gradients(plain, sum(totals))), rtol=1e-4, atol=1e-4)


def test_a_packed_slice_holds_no_padding_and_nothing_after_a_chats_last_answer():
    write_model()
    _, rows, chats = whole_batch(CHAT)
    lengths = [len(tokenizer().apply_chat_template(row["messages"])["input_ids"]) for row in chats]
    assert rows["inputs"].shape == (1, sum(lengths) - 2 * len(chats))


def test_padding_does_not_count_in_a_balancing_loss():
    write_model("mixtral")
    tasks = [whole_batch(CHAT, FULL, {"data.pack": pack}) for pack in (True, False)]
    packed, padded = (task.loss(rows).terms["auxiliary_loss"] for task, rows, _ in tasks)
    assert [len(rows["inputs"]) for _, rows, _ in tasks] == [1, 10]
    assert packed > 0
    torch.testing.assert_close(packed, padded)


def test_a_model_that_cannot_be_packed_says_so_and_trains(capsys):
    plain = write_model("mamba")
    status = train(FULL, "eval.at_start=true", config=CHAT)
    assert "cannot keep packed rows apart" in capsys.readouterr().err
    assert curve("valid/loss")[0] == pytest.approx(chat_loss(plain), abs=1e-5)
    assert status.metrics["valid/loss"] < curve("valid/loss")[0]


def test_a_chat_run_keeps_its_bits_when_killed_and_resized():
    write_model(dtype=torch.bfloat16)
    options = ["model.lora.dropout=0.1", "train.activation_checkpointing=true", "train.shard_optimizer=true"]
    require_same_bits("train.steps=8", "optimizer.average=moving", *options, config=CHAT, kill_after=5, workers=3)


def test_compiled_rows_are_padded_to_few_widths_and_have_the_same_loss():
    write_model()
    task, rows, _ = whole_batch(CHAT, "train.compile=true")
    eager, packed, _ = whole_batch(CHAT)
    assert rows["inputs"].shape == (10, 64)
    task.model.eval()
    eager.model.eval()
    compiled = torch.compile(task.loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(rows).total, eager.loss(packed).total)


def test_it_learns_to_answer_and_to_stop_and_transformers_writes_the_same():
    import transformers

    write_model()
    train(FULL, "train.steps=80", "eval.every_steps=80", "task.sample_tokens=9", config=CHAT)
    prompt = "the cow is at night"
    assert cli("generate", "run", "--prompt", prompt, "--temperature", "0").stdout == "it moos softly\n"
    brief = [{"role": "system", "content": "Be brief."}, *dialogue(prompt)]
    assert "assistant\nit " in next(entry.text for entry in entries() if entry.kind == "sample")
    raytrain.export("run", "tuned", format="huggingface")
    writer = transformers.pipeline("text-generation", "tuned")
    assert writer(dialogue(prompt), do_sample=False)[0]["generated_text"][-1]["content"] == "it moos softly"
    written = writer(brief, do_sample=False, max_new_tokens=3)[0]["generated_text"][-1]["content"]
    assert raytrain.generate("run", prompt, system="Be brief.", temperature=0, tokens=3) == written
    (scored,) = raytrain.score("run", ["it moos softly"], context=prompt)
    total, count = answer_loss(writer.model, writer.tokenizer, dialogue(prompt, "it moos softly"))
    assert (scored["log_probability"], scored["count"]) == (pytest.approx(-total.item(), abs=1e-4), count)


def plain_dpo(policy, reference, pairs, beta):
    def reward(pair, side):
        chat = dialogue(pair["prompt"], pair[side])
        return beta * (answer_loss(reference, tokenizer(), chat)[0] - answer_loss(policy, tokenizer(), chat)[0])

    return torch.stack([reward(pair, "chosen") - reward(pair, "rejected") for pair in pairs])


@pytest.mark.parametrize("pack", [True, False])
def test_dpos_loss_and_gradients_are_the_papers(pack, monkeypatch):
    monkeypatch.setattr("raytrain.tasks.cross_entropy._MIN_CHUNK_TOKENS", 7)
    monkeypatch.setattr("raytrain.tasks.cross_entropy._CPU_CHUNK_LOGITS", 1)
    reference = write_model()
    task, rows, pairs = whole_batch(DPO, FULL, "task.beta=0.4", {"data.pack": pack})
    with torch.no_grad():
        for parameter in task.model.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    policy = copy.deepcopy(reference)
    policy.load_state_dict(task.model.state_dict())
    margins = plain_dpo(policy, reference, pairs, 0.4)
    expected = -F.logsigmoid(margins).sum()
    loss = task.loss(rows)
    assert (loss.count, loss.terms["reward_accuracy"]) == (10, (margins > 0).sum())
    actual = loss.total, gradients(task.model, loss.total)
    torch.testing.assert_close(actual, (expected, gradients(policy, expected)), rtol=1e-4, atol=1e-4)


def test_dpo_starts_at_ln_2_learns_and_keeps_its_bits_when_killed_and_resized():
    write_model(dtype=torch.bfloat16)
    require_same_bits("model.lora.dropout=0.3", config=DPO, kill_after=5)
    assert curve("train/loss")[1] == pytest.approx(math.log(2), abs=1e-6)
    assert raytrain.evaluate("run")["reward_accuracy"] > 0.8


def test_dpo_follows_its_window_and_its_length_of_samples():
    write_model()
    assert raytrain.prepare(DPO, "task.window=30")["max_length"] == 30
    train("train.steps=1", "task.sample_tokens=0", config=DPO)
    assert not [entry for entry in entries() if entry.kind == "sample"]


@pytest.mark.parametrize("lora", ["model.lora.rank=2", "model.lora.rank=3", FULL])
def test_dpos_reference_is_the_model_that_init_gives_even_once_init_is_removed(lora):
    import transformers

    write_model()
    train("run.dir=sft", config=CHAT)
    train(lora, "init.source=sft", "train.steps=2", "optimizer.schedule=constant", config=DPO)
    assert curve("train/loss")[1] == pytest.approx(math.log(2), abs=1e-6)
    status = train(lora, "train.steps=3", "optimizer.schedule=constant", config=DPO)
    models = []
    for run in ("run", "sft"):
        raytrain.export(run, f"{run}-export", format="huggingface", checkpoint="latest")
        models.append(transformers.AutoModelForCausalLM.from_pretrained(f"{run}-export"))
    pairs = list(map(json.loads, Path("pairs-valid.jsonl").read_text().splitlines()))
    assert status.metrics["valid/reward_margin"] == pytest.approx(
        plain_dpo(*models, pairs, 0.1).mean().item(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (CHAT, ["task.reverse=true"], "task.reverse is for running text"),
        (CHAT, ["model.kind=lstm"], "data.tokenizer must name a Hugging Face model"),
        (CHAT, ["data.chat_template=absent.jinja"], "which is no file"),
        (CHAT, ["task.window=5"], "has no row with an assistant's turn within 5 tokens"),
        (DPO, ["data.train=chats.jsonl"], "chats.jsonl:1: it needs the columns chosen and rejected"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(config, overrides, message):
    write_model()
    assert message in refusal(*overrides, config=config)
