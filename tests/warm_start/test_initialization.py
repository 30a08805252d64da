import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import raytrain
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.location import Location
from tests.support.images import IMAGES, coloured
from tests.support.ranks import KillAfter, finish_on, train_on
from tests.support.runs import curve, shared_data, stored, train, write_corpus

pytestmark = pytest.mark.usefixtures("corpus")


@pytest.fixture(scope="module")
def trained_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    write_corpus(folder)
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYTRAIN_CACHE_DIR", str(folder / "cache"))
        settings = ["train.steps=8", "checkpoint.keep_every_steps=4", "optimizer.average.decay=0.9", "run.seed=1"]
        train("run.dir=source", *settings)
    return folder / "source"


@pytest.fixture
def source(trained_source, workspace):
    """Puts a finished run in ./source, and gives its weights."""
    shutil.copytree(trained_source, "source")
    return stored(run="source")


def start(*overrides):
    train("train.steps=0", *overrides, fresh=True)
    return stored()


def same(first, second):
    return {name for name in first if first[name].equal(second[name])}


def test_every_kind_of_source_gives_its_weights_at_step_zero(source):
    torch.save({"epoch": 3, "state_dict": {f"module.{name}": tensor for name, tensor in source.items()}}, "w.pt")
    for name in ("w.safetensors", "w.npz"):
        raytrain.export("source", name, weights="raw")
    for name in ("source", "source/checkpoints/step-00000008-attempt-0001", "w.pt", "w.safetensors", "w.npz"):
        assert same(start(f"init.source={name}"), source) == set(source), name
        assert raytrain.status("run").step == 0
    assert not Path("run/initial").exists()
    averaged = stored("average.safetensors", "source")
    assert same(start("init.source=source", "init.weights=averaged"), averaged) == set(source)
    earlier = raytrain.load_model("source", 4, weights="raw").state_dict()
    assert same(start("init.source=source", "init.checkpoint=4"), earlier) == set(source)


def test_patterns_choose_and_rename_and_later_sources_win(source, capsys):
    safetensors.torch.save_file(
        {"words.weight": source["embedding.weight"] + 1, "spare": torch.ones(1)}, "w.safetensors"
    )
    new = start()
    entries = [
        {"source": "source", "exclude": "layers.1"},
        {"source": "w.safetensors", "rename": {"words": "embedding"}},
    ]
    loaded = start({"init.source": entries})
    assert same(loaded, new) == {name for name in new if name.startswith("layers.1.")}
    assert loaded["embedding.weight"].equal(source["embedding.weight"] + 1)
    report = capsys.readouterr().err
    for line in (
        "at step 8: embedding, layers.0, output.",
        "Skipped, as asked: layers.1.",
        "no such name: spare.",
        "Left new: layers.1.",
    ):
        assert line in report
    assert same(start("init.source=source", "init.include=embedding"), source) == {"embedding.weight"}


def test_a_run_needs_no_source_after_its_start(source):
    unbroken = train("init.source=source", "run.dir=unbroken")
    assert train_on(1, "init.source=source", "checkpoint.every_steps=5", setup=KillAfter(7)) == [None]
    shutil.rmtree("source")
    assert finish_on(2, "init.source=source").weights_sha256 == unbroken.weights_sha256
    with pytest.raises(raytrain.InputError, match="was trained with init.source"):
        train("init.source=other")


def test_a_fork_goes_on_as_its_source_did():
    whole = train("run.dir=source", "checkpoint.keep_every_steps=12", "optimizer.schedule=cosine")
    fork = finish_on(2, "init.source=source", "init.checkpoint=12", "init.fork=true", "optimizer.schedule=cosine")
    assert (fork.weights_sha256, min(curve("train/loss"))) == (whole.weights_sha256, 13)


def test_a_fork_on_new_text_takes_its_tokenizer_and_counts_epochs_anew(source):
    Path("new.txt").write_text("the owl hid away\nthe new cat sat\n" * 60)
    fork = ["init.source=source", "init.fork=true", "data.train=new.txt", "train.epochs=1"]
    with pytest.raises(raytrain.InputError, match=r"has a vocabulary of 13 that differs.*data.tokenizer=source, or"):
        train(*fork)
    status = train(*fork, "data.tokenizer=source")
    assert (status.step, status.epoch) == (8 + 11, 1)
    assert stored("optimizer.safetensors")["main/output.bias/step"] == 19


@pytest.mark.usefixtures("images")
def test_other_classes_are_a_mismatch_even_at_the_same_number():
    train("run.dir=source", "model.kind=convnet", "train.steps=1", config=IMAGES)
    images, labels = coloured(30, 0)
    np.savez("other.npz", images=images, labels=labels)
    again = ["init.source=source", "model.kind=convnet", "data.train=other.npz", "train.steps=0"]
    with pytest.raises(raytrain.InputError, match=r"list of classes of 3 that differs.*'init.exclude=\[output\]'"):
        train(*again, config=IMAGES)
    train(*again, "init.exclude=[output]", config=IMAGES)
    assert same(stored(), stored(run="source")) == {name for name in stored() if not name.startswith("output")}


class Trap:
    """Makes a folder if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.hidden=9"], r"embedding.weight is \(13, 12\) in source at step 8, and \(13, 9\) in this model"),
        (["init.include=embeding"], "init.include has 'embeding', which matches nothing. Did you mean embedding"),
        (["init.rename={absent: x}"], "no name in source at step 8 begins with"),
        (["init.rename={'': inner}"], "none of its tensors has a place"),
        (["model.tied=true"], "which this model ties"),
        (["init.checkpoint=5"], "has no checkpoint 5. Choose best, latest, or a step: 4, 8"),
        (["init.fork=true", "train.steps=8"], "train.steps counts what the forked run has done too"),
        (["init.fork=true", "model.layers=1"], "needs the model of source, and this one differs in layers"),
        (["init.source=trap.pt"], "opening it could run code"),
        (["init.source=cut.safetensors"], "cannot be read"),
        (["init.source=train.txt"], "neither a run nor"),
        (["init.source=absent.pt"], "does not exist"),
    ],
)
def test_a_source_that_does_not_fit_is_explained(source, overrides, message):
    torch.save({"weights": Trap()}, "trap.pt")
    Path("cut.safetensors").write_bytes(safetensors.torch.save(source)[:-9])
    with pytest.raises(raytrain.InputError, match=message):
        train("init.source=source", *overrides)
    assert not {"run", "sprung"} & set(os.listdir())


def test_a_damaged_source_names_the_setting_that_chooses_another_checkpoint(source):
    Path("source/checkpoints/step-00000004-attempt-0001/model.safetensors").write_bytes(b"damaged")
    with pytest.raises(raytrain.InputError, match=r"Choose another with init\.checkpoint"):
        train("init.source=source", "init.checkpoint=4")


def vocabulary():
    return Dataset.open(Location.of(next(Path("prepared").glob("*/schema.json")).parent)).schema.vocabulary


@pytest.mark.parametrize(
    "content", ["cat 1 2\nnew york 9 9\ndog 3 4.5", "\ufeff2 2\r\ncat\t1\t2 \r\n\r\ndog 3 4.5e0 \r\ncat 0 0\r\n"]
)
def test_word_vectors_fill_their_rows_and_stay_frozen_until_an_epoch(content, capsys):
    Path("vectors.txt").write_text(content)
    settings = ["init.vectors=vectors.txt", "model.hidden=2", "optimizer.freeze={include: embedding, until_epoch: 1}"]
    train(*settings, "train.epochs=1")
    rows = [vocabulary().index(word) for word in ("cat", "dog")]
    assert stored()["embedding.weight"][rows].tolist() == [[1, 2], [3, 4.5]]
    words = Path("train.txt").read_text().split()
    share = (words.count("cat") + words.count("dog")) / (len(words) + 243)
    assert f"2 of 13 words (15.4%), which are {share:.1%} of the training text" in capsys.readouterr().err
    train(*settings, "train.steps=26")
    assert stored()["embedding.weight"][rows].tolist() != [[1, 2], [3, 4.5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat 1 2\ndog 3\n", "vectors.txt:2: this line is not a word and 2 numbers"),
        (b"cat 1 2\ndog 0.5 3 4\n", "vectors.txt:2: this line is not a word and 2 numbers"),
        ("cat 1 2\n".encode("utf-16"), "Set init.encoding"),
    ],
)
def test_a_word_vector_that_cannot_be_read_is_not_passed_over(content, message):
    Path("vectors.txt").write_bytes(content)
    with pytest.raises(raytrain.InputError, match=message):
        train("init.vectors=vectors.txt", "model.hidden=2")


def test_gloves_own_file_is_read(capsys):
    file = next(shared_data("glove").glob("*.txt"))
    with pytest.raises(raytrain.InputError, match="are 50 wide at .*:1, and the embedding is 12"):
        train(f"init.vectors={file}")
    weights = start(f"init.vectors={file}", "model.hidden=50")["embedding.weight"]
    expected = next(line.split()[1:] for line in file.read_text("cp1252").splitlines() if line.startswith("here "))
    assert weights[vocabulary().index("here")].tolist() == np.array(expected, np.float32).tolist()
    assert "lines that are not utf-8, from" in capsys.readouterr().err
