"""What is refused before step 1, and what a resume may change."""

import shutil
from pathlib import Path

import pytest

import raytrain
from raytrain.runs import attempts
from raytrain.runs.folder import RunFolder
from tests.support.ranks import KillAfter, finish_on, train_on
from tests.support.runs import curve, refusal, snapshot, train, warnings

pytestmark = pytest.mark.usefixtures("corpus")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batch_size=400", "too little text: 1,215 tokens to train on, and one batch needs 2,800"),
        ("data.valid=absent.txt", "data.valid finds no file at absent.txt"),
        ("eval.metric=perplexty", "command line: eval.metric is not a validation metric of this task. Did you mean"),
        ("optimizer.phases.critic.lr=1", "optimizer.phases.critic is not a phase of this task"),
        ("model.kind=absent:Net", "model.kind cannot be imported: No module named 'absent'"),
        ("model.kind=tests.support.toys:Poisoned", "model.args do not fit"),
        ("model.hidden=1e15", "model does not fit in this machine's memory"),
        ("tracking.uri=./mlruns", "tracking.uri cannot be './mlruns'"),
        ("run.dir=train.txt/run", "run.dir needs train.txt to be a folder"),
        ("run.dir=nowhere://bucket/run", "Cannot use nowhere://"),
        ("cluster.launcher=torchrun", "torchrun did not start this. Run: torchrun --standalone"),
    ],
)
def test_bad_input_changes_nothing_on_disk(override, message):
    assert message in refusal(override, "tracking.experiment=a")


def test_a_folder_with_other_peoples_checkpoints_is_left_alone():
    Path("run/checkpoints").mkdir(parents=True)
    assert "has checkpoints in it and no run.json" in refusal(fresh=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hidden=16", "run was trained with model.hidden=12, and this config says 16. Use a new run.dir"),
        ("model.kind=transformer", "run was trained with model.kind=lstm, and this config says transformer. Use"),
        ("train.batch_size=4", "train.batch_size=8, and this config says 4"),
        ("run.seed=1", "run.seed=0, and this config says 1"),
        ("data.tokenizer=char", "data.tokenizer=word, and this config says char"),
        ("data.valid=test.txt", "data.valid=valid.txt, and this config says test.txt. The data is not the same"),
    ],
)
def test_a_change_to_the_model_data_batch_or_seed_is_refused_by_name(override, message):
    train("train.steps=2")
    assert message in refusal(override, allow_change=True)


@pytest.mark.parametrize("override", ["optimizer.lr=0.5", "optimizer.kind=momentum", "task.window=60"])
def test_a_change_to_the_optimizer_or_task_needs_allow_change_once(override):
    train("train.steps=20")
    assert "--allow-change" in refusal(override)
    assert train(override, "train.steps=22", allow_change=True).step == 22
    assert train(override, "train.steps=24").step == 24
    assert curve("train/lr")[21] == (0.5 if "lr" in override else 0.02)
    assert ("starts with none" in warnings()) == ("kind" in override)


def test_limits_intervals_and_tracking_may_change():
    train("train.steps=7")
    free = ["log.every_steps=5", "eval.every_steps=4", "checkpoint.keep=5", "tracking.name=b", "data.shard_mb=1"]
    assert train(*free).weights_sha256 == train("run.dir=unbroken").weights_sha256


def test_a_finished_run_is_left_as_it_is(capsys):
    finished = train()
    before = snapshot()
    assert train() == train("train.steps=5") == finished
    assert snapshot() == before
    assert "run has finished" in capsys.readouterr().err


def test_fresh_sets_the_old_run_aside_whole(anywhere):
    old = train(f"run.dir={anywhere}", "train.steps=3")
    new = train(f"run.dir={anywhere}", "train.steps=2", "model.hidden=4", fresh=True)
    assert (new.step, new.attempts) == (2, 1)
    (name,) = (RunFolder.open(anywhere).location / "earlier").names()
    assert raytrain.status(f"{anywhere}/earlier/{name}").weights_sha256 == old.weights_sha256
    assert raytrain.load_model(f"{anywhere}/earlier/{name}").embedding.embedding_dim == 12


def test_a_folder_that_never_reached_a_checkpoint_accepts_any_config():
    train_on(1, setup=KillAfter(3))
    assert train("model.hidden=4").attempts == 1


def test_a_live_run_is_protected_until_its_heartbeat_is_stale(monkeypatch):
    train_on(1, setup=KillAfter(3))
    record = Path("run/attempts/0001/attempt.json")
    record.write_text(record.read_text().replace('"machine": "', '"machine": "another '))
    assert raytrain.status("run").state == "running"
    assert "model.hidden" in refusal("model.hidden=4")
    assert "raytrain stop run" in refusal(fresh=True)
    monkeypatch.setattr(attempts, "STALE_SECONDS", 0)
    assert raytrain.status("run").state == "lost"


def test_a_resume_needs_no_sources_and_follows_a_move(monkeypatch):
    expected = train("run.dir=unbroken").weights_sha256
    train("train.steps=7")
    for name in ("run", "prepared"):
        shutil.move(name, f"elsewhere/{name}")
    monkeypatch.chdir("elsewhere")
    assert train().weights_sha256 == expected


def test_the_same_text_under_another_name_resumes():
    train("train.steps=7")
    Path("train.txt").rename("renamed.txt")
    assert train("data.train=renamed.txt", "data.valid=valid.txt", "data.test=test.txt").attempts == 2


def test_a_changed_thread_count_is_warned_of():
    finish_on(1, "train.steps=1")
    train("train.steps=2", "cluster.cpus_per_worker=2")
    assert "The thread count (cluster.cpus_per_worker) was 1 and is now 2" in warnings()
