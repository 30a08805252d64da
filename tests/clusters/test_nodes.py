"""Nodes that come, go, hang, or are not set up as the driver is."""

import json
import shutil
import subprocess

import pytest

import raytrain
from tests.support.mlflow import history
from tests.support.runs import cli
from tests.support.servers import require, wait_for

pytestmark = pytest.mark.clusters


def test_growing_and_a_drain_notice_lose_no_step_and_use_no_restart(cluster, job):
    """A node with a wrong key joins as well, and disturbs nothing."""
    job.start("cluster.workers=[1,3]", "cluster.max_restarts=0")
    assert job.trains(attempt=1).workers == 2
    (wrong,) = cluster.add_nodes(variables={"AWS_SECRET_ACCESS_KEY": "not-the-secret"})
    job.says(f"The node {wrong.name} has no access")
    cluster.add_nodes()
    assert job.trains(attempt=2).workers == 3
    names = [node.name for node in cluster.busy_nodes()]
    leaving = cluster.busy_nodes()[0]
    cluster.drain(leaving)
    assert job.trains(attempt=3).workers == 2
    assert job.ends() == 0
    job.require_equal_to_an_unbroken_run()
    assert job.steps_trained() == sorted(set(job.steps_trained()))
    client, run = job.mlflow()
    assert {workers for _, workers in history(client, run, "cluster/workers")} == {2, 3}
    assert f"{leaving.name} will be taken away" in run.data.tags["raytrain.attempt.0003"]
    assert all(f"system/{name}/cpu_utilization_percentage" in run.data.metrics for name in names)


def test_a_drain_notice_in_a_long_evaluation_saves_and_the_run_waits_for_a_node_until_it_is_stopped(cluster, job):
    job.start("task.args.when=evaluate", "cluster.max_restarts=0")
    job.gate.write_text("3")
    job.until(job.gate.with_name("slowed").exists, "the evaluation")
    cluster.drain(cluster.nodes[0])
    job.until(lambda: "Waiting for room for 2 workers" in (raytrain.status(job.run).waiting or ""), "the wait")
    status = raytrain.status(job.run)
    assert (status.state, status.checkpoint_step, status.best_step) == ("running", 300, None)
    assert raytrain.stop(job.run).state == "stopped"
    assert job.ends() == 0
    assert job.mlflow()[1].info.status == "KILLED"
    job.start("task.args.when=evaluate", "cluster.launcher=local")
    assert job.ends() == 0
    job.require_equal_to_an_unbroken_run()


def test_a_stuck_worker_is_named_and_replaced_and_a_node_that_stays_lost_ends_the_run(cluster, job):
    job.start("task.args.rank=1", "cluster.hang_seconds=5", "cluster.wait_seconds=4")
    job.trains(attempt=1)
    job.gate.write_text("1000")
    job.says("has been stuck for 5 s")
    job.gate.write_text("0.3")
    assert "Worker 1 on node-" in job.log
    assert "in loss (toys.py:" in job.log
    job.trains(attempt=2)
    lost = cluster.nodes[0]
    cluster.lose(lost)
    job.process.wait()
    assert job.ends() == 1
    assert f"Lost the node {lost.name}. Restart 2 of 10." in job.log
    assert "Waited 4 s for 2 workers with 1 CPU each" in raytrain.status(job.run).error
    assert job.mlflow()[1].info.status == "FAILED"


def test_standbys_take_over_and_a_worker_that_freezes_before_its_function_is_replaced(cluster, job):
    """One standby is lost, so a new process starts beside the other."""
    job.start("cluster.hang_seconds=15", "checkpoint.every_steps=5")
    job.gate.write_text("0.5")
    job.trains(attempt=1)
    first, second = cluster.nodes
    (standby,) = job.until(first.standbys, "a standby")
    job.until(second.standbys, "another")[0].kill()
    job.until(lambda: standby.cpu_percent(interval=1) < 3 and standby.status() == "sleeping", "its imports")
    assert (first.standbys(), len(first.workers())) == ([standby], 1)
    first.workers()[0].kill()
    job.trains(attempt=2)
    assert job.until(first.in_training, "its worker") == [standby]

    job.until(second.standbys, "a new standby")[0].kill()
    (old,) = second.in_training()
    old.kill()
    frozen = wait_for(lambda: set(second.workers()) - {old}, "a new worker", pause=0.005).pop()
    frozen.suspend()
    job.says("has not answered for 30 s as it started. Restart 3 of 10.")
    job.trains(attempt=3)
    assert job.ends() == 0
    job.require_equal_to_an_unbroken_run()
    wait_for(lambda: not any(node.standbys() or node.workers() for node in cluster.nodes), "all processes to end")


def refusal(*overrides):
    """What a launch says that must fail before any attempt."""
    result = cli("train", "job.yaml", "cluster.workers=1", "cluster.resources={odd: 1}", *overrides)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
    return result.stderr


def test_a_node_that_lacks_the_keys_the_data_or_the_folder_is_named_before_step_1(cluster, job, workspace):
    disk = workspace / "disk"
    disk.mkdir()
    hide = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {disk} && exec "$@"', "-"]
    require(shutil.which("unshare") and subprocess.run([*hide, "true"]).returncode == 0, "The right to mount")
    keyless = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "WARM_PYTHON": ""}  # A fork would see the disk.
    (node,) = cluster.add_nodes(options=["--resources", json.dumps({"odd": 1})], variables=keyless, prefix=hide)

    message = refusal()
    assert f"The node {node.name} has no access" in message
    assert "AWS_ACCESS_KEY_ID" in message
    assert raytrain.status(job.run).attempts == 0
    assert f"{node.name} does not see the driver's {disk}/run. Put run.dir on S3" in refusal("run.dir=disk/run")
    assert f"{node.name} does not see the data in {disk}" in refusal("run.dir=run", "data.dir=disk/data")


def test_a_job_that_asks_for_what_the_cluster_lacks_says_what_there_is(job):
    result = cli("train", "job.yaml", "cluster.accelerator_type=H100", "cluster.wait_seconds=3")
    assert result.returncode == 1
    assert "Waiting for room for 2 workers with 1 GPU (H100) each" in result.stderr
    assert "Waited 3 s for 2 workers with 1 GPU (H100) each; the cluster has 0 GPUs" in result.stderr
