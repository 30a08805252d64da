"""cluster/train.sbatch on a real Slurm, whose nodes' own names resolve to 127.0.1.1."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import raytrain
from tests.support.own import own
from tests.support.runs import entries, train
from tests.support.servers import BIN, is_alive, wait_for
from tests.support.slurm import SCRIPT, Slurm

WARNING_SECONDS = 120
PACED = """
import os, time
from tests.support.own import Separating

class Paced(Separating):
    def after_step(self, step):
        time.sleep(0.2 if "SLURM_JOB_ID" in os.environ else 0)
"""


@pytest.fixture(autouse=True)
def _job(workspace, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    Path("paced.py").write_text(PACED)
    Path("job.yaml").write_text(json.dumps({**own(), "task": "paced:Paced"}))


@pytest.fixture
def slurm():
    with Slurm() as cluster:
        yield cluster


def wait_for_steps(job, start):
    """Waits until the job has trained a step since it said `start`."""
    wait_for(lambda: "\nepoch" in job.output().partition(start)[2], f"steps after {start!r}", 300, 0.2)


def steps_trained():
    return [entry.step for entry in entries() if "train/loss" in entry.metrics]


@pytest.mark.clusters
def test_a_job_outlives_its_time_limit_and_a_node_and_ends_with_the_same_weights(slurm):
    job = slurm.submit("--nodes=1-2 --time=20", "job.yaml", "train.steps=100000")
    wait_for_steps(job, "Training on 2 CPU workers")
    slurm.run("scontrol", "update", f"JobId={job.number}", f"EndTime=now+{WARNING_SECONDS}")
    wait_for(lambda: job["JobState"] == "PENDING", "the requeue", pause=0.2)
    slurm.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=20")
    saved = raytrain.status("run").checkpoint_step
    assert steps_trained() == list(range(1, saved + 1))

    wait_for_steps(job, f"Resuming at step {saved} on 2 CPU workers")
    slurm.network.remove(slurm.nodes[1])
    wait_for(lambda: "task 0: Exited with exit code 1\n" in job.output(), "the other worker's end")
    slurm.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=lost")  # By itself it takes minutes.
    wait_for_steps(job, "on 1 CPU worker")

    status = raytrain.stop("run")
    assert job.ending() == ("COMPLETED", 0, 2)
    unbroken = train(f"train.steps={status.step}", "run.dir=unbroken", config="job.yaml")
    assert status.weights_sha256 == unbroken.weights_sha256


@pytest.mark.clusters
def test_preemption_saves_and_resumes_and_scancel_saves_and_ends(slurm):
    job = slurm.submit("--nodes=1", "job.yaml", "train.steps=100000", "data.loaders=1")
    wait_for_steps(job, "Training")
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    wait_for_steps(job, "Resuming")
    slurm.run("scancel", job.number)
    assert job.ending() == ("CANCELLED", 143, 1)
    status = raytrain.status("run")
    assert (status.state, steps_trained()) == ("stopped", list(range(1, status.checkpoint_step + 1)))


@pytest.mark.clusters
def test_arguments_stay_text_and_neither_the_finish_nor_an_error_requeues(slurm):
    folder = """a $(touch made) `touch made` "b' * $HOME;"""
    finishing = slurm.submit("--nodes=1", "job.yaml", "train.steps=2", f"run.dir={folder}")
    failing = slurm.submit("--nodes=1", "job.yaml", "train.stepz=2")
    assert (finishing.ending(), failing.ending()) == (("COMPLETED", 0, 0), ("FAILED", 2, 0))
    assert "Did you mean train.steps?" in failing.output()
    assert (raytrain.status(folder).state, Path("made").exists()) == ("finished", False)


@pytest.mark.clusters
def test_a_job_that_is_signalled_as_it_starts_is_requeued_but_not_for_ever(slurm, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_MAX_REQUEUES", "1")
    job = slurm.submit("--nodes=2", "job.yaml", "train.steps=100000")
    for _ in range(2):
        workers = wait_for(lambda: len(found := slurm.workers()) == 2 and found, "the workers")
        slurm.run("scancel", "--signal=TERM", job.number)
        wait_for(lambda: not any(map(is_alive, workers)), "the workers' end")  # noqa: B023
    assert job.ending() == ("FAILED", 143, 1)
    assert "has reached RAYTRAIN_MAX_REQUEUES=1" in job.output()


@pytest.mark.clusters
def test_each_worker_knows_its_place_and_sees_the_jobs_gpus_on_its_node(slurm, monkeypatch):
    shown = "$RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $CUDA_VISIBLE_DEVICES"
    Path("raytrain").write_text(f'#!/bin/sh\necho "{shown}"')
    Path("raytrain").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    for options, expected in [
        ("--nodes=1 --ntasks-per-node=2 --gpus-per-node=2", ["0/2 0/2 0,1", "1/2 1/2 0,1"]),
        ("--ntasks=3 --gpus-per-task=1", ["0/3 0/2 0,1", "1/3 1/2 0,1", "2/3 0/1 0"]),
    ]:
        job = slurm.submit(options, "job.yaml")
        assert (job.ending(), sorted(job.output().splitlines())) == (("COMPLETED", 0, 0), expected)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["job.yaml"], {"SLURM_JOB_ID": ""}, "Usage: sbatch"),
        ([], {}, "Usage: sbatch"),
        (["job.yaml"], {"PATH": "/nowhere"}, "raytrain is not on the job's PATH"),
        (["job.yaml", "--fresh"], {}, "--fresh would start from zero at each requeue"),
    ],
)
def test_the_script_refuses_what_cannot_work(arguments, variables, message):
    variables = {**os.environ, "SLURM_JOB_ID": "1", **variables}
    result = subprocess.run(["/bin/bash", SCRIPT, *arguments], env=variables, capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (2, True)
