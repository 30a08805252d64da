"""A run's result belongs to the data, code and settings that the command names."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import raytrain
from raytrain.storage.location import Location
from tests.support.ranks import KillAfter, train_on
from tests.support.runs import LSTM, curve, refusal, saved_steps, train

pytestmark = pytest.mark.usefixtures("corpus")

OTHER_TEXT = "the owl sat here\n" * 200
ROWS = """
import numpy as np, torch
class Rows(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.pixels = np.load(f"{folder}/pixels.npy")
        open(f"{folder}/lock", "w").write(str(id(self)) + __import__("time").ctime())
    def __len__(self):
        return len(self.pixels)
    def __getitem__(self, index):
        return torch.tensor(self.pixels[index]), index % 2
"""


def interrupt(*overrides):
    train_on(1, "checkpoint.every_steps=2", *overrides, setup=KillAfter(7))


def test_an_interrupted_run_goes_on_with_the_data_that_it_began_on(capsys):
    expected = train("run.dir=unbroken").weights_sha256
    interrupt()
    Path("train.txt").write_text(OTHER_TEXT)
    assert train().weights_sha256 == expected
    assert "The data files have changed" in capsys.readouterr().err
    assert "has finished, and its data files have changed" in refusal()


def test_a_run_whose_prepared_data_is_gone_takes_no_other():
    interrupt()
    Path("train.txt").write_text(OTHER_TEXT)
    shutil.rmtree("prepared")
    assert "its files now give other rows" in refusal()


def test_a_finished_run_stands_for_touched_files_and_not_for_changed_ones(anywhere):
    source = Location.of(anywhere) / "train.txt"
    text = Path("train.txt").read_bytes()
    source.write(text)
    names = {"data.train": source.url, "data.valid": "valid.txt"}
    first = train(names, "train.steps=2")
    source.write(text + b"\n")
    assert train(names, "train.steps=2") == first
    source.write(text.replace(b"cat", b"dog"))
    for steps in (2, 4):
        assert "its data files have changed. Use a new run.dir" in refusal(
            names, f"train.steps={steps}", allow_change=True
        )


@pytest.mark.parametrize("harm", ["emptied", "one of two gone"])
def test_a_finished_run_whose_changed_files_no_longer_read_is_refused(harm):
    train("train.steps=2")
    Path("train.txt").write_text("" if harm == "emptied" else OTHER_TEXT)
    if harm == "one of two gone":
        Path("test.txt").unlink()
    assert "its data files have been changed" in refusal()


def test_a_run_of_an_earlier_reader_keeps_its_rows_until_its_files_are_written():
    expected = train("run.dir=unbroken", "train.steps=4").weights_sha256
    train("train.steps=2")
    record = json.loads(Path("run/run.json").read_text())
    del record["reader_version"]
    Path("run/run.json").write_text(json.dumps(record))
    Path("train.txt").write_text(OTHER_TEXT)
    assert "its data files have been changed" in refusal("train.steps=4")
    os.utime("train.txt", (1, 1))  # As if the same old file now gave other rows.
    assert train("train.steps=4").weights_sha256 == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=0.5", "no step would use that"),
        ("eval.max_batches=1", "raytrain eval run"),
        ("eval.metric=accuracy", "raytrain eval run"),
    ],
)
def test_a_finished_run_does_not_answer_for_other_settings(override, message):
    train("train.steps=2")
    assert message in refusal("train.steps=2", override, allow_change=True)


def experiment(folder, factor, **more):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "rate.py").write_text(f"def factor(step):\n    return {factor}\n")
    values = {**LSTM, "run": {}, "optimizer": {"schedule": "rate:factor"}, "train": {"steps": 2, "batch_size": 4}}
    Path(folder, "config.yaml").write_text(json.dumps(values | more))
    return f"{folder}/config.yaml"


def test_a_finished_run_takes_edited_code_only_for_more_steps_and_with_allow_change():
    first = train(config=experiment("a", 1))
    assert train(config=experiment("a", "(1)  # The full rate.")) == first
    config = experiment("a", 0.5)
    for steps, allowed in ((2, False), (2, True), (3, False)):
        assert "rate.py has changed since" in refusal(f"train.steps={steps}", config=config, allow_change=allowed)
    assert train("train.steps=3", config=config, allow_change=True).step == 3
    assert curve("train/lr", "runs/config") == {1: 1e-3, 2: 1e-3, 3: 5e-4}


def test_two_configs_of_one_name_share_no_run_unless_it_is_named_or_the_first_has_moved():
    train(config=experiment("a", 1))
    longer = experiment("b", 1, train={"steps": 3, "batch_size": 4})
    assert "runs/config is the run of a/config.yaml, and b/config.yaml only has the same name" in refusal(config=longer)
    assert train("run.dir=runs/config", config=longer).step == 3
    shutil.move("a", "c")
    assert train("train.steps=4", config="c/config.yaml").step == 4


def scans(folder, seed):
    Path(folder).mkdir(exist_ok=True)
    np.save(f"{folder}/pixels.npy", np.random.default_rng(seed).random((20, 1, 2, 2), "f4"))
    Path("scans.py").write_text(ROWS)
    data = {"kind": "scans:Rows", "train": folder}
    return {**LSTM, "data": data, "task": "classifier", "model": "softmax", "train": {"steps": 2, "batch_size": 4}}


def test_a_dataset_may_move_but_other_files_of_the_same_length_need_allow_change():
    train(config=scans("first", 0))
    assert "data.train=first, and this config says other" in refusal("train.steps=3", config=scans("other", 1))
    assert train("train.steps=3", config=scans("copy", 0)).step == 3
    changed = scans("copy", 1)
    assert "pixels.npy, in data.train, has changed" in refusal("train.steps=3", config=changed)
    assert train("train.steps=4", config=changed, allow_change=True).step == 4
    assert train("train.steps=5", config=changed).step == 5


def test_a_finished_run_does_not_stand_for_first_weights_that_were_replaced():
    tuning = ["init.source=base", "train.steps=2"]
    train("run.dir=base", "train.steps=1")
    first = train(*tuning)
    train("run.dir=base", "train.steps=2")
    assert train(*tuning) == first
    train("run.dir=base", "train.steps=2", "run.seed=1", fresh=True)
    assert "in init.source.0, has changed since run began" in refusal(*tuning)


def test_eval_reads_a_file_as_it_is_now_and_the_runs_copy_once_it_is_gone():
    own = train("train.steps=2").metrics["test/loss"]
    Path("test.txt").write_text(OTHER_TEXT)
    shutil.copy("test.txt", "copy.txt")
    expected = raytrain.eval("run", "data.test=copy.txt")
    assert expected["count"] != raytrain.status("run").metrics["test/count"]
    assert raytrain.eval("run", "data.test=test.txt") == raytrain.eval("run") == expected
    Path("test.txt").unlink()
    assert raytrain.eval("run")["loss"] == own
    with pytest.raises(raytrain.InputError, match=r"finds no file at test\.txt"):
        raytrain.eval("run", "data.test=test.txt")


def test_eval_from_another_folder_does_not_take_that_folders_file(monkeypatch):
    own = train("train.steps=2").metrics["test/loss"]
    Path("other").mkdir()
    Path("other/test.txt").write_text(OTHER_TEXT)
    monkeypatch.chdir("other")
    assert raytrain.eval("../run")["loss"] == own


@pytest.mark.parametrize("kind", ["cosine", "linear", "stable_decay", "triangular", "one_cycle"])
def test_steps_after_a_schedule_has_run_out_are_refused_until_it_is_stretched(kind):
    schedule = f"optimizer.schedule={kind}"
    train(schedule, "train.steps=5")
    message = refusal(schedule, "train.steps=8")
    assert "fallen to 0 for steps 6 to 8" in message
    assert "optimizer.schedule.steps=8" in message
    train(schedule, "train.steps=8", "optimizer.schedule.steps=8", allow_change=True)
    assert curve("train/lr")[6] > 1e-3


def test_a_run_that_would_mostly_come_after_its_schedule_is_refused_unless_the_rate_stays_above_0():
    short = {"optimizer.schedule": {"kind": "cosine", "steps": 2}, "train.steps": 6}
    assert "steps 3 to 6" in refusal(short)
    train(short, "optimizer.schedule.final_factor=0.5")
    assert curve("train/lr")[6] == 0.01


@pytest.mark.parametrize("change", ["eval.max_batches=1", "eval.metric=accuracy", "task.window=5"])
def test_the_best_under_other_settings_is_kept_and_never_compared(change):
    pruning = ["eval.every_steps=1", "checkpoint.keep=1", "checkpoint.every_steps=1"]
    assert train(*pruning, "train.steps=3").best_step == 3
    # The steps that follow are far worse by any measure.
    later = train(*pruning, change, "train.steps=8", "optimizer.lr=30", allow_change=True)
    assert later.best_step > 3
    assert saved_steps() == sorted({3, later.best_step, 8})
