"""`raytrain stop` before a run has an attempt, and when there is nothing to stop."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import raytrain
from raytrain.errors import StorageError
from raytrain.runs.driver_heartbeat import DriverHeartbeat
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from tests.support.runs import COMMAND, LSTM, train
from tests.support.servers import free_port, wait_for

pytestmark = pytest.mark.usefixtures("corpus")
ENDLESS = """
import pathlib, time

def rows():
    pathlib.Path("preparing").touch()
    time.sleep(1000)
"""
# Its parts are prepared by Ray's tasks, which never end.
ENDLESS_TASKS = """
import pathlib, time
from raytrain.cli import main
from raytrain.launch.on_ray import preparing

def endless(*_, started=pathlib.Path("preparing").absolute()):
    started.touch()
    time.sleep(1000)

preparing._run = endless
main()
"""


def test_a_run_that_is_still_preparing_stops_with_success_and_leaves_nothing(anywhere):
    Path("endless.py").write_text(ENDLESS)
    config = {"run": {"dir": anywhere}, "data": "endless:rows", "cluster": LSTM["cluster"], "tracking": {"uri": "none"}}
    Path("job.yaml").write_text(json.dumps(config))
    with subprocess.Popen([*COMMAND, "train", "job.yaml", "--json"], stdout=subprocess.PIPE) as driver:
        try:
            wait_for(Path("preparing").exists, "the Dataset")
            assert raytrain.stop(anywhere).state == "stopped"
            printed = json.loads(driver.communicate()[0])
        finally:
            driver.kill()
    assert (driver.returncode, printed["state"]) == (0, "stopped")
    assert Location.of(anywhere).info() is None


@pytest.mark.parametrize(("how", "exit_status"), [("stop", 0), ("SIGTERM", 143)])
def test_a_driver_that_waits_for_rays_tasks_ends_with_the_status_of_what_stopped_it(how, exit_status):
    Path("script.py").write_text(ENDLESS_TASKS)
    Path("job.yaml").write_text(json.dumps(LSTM))
    command = [sys.executable, "script.py", "train", "job.yaml", "data.workers=2", "data.part_mb=0.001"]
    with subprocess.Popen(command) as driver:
        try:
            wait_for(Path("preparing").exists, "the tasks")
            if how == "stop":
                raytrain.stop("run")
            else:
                driver.terminate()
            assert driver.wait(120) == exit_status
        finally:
            driver.kill()


def test_stop_says_when_it_has_stopped_nothing(capsys):
    with pytest.raises(raytrain.InputError, match="no command is starting a run there"):
        raytrain.stop("run")
    train("train.steps=1")
    assert raytrain.stop("run").state == "finished"
    assert "Nothing was stopped: run is finished, at step 1." in capsys.readouterr().err
    with pytest.raises(raytrain.InputError, match=r"may still be pending\. No Ray dashboard answers"):
        raytrain.stop("run", f"http://127.0.0.1:{free_port()}")


def test_a_request_that_cannot_be_written_is_an_error():
    with DriverHeartbeat(RunFolder(Location.of("run")), "a", starting=True):
        wait_for(Path("run/.starting-a.json").exists, "the heartbeat")
        Path("run/.starting-a-stop").mkdir()
        with pytest.raises(StorageError, match="Cannot write"):
            raytrain.stop("run")
