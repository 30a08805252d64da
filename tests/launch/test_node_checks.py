"""What is checked on a node before a worker starts there."""

from pathlib import Path

import pytest

from raytrain.config.loading import load_config
from raytrain.engine.distributed.group import Group
from raytrain.engine.job import WorkerContext
from raytrain.engine.worker import run_attempt
from raytrain.launch.on_ray.node_checks import check_node, versions
from raytrain.launch.planning import planned
from raytrain.rng import CPU
from raytrain.tracking.terminal import Terminal
from tests.support.runs import LSTM


@pytest.fixture
def job(corpus):
    with planned(load_config(LSTM), Terminal(quiet=True)) as plan:
        return plan.begin("launch", plan.slicing(1), Terminal(quiet=True))


def problem(job, needs_gpu=False, **expected):
    return check_node(job.to_bytes(), {**versions(), **expected}, needs_gpu, retry_storage=False)


def test_another_version_is_named(job):
    assert problem(job) is None
    assert "and the driver has 1.0" in problem(job, torch="1.0")
    assert problem(job, raytrain="0.0").startswith("has raytrain ")


def test_a_missing_module_is_named(job):
    job.config["model"] = {"kind": "absent_nets.deep:Net"}
    assert problem(job).startswith("has no module absent_nets.")


def test_a_gpu_job_never_falls_back_to_a_cpu(job):
    import torch

    assert (problem(job, needs_gpu=True) is None) == torch.cuda.is_available()


def test_a_gpu_that_torch_cannot_use_is_refused_in_torchs_words(job, monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr("torch.cuda.init", too_old)
    assert "too old (found version 12020). Install a build of torch" in problem(job, needs_gpu=True)


def test_a_module_beside_the_config_need_not_be_on_the_node(corpus):
    module = Path("nets.py")
    module.write_text("from tests.support.toys import Bigram\n")
    with planned(load_config(LSTM, ["model=nets:Bigram"]), Terminal(quiet=True)) as plan:
        job = plan.begin("launch", plan.slicing(1), Terminal(quiet=True))
    module.unlink()
    assert problem(job) is None
    assert run_attempt(job, Group(CPU), WorkerContext()) == "finished"
