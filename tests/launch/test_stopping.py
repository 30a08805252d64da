"""`raytrain stop` before a run has an attempt, and when there is nothing to stop."""

import json
import subprocess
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
