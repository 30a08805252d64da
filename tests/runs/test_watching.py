"""`verify`, `status --follow` and `stop`, as from another machine."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import raytrain
from raytrain.runs.driver_heartbeat import DriverHeartbeat
from raytrain.runs.folder import RunFolder
from tests.support.ranks import KillAfter, train_on
from tests.support.runs import COMMAND, LSTM, cli, snapshot, train
from tests.support.servers import wait_for

pytestmark = pytest.mark.usefixtures("corpus")


def folder(step):
    return next(Path("run/checkpoints").glob(f"step-{step:08d}-*"))


def states():
    return {checkpoint["step"]: checkpoint["state"] for checkpoint in raytrain.verify("run")["checkpoints"]}


def test_verify_finds_each_kind_of_damage_and_changes_nothing():
    train("checkpoint.keep_every_steps=5")
    assert cli("verify", "run").returncode == 0
    weights = bytearray((folder(30) / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (folder(30) / "model.safetensors").write_bytes(weights)
    (folder(25) / "manifest.json").write_text("{")
    (folder(15) / "optimizer.safetensors").unlink()
    (folder(10) / "manifest.json").unlink()
    before = snapshot()
    assert states() == {30: "damaged", 25: "damaged", 20: "sound", 15: "damaged", 10: "unfinished", 5: "sound"}
    result = cli("verify", "run")
    assert result.returncode == 1
    assert "damaged: model.safetensors does not match its checksum" in result.stdout
    assert "from step 20" in result.stdout
    assert snapshot() == before


def test_verify_misses_neither_a_deleted_best_nor_all_checkpoints():
    assert train("train.steps=27", "eval.every_steps=9", "eval.mode=max").best_step == 9
    shutil.rmtree(folder(9))
    assert states()[9] == "missing"
    shutil.rmtree("run/checkpoints")
    report = raytrain.verify("run")
    assert (report["sound"], report["resume_step"]) == (False, None)


def test_verify_misses_no_deleted_anchor():
    train("train.rollbacks=1", "checkpoint.every_steps=5")
    assert raytrain.verify("run")["sound"]
    shutil.rmtree(folder(16))
    assert (raytrain.verify("run")["sound"], states()[16]) == (False, "missing")


def test_follow_shows_progress_until_stop_ends_the_run(anywhere):
    Path("job.yaml").write_text(json.dumps({**LSTM, "run": {"dir": anywhere}}))
    with subprocess.Popen([*COMMAND, "train", "job.yaml", "train.steps=1000000"], stderr=-1, text=True) as driver:
        try:
            next(line for line in driver.stderr if " valid " in line)
            command = [*COMMAND, "status", anywhere, "--follow", "--json"]
            with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as follower:
                assert "perplexity" in next(line for line in follower.stderr if " valid " in line)
                stopped = raytrain.stop(anywhere)
                followed = json.loads(follower.communicate()[0])
            driver.communicate()
        finally:
            driver.kill()
    assert (driver.returncode, stopped.state, stopped.checkpoint_step) == (0, "stopped", stopped.step)
    assert (followed["state"], followed["step"]) == ("stopped", stopped.step)


def test_a_driver_without_workers_is_running_and_can_be_stopped():
    train_on(1, "checkpoint.every_steps=5", setup=KillAfter(7))
    with DriverHeartbeat(RunFolder.open("run"), "another launch") as heartbeat:
        heartbeat.text = "Waiting for room"
        assert wait_for(lambda: raytrain.status("run").waiting, "the heartbeat") == "Waiting for room"
        assert raytrain.status("run").state == "running"
        with pytest.raises(raytrain.InputError, match="is being trained"):
            train(fresh=True)
        stopping = subprocess.Popen([*COMMAND, "stop", "run"], stdout=subprocess.DEVNULL)
        wait_for(lambda: heartbeat.stop_requested, "the request")
    assert stopping.wait() == 0
    assert not list(Path("run").glob("waiting*"))
