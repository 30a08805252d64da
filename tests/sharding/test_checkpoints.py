"""A sharded run's checkpoints: each rank's own pieces, on any number of workers, through kills and damage."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

import raytrain
from raytrain.engine.checkpoint import part
from raytrain.runs import pieces
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from tests.support.ranks import KillAfter, call_on, die, finish_on, train_on
from tests.support.runs import ROOT, TRANSFORMER, cli, curve, entries, stored, train, warnings

pytestmark = pytest.mark.usefixtures("corpus")
SHARDED = {**TRANSFORMER, "train.shard_model": True, "optimizer.kind": "adamw", "checkpoint.every_steps": 3}
SHARDED |= {"train.micro_batch_size": 2, "eval.every_steps": 8}


def newest(run="run"):
    return Path(run, json.loads(Path(run, "latest.json").read_text())["folder"])


def test_killed_and_resized_at_random_steps_it_ends_with_one_hash(anywhere):
    generator = random.Random(0)
    unbroken = train(SHARDED, "run.dir=unbroken")
    for workers, step in zip((4, 1, 3), sorted(generator.sample(range(4, 29), 3)), strict=True):
        assert train_on(workers, SHARDED, {"run.dir": anywhere}, setup=KillAfter(step)) == [None] * workers
    resumed = finish_on(2, SHARDED, {"run.dir": anywhere})
    assert (resumed.attempts, resumed.weights_sha256) == (4, unbroken.weights_sha256)
    for name in ("train/loss", "train/grad_norm", "valid/loss", "test/loss"):
        assert curve(name, anywhere) == curve(name, "unbroken")


def test_sharding_may_be_switched_at_a_resume():
    settings = [SHARDED, "optimizer.average={kind: moving, decay: 0.5}"]
    train(*settings, "run.dir=whole", "train.shard_model=false", "train.steps=9")
    train(*settings, "train.shard_model=false", "train.steps=3")
    finish_on(2, *settings, "train.steps=6")
    assert json.loads((newest() / "manifest.json").read_text())["format"] == 2
    finish_on(2, *settings, "train.shard_model=false", "train.steps=9")
    assert json.loads((newest() / "manifest.json").read_text())["format"] == 1
    assert "train.shard_model was true and is now false" in warnings()
    for file in ("model.safetensors", "optimizer.safetensors", "average.safetensors"):
        torch.testing.assert_close(stored(file), stored(file, "whole"), rtol=1e-3, atol=1e-4)


def die_before_writing(file, rank):
    write = Location.write

    def watched(location, content):
        if "step-00000006" in location.url and location.name == file:
            die()
        write(location, content)

    Location.write = watched


@pytest.mark.parametrize("file", ["optimizer-00001-00000.safetensors", "part-1.json", "manifest.json"])
def test_a_rank_that_is_killed_in_a_save_leaves_the_last_checkpoint_sound(file):
    results = train_on(2, SHARDED, "train.steps=12", setup=partial(die_before_writing, file))
    (error,) = filter(None, results)
    assert "lost contact with another worker" in str(error)
    report = raytrain.verify("run")
    assert (report["sound"], report["resume_step"], report["checkpoints"][0]["state"]) == (True, 3, "unfinished")
    resumed = train(SHARDED, "train.steps=12")
    assert resumed.weights_sha256 == train(SHARDED, "train.steps=12", "run.dir=unbroken").weights_sha256
    assert not list(Path("run/checkpoints").glob("step-00000006-attempt-0001"))


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "harm", "problem"),
    [
        ("optimizer-00001-00000.safetensors", flip_last_byte, "does not match its checksum"),
        ("model-00001-00000.safetensors", lambda path: path.write_bytes(b""), "does not match its checksum"),
        ("model-00000-00000.safetensors", Path.unlink, "is missing"),
        ("part-1.json", Path.unlink, "is missing"),
    ],
)
def test_damage_sends_all_ranks_to_the_checkpoint_before(file, harm, problem):
    finish_on(2, SHARDED, "train.steps=6")
    harm(newest() / file)
    assert f"damaged: {file} {problem}" in cli("verify", "run").stdout
    if file.startswith("model"):
        with pytest.raises(raytrain.RaytrainError, match=f"{file} {problem}"):
            raytrain.export("run", "out.safetensors", checkpoint=6)
    resumed = finish_on(3, SHARDED, "train.steps=9")
    assert f"{file} {problem}. Using the checkpoint at step 3 instead." in warnings()
    assert resumed.weights_sha256 == train(SHARDED, "train.steps=9", "run.dir=unbroken").weights_sha256


def test_a_run_whose_pieces_are_all_damaged_is_left_as_it_is():
    train(SHARDED, "train.steps=3")
    flip_last_byte(newest() / "model-00000-00000.safetensors")
    with pytest.raises(raytrain.RaytrainError, match="does not match its checksum.\n.* has no sound checkpoint"):
        train(SHARDED, "train.steps=6")
    assert (newest() / "manifest.json").exists()


def bytes_moved(steps):
    """Trains with small pieces and blocks, and counts the bytes of pieces that this rank writes and reads."""
    part.PIECE_BYTES = 100_000
    pieces._BLOCK_BYTES = 1024
    counts = {"write": 0, "read_range": 0}

    def counting(name, method):
        def counted(location, *arguments):
            result = method(location, *arguments)
            if pieces.PIECE_NAME.fullmatch(location.name):
                counts[name] += len(result or arguments[0])
            return result

        return counted

    for name in counts:
        setattr(Location, name, counting(name, getattr(Location, name)))
    wide = {"model.hidden": 192, "model.layers": 1, "eval.splits": [], "eval.final_splits": []}
    train(SHARDED, wide, "cluster.launcher=torchrun", f"train.steps={steps}")
    return counts


def test_each_rank_writes_and_reads_only_its_share():
    written = call_on(4, partial(bytes_moved, 1))
    sizes = [path.stat().st_size for path in newest().glob("*-0*.safetensors")]
    assert max(sizes) <= 100_000
    assert [4 * counts["write"] / sum(sizes) for counts in written] == pytest.approx([1] * 4, rel=0.05)
    read = call_on(3, partial(bytes_moved, 2))
    assert [3 * counts["read_range"] / sum(sizes) for counts in read] == pytest.approx([1] * 3, rel=0.05)


def test_a_piece_is_a_safetensors_file_and_verify_finds_the_hash_of_any_checkpoint():
    finish_on(2, SHARDED, "train.steps=6")
    halves = [safetensors.torch.load_file(path) for path in sorted(newest().glob("model-*"))]
    assert torch.cat([half["embedding.weight"] for half in halves]).equal(stored()["embedding.weight"])
    hashes = {found["step"]: found["weights_sha256"] for found in raytrain.verify("run")["checkpoints"]}
    assert hashes[6] == raytrain.status("run").weights_sha256
    assert hashes[3] == train(SHARDED, "train.steps=3", "run.dir=short").weights_sha256
    train(SHARDED, "train.shard_model=false", "init.source=run", "train.steps=0", "run.dir=whole")
    assert raytrain.status("whole").weights_sha256 == hashes[6]


def test_a_stop_records_the_hash():
    status = train(SHARDED, "train.steps=100000", "train.max_seconds=1")
    assert status.state == "stopped"
    assert status.weights_sha256 == raytrain.verify("run")["checkpoints"][0]["weights_sha256"]


def test_a_fork_goes_on_as_its_source_does():
    finish_on(2, SHARDED, "train.steps=3", "run.dir=source")
    forked = finish_on(3, SHARDED, "train.steps=6", "init={source: source, fork: true}")
    assert forked.weights_sha256 == train(SHARDED, "train.steps=6", "run.dir=source").weights_sha256


def test_every_command_opens_a_sharded_run():
    import mlflow.pyfunc

    finish_on(2, SHARDED, "train.steps=8")
    assert raytrain.eval("run", split="valid")["loss"] == pytest.approx(curve("valid/loss")[8])
    assert raytrain.generate("run", "the", tokens=3).startswith("the ")
    raytrain.export("run", "out.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file("out.safetensors"), stored(), rtol=0, atol=0)
    raytrain.export("run", "served", format="mlflow")
    shutil.rmtree("run")
    assert len(mlflow.pyfunc.load_model("served").predict({"prompt": ["the"]})) == 1


def test_format_2_still_opens_and_resumes():
    shutil.copytree(ROOT / "tests/fixtures/format-2", "old")
    before = raytrain.status("old/run")
    assert raytrain.verify("old/run")["checkpoints"][0]["weights_sha256"] == before.weights_sha256
    assert raytrain.eval("old/run", "data.dir=old/prepared")["loss"] == pytest.approx(before.metrics["test/loss"])
    config = RunFolder.open("old/run").record().config
    resumed = train(
        "run.dir=old/run", "data.dir=old/prepared", "train.steps=4", "cluster.launcher=local", config=config
    )
    assert (before.step, resumed.step, resumed.attempts) == (2, 4, 2)
    assert any("Resuming at step 2" in (entry.text or "") for entry in entries("old/run"))
