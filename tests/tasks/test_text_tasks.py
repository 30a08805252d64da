"""Classification, regression and text to text, beside transformers alone."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import raytrain
from raytrain.tasks.metrics import pearson, spearman
from raytrain.tracking.mlflow_client import quiet_mlflow
from tests.support.finetuning import PAIRS, SEQ2SEQ, TEXTS, write_files, write_model
from tests.support.ranks import require_same_bits
from tests.support.runs import cli, refusal, shared_data, stored, train


@pytest.fixture
def valid(workspace):
    write_files()
    return pd.read_csv("texts-valid.csv")


def exported(auto_class, *texts):
    """The run's export as transformers opens it, with its tokenizer's inputs for these texts."""
    import transformers

    raytrain.export("run", "tuned", format="huggingface", checkpoint="latest")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tuned")
    inputs = tokenizer(*map(list, texts), padding=True, return_tensors="pt")
    return getattr(transformers, auto_class).from_pretrained("tuned"), tokenizer, inputs


def served(rows):
    raytrain.export("run", "served", format="mlflow", checkpoint="latest")
    return quiet_mlflow().pyfunc.load_model("served").predict(rows)


def predicted(key, file="texts-valid.csv"):
    return [row[key] for row in raytrain.predict("run", file, checkpoint="latest")]


@pytest.mark.parametrize(("family", "lora"), [("bert", False), ("bert", True), ("qwen3", True), ("gpt2", False)])
def test_a_classifier_agrees_with_its_exports_and_needs_only_the_run_folder(valid, family, lora, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write_model(family)
    status = train({"model.lora": lora}, config=TEXTS)
    shutil.rmtree("tiny")
    model, _, inputs = exported("AutoModelForSequenceClassification", valid.text)
    output = model(**inputs, labels=torch.tensor([model.config.label2id[name] for name in valid.label]))
    assert status.metrics["valid/loss"] == pytest.approx(output.loss.item(), abs=1e-5)
    classes = [model.config.id2label[index] for index in output.logits.argmax(1).tolist()]
    Path("lines.txt").write_text("\n".join(valid.text))
    assert predicted("class") == predicted("class", "lines.txt") == classes
    assert served(valid[["text"]]).probability.tolist() == pytest.approx(predicted("probability"), abs=1e-5)


def test_a_classifier_keeps_its_bits_when_killed_and_resized(valid):
    write_model("bert")
    require_same_bits("train.steps=8", "data.sampling=balanced", config=TEXTS, kill_after=5, workers=3)


def test_a_regression_on_pairs_agrees_with_its_exports_and_with_scipy(valid):
    write_model("bert")
    train(PAIRS, "data.label_column=score", config=TEXTS)
    model, _, inputs = exported("AutoModelForSequenceClassification", valid.text, valid.other)
    assert inputs["token_type_ids"].any()
    values = model(**inputs).logits[:, 0].tolist()
    assert predicted("value") == pytest.approx(values, abs=1e-5)
    assert served(valid[["text", "other"]]).value.tolist() == pytest.approx(values, abs=1e-5)
    scores = json.loads(cli("eval", "run", "--json", "--checkpoint", "latest").stdout)
    assert scores["mse"] == pytest.approx(((valid.score - values) ** 2).mean(), abs=1e-5)
    assert scores["pearson"] == pytest.approx(scipy.stats.pearsonr(values, valid.score)[0], abs=1e-3)
    assert "spearman" in scores


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9))))
def test_the_correlations_are_scipys_with_ties_too(pairs):
    first, second = torch.tensor([(0, 0), (1, 1), *pairs]).T
    assert pearson(first, second) == pytest.approx(scipy.stats.pearsonr(first, second)[0], abs=1e-9)
    assert spearman(first, second) == pytest.approx(scipy.stats.spearmanr(first, second)[0], abs=1e-9)


def test_text_to_text_learns_and_agrees_with_its_exports(valid):
    write_model("t5", dropout_rate=0.0)
    status = train(SEQ2SEQ, "train.steps=60", "eval.every_steps=60", config=TEXTS)
    model, tokenizer, inputs = exported("AutoModelForSeq2SeqLM", valid.text)
    targets = tokenizer(text_target=list(valid.target), padding=True, return_tensors="pt")
    loss = model(**inputs, labels=targets.input_ids.where(targets.attention_mask == 1, -100)).loss
    assert status.metrics["valid/loss"] == pytest.approx(loss.item(), abs=1e-5)
    written = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=20), skip_special_tokens=True)
    assert predicted("text") == served(valid[["text"]]).text.tolist() == written == list(valid.target)
    assert raytrain.generate("run", valid.text[0], temperature=0) == written[0]


def test_text_to_text_with_lora_keeps_its_bits_when_killed_and_resized(valid):
    write_model("t5")
    require_same_bits(SEQ2SEQ, "model.lora.rank=2", config=TEXTS, kill_after=5)


def test_the_sentence_lstm_gives_a_pair_one_value_in_either_order_and_with_any_padding(valid):
    train(PAIRS, "model.kind=sentence_lstm", "model.hidden=5", "model.embedding=3", "model.dropout=0.5", config=TEXTS)
    assert stored()["backwards.weight_ih_l0"].shape == (4 * 5, 3)
    valid[:1].rename(columns={"text": "other", "other": "text"}).to_csv("swapped.csv")
    assert predicted("value", "swapped.csv") == pytest.approx(predicted("value")[:1], abs=1e-5)
    model = raytrain.load_model("run").train()
    ids = torch.ones(2, 9, dtype=torch.int64)
    assert not model.encode(ids, ids).equal(model.encode(ids, ids))


def test_sick_lstm_learns_from_the_published_files_and_word_vectors(capsys):
    files = {"data.train": "finetune/sick-train.tsv.gz", "data.valid": "finetune/sick-trial.tsv.gz"}
    files["init.vectors"] = "glove/glove.6B.50d.first2446.txt"
    here = {"cluster.launcher": "local", "tracking.uri": "none", "train.epochs": 1, "model.hidden": 40}
    status = raytrain.train("sick-lstm", {key: str(shared_data(name)) for key, name in files.items()}, here)
    assert "of the training text" in capsys.readouterr().err
    assert min(status.metrics["valid/pearson"], status.metrics["valid/spearman"]) > 0.55
    assert status.metrics["valid/mse"] < 0.7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([SEQ2SEQ], "a bert model, and this data needs an encoder-decoder"),
        ([SEQ2SEQ, "model.kind=lstm"], "model.kind must be huggingface"),
        (["model.kind=resnet"], "Use huggingface or sentence_lstm"),
        (["task.mixup=0.2"], "task.mixup blends one tensor of floats"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(valid, overrides, message):
    write_model("bert")
    assert message in refusal(*overrides, config=TEXTS)
