"""Nodes that are hosts of their own, whose names resolve to the wrong address and whose network fails."""

import time

import pytest

import raytrain
from tests.support.cluster import Cluster
from tests.support.hosts import Network

pytestmark = pytest.mark.clusters


@pytest.fixture
def cluster(minio, monkeypatch, workspace):
    """One host's name resolves to 127.0.1.1, and the other's to a second interface. Neither sees the workspace."""
    with Network() as network:
        variables = {**minio, "AWS_ENDPOINT_URL": network.expose(minio["AWS_ENDPOINT_URL"])}
        with Cluster(variables, jobs=False, network=network, hidden=[workspace]) as cluster:
            _, second = cluster.add_nodes(2)
            second.host.add_interface("docker0", "172.17.0.1")
            second.host.resolve_own_name("172.17.0.1")
            for name, value in cluster.access.items():
                monkeypatch.setenv(name, value)
            yield cluster


@pytest.mark.timeout(600)
def test_a_run_waits_out_a_short_partition_leaves_a_silent_node_and_takes_it_back(cluster, job):
    job.start("cluster.workers=[1,2]", "checkpoint.every_steps=5")
    assert job.trains(attempt=1).workers == 2
    host = cluster.nodes[0].host
    host.silence()
    time.sleep(3)
    host.heal()
    host.slow_down("2mbit")
    step = raytrain.status(job.run).step
    job.until(lambda: raytrain.status(job.run).step > step + 10, "steps over a slow link")
    assert raytrain.status(job.run).attempts == 1

    job.gate.write_text("0.5")
    (cut_off,) = cluster.nodes[0].workers()
    host.silence()
    job.says(f"Lost the node {host.name}. Restart 1 of 10.")
    job.says("Starting 1 worker")
    host.heal()
    assert job.trains(attempt=3).workers == 2
    assert not cut_off.is_running()
    assert job.ends() == 0
    job.require_equal_to_an_unbroken_run()
    assert "Restart 2" not in job.log
