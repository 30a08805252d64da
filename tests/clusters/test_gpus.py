"""Nodes that declare GPUs, and Ray's own autoscaler. No GPU is real: the workers compute on CPUs."""

import json
import subprocess
from pathlib import Path

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _generate_available_node_types_from_ray_cr_spec
from ruamel.yaml import YAML

import raytrain
from tests.support.cluster import AutoscalingCluster, Cluster
from tests.support.gpus import pretending
from tests.support.runs import COMMAND, LSTM, ROOT, cli, train
from tests.support.servers import kill_tree, running, wait_for

pytestmark = [pytest.mark.clusters, pytest.mark.usefixtures("corpus")]

GPU_REPORTER = """
import os
import ray
from tests.support.toys import Slowed

class Reporter(Slowed):
    def loss(self, rows):
        if "RANK" in os.environ:
            seen = f"{ray.get_gpu_ids()} of {os.environ['CUDA_VISIBLE_DEVICES']}"
            self.gate.with_name(f"gpus-{os.getpid()}").write_text(seen)
        return super().loss(rows)
"""


@pytest.fixture(autouse=True)
def _job(workspace):
    """A batch of 8, in three slices."""
    Path("job.yaml").write_text(json.dumps({**LSTM, "cluster": {"workers": "auto"}}))


def run_on(cluster, *overrides):
    return cli("train", "job.yaml", *overrides, variables={**cluster.access, **pretending(usable=0)})


def start_on(cluster, *overrides):
    """What the command says until it starts its workers."""
    variables = [f"{name}={value}" for name, value in {**cluster.access, **pretending(usable=0)}.items()]
    command = ["env", *variables, *COMMAND, "train", "job.yaml", *overrides]
    said = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        for line in driver.stderr:
            said += line
            if line.startswith("Starting"):
                kill_tree(driver.pid)
    return said


def add_node(cluster, gpus, cpus):
    return cluster.add_nodes(options=["--num-gpus", gpus, "--num-cpus", cpus])[0]


def test_auto_counts_the_gpus_that_nodes_declare_and_says_why():
    wide = ["train.batch_size=32", "train.micro_batch_size=2"]
    with Cluster(pretending(usable=0), jobs=False) as cluster:
        add_node(cluster, gpus=0, cpus=4)
        said = start_on(cluster, *wide, "run.dir=0")
        assert "Using 4 workers, one for each CPU of the cluster.\nStarting 4 workers with 1 CPU each" in said

        add_node(cluster, gpus=3, cpus=4)
        said = start_on(cluster, *wide, "run.dir=3")
        assert "Using 3 workers, one for each GPU of the cluster.\nStarting 3 workers with 1 GPU each" in said
        refused = run_on(cluster, *wide, "cluster.workers=5", "cluster.gpus_per_worker=0.6")
        assert (refused.returncode, "Waiting" in refused.stderr) == (2, False)
        assert "the 3 GPUs of the cluster can take 3" in refused.stderr

        add_node(cluster, gpus=8, cpus=8)
        said = start_on(cluster, *wide, "run.dir=11")
        assert "Using 11 workers, one for each GPU of the cluster.\nStarting 11 workers with 1 GPU each" in said

        result = run_on(cluster, "cluster.workers=32")
        assert "Using 3 workers, one for each slice: a batch of 8 makes 3 slices of 3. 8 of 11 GPUs" in result.stderr
        status = raytrain.status("run")
        assert (status.workers, status.weights_sha256) == (3, train("run.dir=unbroken").weights_sha256)


def test_a_standby_has_the_gpu_of_its_bundle_and_sees_those_of_its_node(workspace):
    Path("own.py").write_text(GPU_REPORTER)
    gate = Path("gate").absolute()
    gate.write_text("0.3")
    task = json.dumps({"kind": "own:Reporter", "args": {"gate": str(gate)}})
    command = [*COMMAND, "train", str(workspace / "job.yaml"), f"task={task}", "cluster.workers=2", "train.steps=200"]
    with Cluster({**pretending(usable=0), "CUDA_VISIBLE_DEVICES": "4,5,6"}, jobs=False) as cluster:
        node = add_node(cluster, gpus=3, cpus=3)
        with running(command, workspace / "log", {**cluster.access, **pretending(usable=0)}) as driver:
            wait_for(lambda: len(node.standbys()) == 2 or driver.poll() is not None, "two standbys")
            standbys = node.standbys()
            first = {worker.pid for worker in node.workers()}
            node.workers()[0].kill()
            gate.unlink()
            assert driver.wait() == 0, Path("log").read_text()
    for pids in (first, [standby.pid for standby in standbys]):
        assert sorted(Path(f"gpus-{pid}").read_text() for pid in pids) == ["['4'] of 4,5", "['5'] of 4,5"]


def standing_cluster(ray_finds):
    """With the worker group of cluster/raycluster.yaml, as KubeRay's autoscaler reads it."""
    spec = YAML(typ="safe").load(ROOT / "cluster" / "raycluster.yaml")["spec"]
    resources = _generate_available_node_types_from_ray_cr_spec(spec)["workers"]["resources"]
    del resources["memory"]
    return AutoscalingCluster({"workers": resources}, pretending(usable=0, ray_finds=ray_finds))


@pytest.mark.parametrize("overrides", [["cluster.accelerator_type=H100"], []])
def test_the_standing_cluster_scales_from_zero_and_the_run_takes_its_gpus(overrides):
    with standing_cluster("0:H100") as cluster:
        result = run_on(cluster, "cluster.workers=2", "cluster.wait_seconds=90", "train.steps=2", *overrides)
    assert result.returncode == 0, result.stderr
    assert "Starting 2 workers with 1 GPU" in result.stderr


def test_a_node_of_another_type_is_named_and_takes_no_worker():
    with standing_cluster("0:L4") as cluster:
        result = run_on(cluster, "cluster.accelerator_type=H100", "cluster.wait_seconds=25")
    assert result.returncode == 1
    assert (
        "for 1 worker with 1 GPU (H100); the cluster has 1 GPU and 3 CPUs and the accelerator type L4" in result.stderr
    )
