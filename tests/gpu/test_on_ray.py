"""A private Ray on a machine with a GPU. Several workers share the GPU."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch

import raytrain
from tests.support.gpus import NEEDS_CUDA
from tests.support.runs import LSTM, cli, entries, train

pytestmark = [
    *NEEDS_CUDA,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed"),
    pytest.mark.usefixtures("corpus"),
]


@pytest.fixture(autouse=True)
def _job(workspace):
    config = {**LSTM, "train": {**LSTM["train"], "exact": True}, "cluster": {"workers": "auto"}}
    Path("job.yaml").write_text(json.dumps(config))


def test_auto_takes_the_gpus_and_a_resize_onto_shares_of_one_keeps_the_bits():
    unbroken = train("run.dir=unbroken", "cluster.gpus_per_worker=1", "train.exact=true")
    first = cli("train", "job.yaml", "train.steps=12")
    assert first.returncode == 0, first.stderr
    assert raytrain.status("run").workers == min(3, torch.cuda.device_count())
    usage = [name for entry in entries() if entry.usage for name in entry.usage]
    assert any("gpu_0_utilization_percentage" in name for name in usage)
    second = cli("train", "job.yaml", "cluster.gpus_per_worker=0.3")
    assert second.returncode == 0, second.stderr
    resumed = raytrain.status("run")
    assert (resumed.workers, resumed.weights_sha256) == (3, unbroken.weights_sha256)


def test_a_worker_out_of_memory_is_not_taken_for_a_lost_peer():
    result = cli("train", "job.yaml", "model.hidden=2048", "cluster.gpu_memory_fraction=0.001")
    assert result.returncode == 1
    assert "ran out of memory" in result.stderr
    assert "CUDA out of memory" in result.stderr
    assert "Traceback" not in result.stderr
