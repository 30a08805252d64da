"""`raytrain logs`, and what `status` says of a job, its time and its failure."""

import json
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

import raytrain
from raytrain.runs import logs
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from tests.support.callbacks import callback
from tests.support.ranks import finish_on
from tests.support.runs import COMMAND, LSTM, cli, train
from tests.support.servers import kill_tree, wait_for
from tests.support.toys import toy

pytestmark = pytest.mark.usefixtures("corpus")


def texts(run="run", **options):
    return [line.text for line in raytrain.logs(run, **options)]


def test_each_attempt_keeps_what_was_printed_without_secrets(anywhere, capsys):
    for steps in (2, 3):
        train(callback("Talking"), f"train.steps={steps}", f"run.dir={anywhere}")
    assert "out 3 " in capsys.readouterr().out
    assert texts(anywhere, worker=0, attempt=2) == ["out 3 password=***hidden***", "err 3"]
    assert texts(anywhere, worker=0)[::2] == [f"out {step} password=***hidden***" for step in (1, 2, 3)]
    assert any(text.startswith("Resuming at step 2") for text in texts(anywhere, attempt=2))
    shown = cli("logs", anywhere).stdout
    assert shown.index("--- attempt 1") < shown.index("worker 0  err 2") < shown.index("--- attempt 2")
    assert "has no attempt 7" in cli("logs", anywhere, "--attempt", "7").stderr


def test_each_rank_under_torchrun_has_its_own_lines():
    Path("loud.py").write_text(
        "import os\nfrom tests.support.toys import Shrinking\n\n\nclass Loud(Shrinking):\n"
        "    def after_step(self, step):\n        print('rank', os.environ['RANK'])\n"
    )
    finish_on(2, "task.kind=loud:Loud", config=toy("Shrinking"))
    assert [set(texts(worker=rank)) for rank in (0, 1)] == [{"rank 0"}, {"rank 1"}]


def test_a_killed_drivers_log_is_kept_and_follow_ends_with_it(bucket, monkeypatch):
    run = f"{bucket}/run"
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    settings = ["train.callbacks.t.kind=tests.support.callbacks:Talking", "train.callbacks.t.args.wait_for=never"]
    Path("job.yaml").write_text(json.dumps(LSTM))
    process = subprocess.Popen([*COMMAND, "train", "job.yaml", f"run.dir={run}", *settings])
    followed = []
    try:
        wait_for(lambda: RunFolder(Location(run)).attempts.newest(), "an attempt")
        follower = threading.Thread(target=lambda: followed.extend(raytrain.logs(run, worker=0, follow=True)))
        follower.start()
        wait_for(lambda: any(line.text == "err 3" for line in followed), "the third step's line")
        assert raytrain.status(run).job_id == "4711"
    finally:
        kill_tree(process.pid)
        process.wait()
    follower.join()
    assert raytrain.status(run).state == "lost"
    assert [line.text for line in followed] == texts(run, worker=0)
    assert len(followed) == 6


def test_the_cap_keeps_the_first_and_the_last_lines(monkeypatch):
    train("train.steps=1")
    shutil.rmtree("run/logs")
    monkeypatch.setattr(logs, "SEGMENT_CHARACTERS", 1000)
    log = logs.RunLog()
    log.keep_in(RunFolder.open("run"), 1)
    for number in range(6000):
        log.add("worker 0", f"line {number}")
        if number == 500:
            wait_for(lambda: "line 500" in texts(), "a flush")
    log.close()
    assert len(list(Path("run/logs").iterdir())) == logs.FIRST_SEGMENTS + logs.LAST_SEGMENTS
    kept = texts()
    gap = kept.index("[Lines were dropped here, at the cap.]")
    assert kept[:gap] == [f"line {number}" for number in range(gap)]
    assert kept[gap + 1 :] == [f"line {number}" for number in range(6000 - len(kept) + gap + 1, 6000)]


def test_a_log_that_release_0_1_kept_is_shown():
    train("train.steps=1")
    Path("run/logs/ray-20260101-120000.log").write_text("from before\n")
    assert texts()[0] == "from before"


def test_a_failure_has_the_users_traceback_in_status_and_in_the_log():
    with pytest.raises(raytrain.TrainingError):
        train(config=toy("Faulty", rank=0))
    for shown in (cli("status", "run").stdout, "\n".join(texts())):
        assert "toys.py" in shown
        assert "ZeroDivisionError: the task's own bug" in shown


def test_status_gives_the_time_left_only_while_it_trains():
    Path("gate").write_text("0.05")
    slowed = {"task": {"kind": "tests.support.toys:Slowed", "args": {"gate": "gate"}}, "train.steps": 100_000}
    thread = threading.Thread(target=train, args=(slowed,))
    thread.start()
    try:
        wait_for(lambda: Path("run/attempts").exists() and raytrain.status("run").seconds_left, "an estimate")
        status = raytrain.status("run")
        assert status.seconds_left > 0.05 * (status.last_step - status.step) / 2  # A step sleeps that long.
        assert "to step 100000" in cli("status", "run").stdout
    finally:
        stopped = raytrain.stop("run")
        thread.join()
    assert stopped.seconds_left is None
