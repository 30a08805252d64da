"""A signal to every process of a run, as Slurm and systemd send it, under each launcher."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
import pytest

import raytrain
from raytrain.engine.loop import Loop
from raytrain.launch import driver
from raytrain.launch.interrupts import Interrupts
from tests.support.own import own
from tests.support.ranks import train_on
from tests.support.runs import cli, entries, train
from tests.support.servers import BIN, free_port, is_alive, kill_tree, process_tree, wait_for

ENDLESS = ["-m", "raytrain", "train", "job.yaml", "train.steps=1000000", "data.loaders=1"]


@pytest.fixture(autouse=True)
def _job(workspace):
    Path("job.yaml").write_text(json.dumps({**own(), "eval": {"every_steps": 1000000}}))


@pytest.fixture
def temporary(monkeypatch):
    """The commands' temporary folder. Its path is short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


def command_of(launcher):
    if launcher == "torchrun":
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return [BIN / "torchrun", *options, *ENDLESS]
    return [sys.executable, *ENDLESS, f"cluster.launcher={launcher}"]


@contextlib.contextmanager
def started(command, **options):
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process.pid)


def read_until(process, start):
    said = []
    for line in process.stderr:
        said.append(line)
        if line.startswith(start):
            return
    pytest.fail("".join(said))


def require_saved_and_resumable():
    status = raytrain.status("run")
    reached = max(entry.step for entry in entries())
    assert reached > 0
    assert (status.state, status.attempts, status.checkpoint_step) == ("stopped", 1, reached)
    limit = f"train.steps={reached + 3}"
    unbroken = train(limit, "run.dir=unbroken", config="job.yaml")
    assert train(limit, config="job.yaml").weights_sha256 == unbroken.weights_sha256


@pytest.mark.parametrize(("launcher", "exit_status"), [("ray", 143), ("local", 143), ("torchrun", 1)])
def test_sigterm_to_every_process_saves_the_step_that_was_reached(launcher, exit_status, temporary, request):
    if launcher == "ray":
        request.getfixturevalue("cold_start")  # A warm fork does not inherit the mask of blocked signals.
    with started(command_of(launcher)) as command:
        read_until(command, "epoch")
        family = process_tree(command.pid)
        kill_tree(command.pid, signal.SIGTERM)
        said = command.communicate(timeout=120)[1]
    assert "Saved at step" in said
    assert command.returncode == exit_status
    wait_for(lambda: not any(map(is_alive, family)), "the run's processes to end", 20)
    assert [path for path in temporary.iterdir() if not path.name.startswith("torch")] == []
    require_saved_and_resumable()


def test_sigterm_while_ray_connects_ends_the_command_and_leaves_nothing(temporary):
    script = """
import os, ray, signal
from raytrain.cli import main
from tests.support.servers import kill_tree
ray._private.worker.connect = lambda *_, **__: kill_tree(os.getpid(), signal.SIGTERM)
main()
"""
    Path("script.py").write_text(script)
    with started([sys.executable, "script.py", "train", "job.yaml", "cluster.launcher=ray"]) as command:
        said = command.communicate(timeout=120)[1]
    assert (command.returncode, "Traceback" in said) == (143, False)
    assert (Path("run").exists(), list(temporary.glob("ray*"))) == (False, [])


def test_a_repeated_sigterm_does_not_break_off_the_clean_up():
    with Interrupts().handling():
        with pytest.raises(raytrain.Interrupted):
            signal.raise_signal(signal.SIGTERM)
        try:
            signal.raise_signal(signal.SIGTERM)
        except raytrain.Interrupted:
            pytest.fail("The second signal raised too.")


def signal_twice_at_step_five(number, rank):
    step = Loop.step

    def signalled(loop):
        if loop.progress.step == 4:
            signal.raise_signal(number)
            signal.raise_signal(number)
        step(loop)

    Loop.step = signalled


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_torchrun_passes_on_again_still_saves(number):
    results = train_on(2, config="job.yaml", setup=partial(signal_twice_at_step_five, number))
    assert [type(result) for result in results] == [raytrain.Interrupted] * 2
    assert raytrain.status("run").checkpoint_step == 5


def signal_while_planning(ranks, rank):
    """Rank 0 sends the signal, once the others wait for its job."""
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    planned = driver.planned

    def signalled(*arguments, **options):
        for other in ranks:
            pid = int(Path(f"pid-{other}").read_text())
            wait_for(partial(catches_sigterm, pid), "the rank's handler")
            os.kill(pid, signal.SIGTERM)
        return planned(*arguments, **options)

    driver.planned = signalled


def catches_sigterm(pid):
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def test_sigterm_to_every_rank_before_training_ends_them_all_and_leaves_nothing():
    results = train_on(2, config="job.yaml", setup=partial(signal_while_planning, [1, 0]))
    assert ([type(result) for result in results], Path("run").exists()) == ([raytrain.Interrupted] * 2, False)


def test_sigterm_to_one_waiting_rank_stops_the_run_at_its_first_step():
    first, second = train_on(2, config="job.yaml", setup=partial(signal_while_planning, [1]))
    assert (first.state, first.step, type(second)) == ("stopped", 0, raytrain.Interrupted)


def test_a_rank_that_waits_for_one_that_never_comes_ends_on_sigterm():
    port = free_port()
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with started([sys.executable, *ENDLESS, "cluster.launcher=torchrun"], env={**os.environ, **variables}) as command:
        wait_for(lambda: port in (each.laddr.port for each in psutil.net_connections("tcp")), "rank 0's store")
        command.terminate()
        assert command.wait(30) == -signal.SIGTERM


PARENT = """
import multiprocessing, subprocess, time
from tests.support.own import Separating

class Parent(Separating):
    def after_step(self, step):
        program = subprocess.Popen(["sleep", "100"])
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100], daemon=True)
        fork.start()
        time.sleep(0.5)
        program.terminate()
        fork.terminate()
        fork.join(20)
        assert (program.wait(20), fork.exitcode) == (-15, -15)
"""


@pytest.mark.parametrize("launcher", ["local", "ray"])
def test_users_code_can_still_terminate_the_processes_that_it_starts(launcher, request):
    if launcher == "ray":
        request.getfixturevalue("cold_start")
    Path("parent.py").write_text(PARENT)
    result = cli("train", "job.yaml", "task=parent:Parent", "train.steps=1", f"cluster.launcher={launcher}")
    assert result.returncode == 0, result.stderr
