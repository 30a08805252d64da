"""Which ends of a job's driver `submit --retries` answers with another. A shell script stands in for the driver."""

import json
import time
from pathlib import Path

import pytest

import raytrain
from raytrain.launch.remote.retries import Retries
from raytrain.launch.remote.watchdog import Watchdog
from raytrain.runs.attempts import Process
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from tests.support.runs import train

KILLED = "kill -KILL $$"


def watched(script, *flags, since=None, used=0):
    """Returns the job's exit status, and the flags of each driver."""
    Path("starts").write_text("")
    command = ["sh", "-c", f'echo "$@" >> starts; {script}', "raytrain", *flags]
    status = Watchdog(command, Retries(2, used, since or time.time()), RunFolder(Location.of("run"))).run()
    return status, Path("starts").read_text().splitlines()


@pytest.fixture
def attempt(corpus):
    """A run's attempt, as a driver that was killed leaves it."""
    train("train.steps=1")
    attempt, record = RunFolder.open("run").attempts.newest()
    record.driver = Process(machine=record.driver.machine, pid=2**22 + 1)
    (attempt.location / "attempt.json").write(record.to_bytes())
    (attempt.location / "outcome.json").remove()
    return attempt


@pytest.mark.parametrize(
    ("script", "status", "starts"),
    [
        (KILLED, 137, 3),
        (f"[ -e once ] || {{ touch once; {KILLED}; }}", 0, 2),
        ("exit 1", 1, 1),
        ("exit 2", 2, 1),
        ("exit 143", 143, 1),
        ("kill -TERM $$", 143, 1),
    ],
)
def test_only_a_driver_that_is_killed_is_replaced(script, status, starts):
    assert watched(script) == (status, starts * [""])


def test_fresh_lasts_until_the_old_run_has_been_set_aside(attempt):
    assert watched(KILLED, "--fresh")[1] == 3 * ["--fresh"]
    assert watched(KILLED, "--fresh", since=1)[1] == ["--fresh", "", ""]


def test_a_stop_that_the_driver_did_not_live_to_answer_holds_for_its_own_submission_only(attempt, capsys):
    attempt.request_stop()
    assert watched(KILLED) == (137, 3 * [""])
    assert watched(KILLED, since=1) == (0, [""])
    assert json.loads(capsys.readouterr().out)["state"] == raytrain.status("run").state == "stopped"


@pytest.mark.parametrize("ending", ["stopped", "failed"])
def test_a_run_that_ended_before_its_driver_was_killed_stays_so(attempt, ending):
    attempt.end(ending)
    assert watched(KILLED, since=1) == (137, [""])


def test_a_job_that_follows_a_drained_head_has_the_retries_that_are_left(attempt):
    attempt.end("stopped")
    assert watched(KILLED, "--fresh", since=1, used=1) == (137, ["", ""])


def test_a_run_that_another_command_has_taken_over_is_left_to_it(attempt, capsys):
    record = attempt.record().model_copy(update={"launch": "other", "driver": Process.current()})
    RunFolder.open("run").attempts.claim(record)
    assert watched(KILLED, since=1) == (137, [""])
    assert "taken over" in capsys.readouterr().err
