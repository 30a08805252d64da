"""A sharded run starts, and any run is exported, without a process that holds the whole model."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import raytrain
from raytrain import deferred
from raytrain.engine.memory.hollow import Meter
from raytrain.runs.pieces import PieceReader
from tests.support.finetuning import CHAT, TEXTS, write_model
from tests.support.ranks import call_on
from tests.support.runs import ROTARY, curve, refusal, stored, train

pytestmark = pytest.mark.usefixtures("corpus", "sequences")
UNTRAINED = {"train.shard_model": True, "train.steps": 0, "eval.splits": [], "eval.final_splits": []}
FULL = {"model.lora": False}


@pytest.fixture(autouse=True)
def small_tensors_are_deferred(monkeypatch):
    monkeypatch.setattr(deferred, "SMALLEST", 32)


def write_in_several_files(family="llama", **changes):
    model = write_model(family, **changes)
    Path("tiny/model.safetensors").unlink()
    model.save_pretrained("tiny", max_shard_size=6000)
    assert len(list(Path("tiny").glob("model-*.safetensors"))) > 2
    return model


@pytest.mark.parametrize(("family", "config"), [("llama", CHAT), ("gpt2", CHAT), ("mixtral", CHAT), ("bert", TEXTS)])
def test_a_folder_of_several_files_loads_and_exports_as_transformers_does(family, config):
    write_in_several_files(family, dtype=torch.bfloat16)
    whole = train(UNTRAINED, FULL, "train.shard_model=false", "run.dir=whole", config=config)
    assert train(UNTRAINED, FULL, config=config).weights_sha256 == whole.weights_sha256
    raytrain.export("run", "ours", format="huggingface")
    raytrain.load_model("whole").save_pretrained("theirs")
    ours, theirs = (safetensors.torch.load_file(f"{folder}/model.safetensors") for folder in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert Path("ours/config.json").read_text() == Path("theirs/config.json").read_text()


def bytes_read_of_the_folder():
    deferred.SMALLEST = 32
    counted = []
    fetch = PieceReader._fetch

    def watched(reader, piece, start, stop):
        counted.append((stop - start) * reader.index.folder.endswith("tiny"))
        return fetch(reader, piece, start, stop)

    PieceReader._fetch = watched
    train(UNTRAINED, FULL, "cluster.launcher=torchrun", config=CHAT)
    return sum(counted)


def test_a_rank_reads_only_its_rows_of_a_pretrained_model():
    size = sum(each.nbytes for each in write_in_several_files(hidden_size=48, intermediate_size=96).parameters())
    _, *others = call_on(3, bytes_read_of_the_folder)  # Rank 0 is the driver too, and tries the model.
    assert others == pytest.approx([size / 3] * 2, rel=0.15)


def test_a_folder_that_lacks_a_file_is_refused():
    write_in_several_files()
    file = max(Path("tiny").glob("model-*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1])
    assert "cut short" in refusal(UNTRAINED, FULL, config=CHAT)
    file.unlink()
    assert f"lacks {file.name}" in refusal(UNTRAINED, FULL, config=CHAT)


def test_init_takes_a_folder_of_several_files():
    model = write_in_several_files()
    train(UNTRAINED, FULL, "model.pretrained=false", "init.source=tiny", config=CHAT)
    torch.testing.assert_close(stored(), dict(model.state_dict()), rtol=0, atol=0)


def most_bytes_at_once(call):
    with Meter() as meter:
        call()
    return meter.peak


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("kind", ["llama", "transformer", "huggingface", "adapted"])
def test_an_export_holds_a_few_tensors_at_a_time(kind, is_sharded):
    if kind in ("huggingface", "adapted"):
        write_model(hidden_size=64, intermediate_size=256, num_hidden_layers=12)
        train(UNTRAINED, {"train.shard_model": is_sharded}, FULL if kind == "huggingface" else {}, config=CHAT)
    else:
        model = {"model": {"kind": kind, "hidden": 64, "layers": 12}}
        train(UNTRAINED, {"train.shard_model": is_sharded}, ROTARY if kind == "transformer" else {}, model)
    for format in ("safetensors", "npz", "huggingface"):
        peak = most_bytes_at_once(partial(raytrain.export, "run", format, format=format))
        assert peak < Path("safetensors").stat().st_size / 5, format
    weights = safetensors.torch.load_file("safetensors")
    torch.testing.assert_close({name: torch.from_numpy(array) for name, array in np.load("npz").items()}, weights)


@pytest.mark.parametrize("start", [{}, {"init.source": "source"}, {"init": {"source": "source", "fork": True}}])
def test_the_driver_holds_a_few_tensors_at_a_time(start, monkeypatch):
    settings = [UNTRAINED, {"model": {"kind": "llama", "hidden": 64, "layers": 12}}]
    train(*settings, "train.steps=1", "run.dir=source")
    monkeypatch.setattr("raytrain.engine.worker.run_attempt", lambda *_: None)
    peak = most_bytes_at_once(partial(train, *settings, start, "train.steps=2"))
    assert peak < sum(tensor.nbytes for tensor in stored(run="source").values()) / 5


def test_a_resume_needs_no_pretrained_folder():
    write_model()
    train("train.shard_model=true", FULL, "train.steps=2", "optimizer.schedule={kind: constant}", config=CHAT)
    for file in Path("tiny").glob("*.safetensors"):
        file.unlink()
    train("train.shard_model=true", FULL, "optimizer.schedule={kind: constant}", config=CHAT)
    assert list(curve("train/loss")) == [1, 2, 3, 4, 5, 6]
