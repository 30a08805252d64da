"""`raytrain list`, and `raytrain train RUN_FOLDER`."""

import json
import shutil
from pathlib import Path

import pytest

import raytrain
from raytrain.storage.location import Location
from tests.support.ranks import KillAfter, train_on
from tests.support.runs import LSTM, cli, curve, snapshot, train

pytestmark = pytest.mark.usefixtures("corpus")
OWN = "def falling(step):\n    return 1 / (1 + step)\n"


def test_runs_are_listed_with_their_state_best_size_and_differences(anywhere):
    train("train.steps=4", f"run.dir={anywhere}/a")
    train("train.steps=4", "optimizer.lr=0.1", f"run.dir={anywhere}/group/b")
    train("train.steps=4", f"run.dir={anywhere}/c")
    assert train_on(1, "train.steps=9", f"run.dir={anywhere}/c", setup=KillAfter(6)) == [None]
    (Location.of(anywhere) / "broken/run.json").write(b"{")
    a, broken, c, b = json.loads(cli("list", anywhere, "--json").stdout)["runs"]
    assert [(run["state"], run.get("step")) for run in (a, b, broken)] == [*[("finished", 4)] * 2, ("damaged", None)]
    assert c["state"] == "lost"  # Not what the summary of its first command said.
    assert b["run"] == str(Location.of(f"{anywhere}/group/b"))
    assert b["best"] == {"metric": "loss", "mode": "min", "step": 4, "value": curve("valid/loss", b["run"])[4]}
    assert b["settings"] == {"optimizer.lr": 0.1, "train.steps": 4, "cluster.launcher": "local"}
    assert a["bytes"] == pytest.approx(sum(len(file.read()) for file in Location.of(a["run"]).files()), rel=0.1)
    assert a["age_seconds"] > b["age_seconds"] > 0
    header, first = cli("list", anywhere).stdout.splitlines()[:2]
    assert header.split()[:7] == ["run", "state", "step", "best", "age", "size", "optimizer.lr"]
    assert first.split()[1:4] == ["finished", "4", "loss"]


def test_an_ended_run_on_s3_costs_one_request(bucket, monkeypatch):
    train("train.steps=2", f"run.dir={bucket}/runs/a")
    read = []
    original = Location.read
    monkeypatch.setattr(Location, "read", lambda file: read.append(file.url) or original(file))
    assert [run["step"] for run in raytrain.list(bucket)] == [2]
    assert [url for url in read if "/runs/a/" in url] == [f"{bucket}/runs/a/summary.json"]


def test_a_folder_without_runs_says_so():
    assert "is not a folder" in cli("list").stderr
    assert "no runs below" in cli("list", ".").stderr


def test_a_colleague_resumes_from_the_folder_alone(bucket, monkeypatch, tmp_path_factory):
    Path("own.py").write_text(OWN)
    settings = ["optimizer.schedule.kind=own:falling", "checkpoint.every_steps=4"]
    unbroken = train(*settings)
    run = f"{bucket}/run"
    assert train_on(1, *settings, f"run.dir={run}", setup=KillAfter(17)) == [None]
    shutil.rmtree(Path.cwd())
    monkeypatch.chdir(tmp_path_factory.mktemp("colleague"))
    Path("own.py").write_text("raise SystemExit('This is not the run\\'s code.')")
    before = snapshot()
    refused = cli("train", run, "cluster.launcher=local")
    assert (refused.returncode, snapshot()) == (2, before)
    assert "names the code own:falling" in refused.stderr
    resumed = json.loads(cli("train", run, "cluster.launcher=local", "--trust", "--json").stdout)
    assert (resumed["state"], resumed["attempts"], resumed["weights_sha256"]) == (
        "finished",
        2,
        unbroken.weights_sha256,
    )


def test_a_moved_run_prepares_its_data_again_from_where_it_began(monkeypatch, tmp_path_factory):
    unbroken = train("run.dir=unbroken")
    train("train.steps=10")
    shutil.rmtree("prepared")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.move("run", elsewhere / "moved")
    monkeypatch.chdir(elsewhere)
    status = raytrain.train("moved", "train.steps=30")
    assert (status.run, status.weights_sha256, Path.cwd()) == ("moved", unbroken.weights_sha256, elsewhere)


def test_another_run_dir_trains_a_runs_settings_anew():
    first = train("train.steps=5")
    assert raytrain.train("run", "run.dir=again").weights_sha256 == first.weights_sha256
    with pytest.raises(raytrain.InputError, match="was trained with model.hidden=12"):
        raytrain.train("run", "model.hidden=6")


def test_a_strangers_folder_sends_no_variable_anywhere(monkeypatch):
    monkeypatch.setenv("NAME", "train.txt")
    raytrain.train(LSTM, "train.steps=1", {"data.train": "${env:NAME}"})
    with pytest.raises(raytrain.InputError, match="puts the variable NAME into an address"):
        raytrain.train("run")
