"""Checkpoints survive kills, damage, a full disk and a stale attempt, and those of format 1 still open."""

import errno
import json
import pickle
import shutil
import threading
from pathlib import Path

import pytest

import raytrain
from raytrain.engine.loop import Loop
from raytrain.errors import SupersededError
from raytrain.runs.checkpoints import Checkpoints
from raytrain.runs.folder import RunFolder
from raytrain.runs.saving import CheckpointWriter
from raytrain.storage import location
from raytrain.storage.location import Location
from tests.support.ranks import die, finish_on, train_on
from tests.support.runs import ROOT, saved_steps, snapshot, train, warnings

pytestmark = pytest.mark.usefixtures("corpus")
SHORT = {"train.steps": 12, "checkpoint.every_steps": 4}
TENSOR_FILES = [f"{name}.safetensors" for name in ("carry", "metrics", "model", "optimizer")]
FILES = [*TENSOR_FILES, "state.json", "config.json", "schema.json", "manifest.json"]


def newest_folder():
    return max(Path("run/checkpoints").iterdir())


class KillAfterWriting:
    """Kills the worker once it has written this file of the save at step 8."""

    def __init__(self, file):
        self.file = file

    def __call__(self, rank):
        original = Location.write

        def write(place, content):
            original(place, content)
            if place.name == self.file and ("step-00000008" in place.url or b"step-00000008" in content):
                die()

        Location.write = write


@pytest.mark.parametrize("file", [*FILES, "latest.json"])
def test_a_kill_after_any_file_of_a_save_loses_nothing(file):
    assert train_on(1, SHORT, setup=KillAfterWriting(file)) == [None]
    committed = file in ("manifest.json", "latest.json")
    assert raytrain.status("run").checkpoint_step == (8 if committed else 4)
    assert train(SHORT).weights_sha256 == train(SHORT, "run.dir=unbroken").weights_sha256
    assert ("its save did not finish. Using the checkpoint at step 4" in warnings()) != committed
    assert saved_steps() == [8, 12]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("damage", "file"),
    [
        *((flip_a_byte, file) for file in FILES),
        (truncate, "model.safetensors"),
        (truncate, "manifest.json"),
        (Path.unlink, "optimizer.safetensors"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(damage, file):
    expected = train(SHORT).weights_sha256
    damage(newest_folder() / file)
    assert train(SHORT).weights_sha256 == expected
    assert file in warnings()
    assert "Using the checkpoint at step 8" in warnings()
    assert saved_steps() == [8, 12]


def test_damage_is_named_with_advice_only_where_no_other_checkpoint_is_used():
    train(SHORT)
    folder = newest_folder()
    truncate(folder / "manifest.json")
    assert raytrain.verify("run")["checkpoints"][0]["problem"] == "manifest.json is damaged."
    checkpoints = RunFolder.open("run").checkpoints
    said = []
    checkpoints.load_latest(said.append)
    assert said == [f"{folder}/manifest.json is damaged. Using the checkpoint at step 8 instead."]
    with pytest.raises(raytrain.InputError) as caught:
        checkpoints.load(checkpoints.folders()[0])
    from_a_worker = pickle.loads(pickle.dumps(caught.value))
    assert str(from_a_worker) == f"{folder}/manifest.json is damaged. Restore it from a copy."


def test_a_save_that_finishes_while_it_is_verified_is_not_called_damaged(monkeypatch):
    train(SHORT)
    manifest = newest_folder() / "manifest.json"
    content = manifest.read_bytes()
    manifest.unlink()
    read_manifest = Checkpoints.manifest

    def commit_after_the_read(checkpoints, name):
        found = read_manifest(checkpoints, name)
        manifest.write_bytes(content)
        return found

    monkeypatch.setattr(Checkpoints, "manifest", commit_after_the_read)
    report = raytrain.verify("run")
    assert [checkpoint["state"] for checkpoint in report["checkpoints"]] == ["unfinished", "sound"]


@pytest.mark.parametrize("damage", [lambda folder: truncate(folder / "model.safetensors"), shutil.rmtree])
def test_a_run_with_no_sound_checkpoint_never_starts_from_zero_unasked(damage):
    train(SHORT)
    for folder in Path("run/checkpoints").iterdir():
        damage(folder)
    before = snapshot()
    with pytest.raises(raytrain.InputError, match="no sound checkpoint.*--fresh"):
        train(SHORT)
    assert snapshot() == before


@pytest.mark.parametrize("pointer", ["", '{"folder": "checkpoints/absent", "step": 99, "epoch": 0, "batch": 0}'])
def test_a_wrong_pointer_misleads_nothing_and_is_repaired(pointer):
    train(SHORT)
    Path("run/latest.json").write_text(pointer)
    assert raytrain.status("run").checkpoint_step == 12
    train(SHORT, "train.steps=13")
    assert json.loads(Path("run/latest.json").read_text())["step"] == 13


def test_the_newest_are_kept_with_the_milestones(anywhere):
    train(f"run.dir={anywhere}", "checkpoint.every_steps=2", "checkpoint.keep=3", "checkpoint.keep_every_steps=9")
    assert saved_steps(anywhere) == [9, 18, 25, 27, 28, 30]
    train(f"run.dir={anywhere}", "train.steps=50", "checkpoint.keep=1")
    assert saved_steps(anywhere) == [9, 18, 27, 50]


def test_saves_follow_epochs_and_the_clock():
    train("train.steps=55", "checkpoint.every_epochs=1", "checkpoint.keep=9", "eval.every_steps=99")
    assert saved_steps() == [25, 50, 55]
    train("train.steps=58", "checkpoint.every_seconds=1e-9", "checkpoint.keep=4", "eval.every_steps=99")
    assert saved_steps() == [55, 56, 57, 58]


def test_training_goes_on_during_a_save_without_changing_what_is_saved(monkeypatch):
    expected = train("run.dir=four", "train.steps=4").weights_sha256
    moved_on = threading.Event()
    step = Loop.step
    commit = CheckpointWriter.commit

    def step_and_tell(loop):
        step(loop)
        if loop.progress.step == 7:
            moved_on.set()

    def commit_late(*arguments):
        assert moved_on.wait(60)
        commit(*arguments)

    monkeypatch.setattr(Loop, "step", step_and_tell)
    monkeypatch.setattr(CheckpointWriter, "commit", commit_late)
    train(SHORT, "checkpoint.keep=9")
    manifests = {name.step: manifest for name, manifest in RunFolder.open("run").checkpoints.committed()}
    assert manifests[4].weights_sha256 == expected


def test_a_full_disk_is_named_and_the_last_checkpoint_holds(monkeypatch):
    original = location.atomic_write

    def atomic_write(path, **options):
        if "step-00000008" in str(path) and path.name == "model.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(path, **options)

    monkeypatch.setattr(location, "atomic_write", atomic_write)
    with pytest.raises(raytrain.TrainingError, match="No space left on device. Free some space"):
        train(SHORT)
    status = raytrain.status("run")
    assert (status.state, status.checkpoint_step) == ("failed", 4)


def test_an_old_attempt_that_wakes_moves_no_pointer_and_deletes_nothing(monkeypatch):
    step = Loop.step
    after_the_newer = {}

    def pause_for_a_newer_attempt(loop):
        if loop.progress.step == 6:
            loop.recorder.writer.wait()
            finish_on(1, SHORT)
            after_the_newer.update(snapshot("run/checkpoints"), pointer=Path("run/latest.json").read_text())
        step(loop)

    monkeypatch.setattr(Loop, "step", pause_for_a_newer_attempt)
    with pytest.raises(raytrain.TrainingError, match="A newer attempt has taken over") as caught:
        train(SHORT)
    assert isinstance(caught.value.__cause__, SupersededError)
    assert {**snapshot("run/checkpoints"), "pointer": Path("run/latest.json").read_text()} == after_the_newer
    assert raytrain.status("run").state == "finished"


def test_a_run_moves_from_disk_to_s3_and_resumes_there(bucket):
    train("train.steps=12")
    for file in Location.of("run").files():
        (Location.of(bucket) / "moved" / file.url.partition("/run/")[2]).write(file.read())
    shutil.rmtree("prepared")
    assert train(f"run.dir={bucket}/moved").weights_sha256 == train("run.dir=unbroken").weights_sha256
    assert Location.of(bucket).names() == ["moved", "prepared"]


def test_a_newer_format_is_refused_and_not_taken_for_damage():
    train(SHORT)
    Path("run/run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(raytrain.InputError, match="has format 2.*Upgrade raytrain"):
        train(SHORT)


def test_images_of_format_1_open_and_resume():
    shutil.copytree(ROOT / "tests/fixtures/format-1", "old")
    expected = raytrain.status("old/images").metrics["valid/loss"]
    assert raytrain.eval("old/images", "data.dir=old/prepared")["loss"] == pytest.approx(expected)
    config = json.loads(Path("old/images/run.json").read_text())["config"]
    assert train("run.dir=old/images", "data.dir=old/prepared", "train.steps=5", config=config).attempts == 2


def test_format_1_opens_and_resumes():
    shutil.copytree(ROOT / "tests/fixtures/format-1", "old")
    status = raytrain.status("old/run")
    assert (status.state, status.step, status.best_step) == ("finished", 3, 3)
    assert raytrain.eval("old/run", "data.dir=old/prepared")["loss"] == pytest.approx(status.metrics["test/loss"])
    for name in ("train", "valid", "test"):
        Path(f"{name}.txt").unlink()
    config = json.loads(Path("old/run/run.json").read_text())["config"]
    assert train("run.dir=old/run", "data.dir=old/prepared", "train.steps=5", config=config).attempts == 2


def test_a_released_run_goes_on_as_its_release_did_and_says_that_the_sums_order_is_new():
    shutil.copytree(ROOT / "tests/fixtures/format-1", "old")
    for name in ("train", "valid", "test"):
        Path(f"{name}.txt").unlink()
    config = json.loads(Path("old/run/run.json").read_text())["config"]
    settings = ["run.dir=old/run", "data.dir=old/prepared", "train.steps=8", "train.micro_batch_size=2"]
    metrics = train(*settings, config=config).metrics
    by_release = {"train/loss": 2.4766976, "train/grad_norm": 0.2063113, "valid/loss": 2.4623691}  # From ae21ce5.
    assert {name: metrics[name] for name in by_release} == pytest.approx(by_release, rel=1e-5)
    assert "sum was one slice after another and is now a binary tree" in warnings("old/run")
