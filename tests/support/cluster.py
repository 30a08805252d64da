"""A real Ray cluster on this machine, with token authentication. Each node has its own raylet, folder and cache.

With a `network`, the head is on its bridge, and every other node is a host of its own.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.hosts import Host
from tests.support.servers import BIN, answers, free_port, kill_tree, process_tree, running, wait_for

# Ray would replace 127.0.0.1 with this machine's routable address.
LOOPBACK = "127.0.0.2"


def titled(title, processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith(title):
                found.append(process)
    return found


@dataclass
class Node:
    name: str
    process: object
    log: Path
    host: Host | None = None

    def processes(self):
        return process_tree(self.process.pid)

    def workers(self):
        return titled("ray::RayTrainWorker", self.processes())

    def in_training(self):
        """The node's one worker, if it has it.

        A standby has a worker's title too in its first second, and so has a frozen worker in its last five.
        """
        awake = [worker for worker in self.workers() if worker.status() != psutil.STATUS_STOPPED]
        return sorted(awake, key=psutil.Process.create_time)[:1]

    def standbys(self):
        return titled("ray::Standby", self.processes())

    def signal(self, number):
        kill_tree(self.process.pid, number)


class Cluster:
    def __init__(self, node_variables=None, head_cpus=0, jobs=True, network=None, hidden=()):
        """The network's hosts do not see what is in the folders `hidden`."""
        self._network = network
        self._hidden = hidden
        self._head_address = network.address if network else LOOPBACK
        self.node_variables = node_variables or {}
        self._head_cpus = head_cpus
        self._jobs = jobs
        self._token = {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self._running = contextlib.ExitStack()
        self._started = 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.address = f"{self._head_address}:{free_port()}"
        self.dashboard = f"http://127.0.0.1:{free_port()}"
        self.access = {**self._token, "RAY_ADDRESS": self.address}
        self.nodes = []
        options = ["--head", "--port", self.address.rpartition(":")[2], "--num-cpus", self._head_cpus]
        options += ["--ray-client-server-port", free_port(), f"--include-dashboard={str(self._jobs).lower()}"]
        self.head = self._start_head([*options, "--dashboard-port", self.dashboard.rpartition(":")[2]])
        self._wait(self.head)
        if self._jobs:
            wait_for(lambda: answers(f"{self.dashboard}/api/gcs_healthz"), "the dashboard")

    def kill(self):
        self._running.close()

    def add_nodes(self, count=1, options=(), variables=None, prefix=()):
        """Each has room for one worker. `prefix` is a command that the node is started through."""
        options = ["--address", self.address, "--num-cpus", 1, *options]
        added = [self._start_node(f"node-{self._started}", options, variables, prefix) for _ in range(count)]
        for node in added:
            self._wait(node)
        self.nodes += added
        return added

    def lose(self, node):
        node.signal(signal.SIGKILL)
        node.process.wait()
        self.nodes.remove(node)
        self._remove_host(node.host)

    def drain(self, node):
        """What deleting its pod does."""
        node.processes()[1 if node.host else 0].terminate()  # On a host, the first only waits for the second.
        self.nodes.remove(node)

    def retire(self, node):
        """Removes an idle node, in the way that Ray hears of at once."""
        self.drain(node)
        node.process.wait()

    def busy_nodes(self):
        return [node for node in self.nodes if node.workers()]

    def _remove_host(self, host):
        if host and host in self._network.hosts:
            self._network.remove(host)

    def _start_head(self, options):
        return self._start_node("head", options)

    def _start_node(self, name, options, variables=None, prefix=()):
        self._started += 1
        folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        self._running.callback(shutil.rmtree, folder, ignore_errors=True)
        host = None
        if self._network and name != "head":
            host = self._network.add_host(name, [folder, *self._hidden])
            self._running.callback(self._remove_host, host)
            prefix = host.command(*prefix, folder=folder)
        address = host.address if host else self._head_address
        command = [*prefix, BIN / "ray", "start", "--block", "--node-name", name, "--temp-dir", folder, *options]
        command += ["--object-store-memory", 100 << 20, "--dashboard-agent-listen-port", free_port()]
        command += ["--node-ip-address", address, "--min-worker-port", 0, "--max-worker-port", 0]
        own = {"RAY_TMPDIR": folder, "TMPDIR": folder, "RAYTRAIN_CACHE_DIR": f"{folder}/cache", "PYTHONUNBUFFERED": "1"}
        own["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        # A node gets no keys that it is not given.
        given = {"AWS_EC2_METADATA_DISABLED": "true", **self.node_variables, **(variables or {})}
        hidden = [
            f"--unset={key}" for key in os.environ if key.startswith(("AWS_", "RAY_ADDRESS")) and key not in given
        ]
        log = Path(folder, "log")
        process = self._running.enter_context(running(["env", *hidden, *command], log, {**self._token, **own, **given}))
        return Node(name, process, log, host)

    def _wait(self, node):
        wait_for(lambda: "--block" in node.log.read_text() or node.process.poll() is not None, node.name)
        assert node.process.poll() is None, node.log.read_text()


class AutoscalingCluster(Cluster):
    """Ray's own autoscaler, whose provider starts nodes on this machine. `groups` are its node types' resources.

    `node_variables` must hold those of `gpus.pretending`.
    """

    HEAD_ID = "f" * 51 + "00000"

    def __init__(self, groups, node_variables):
        super().__init__(node_variables, jobs=False)
        self._groups = groups

    def _start_head(self, options):
        from ray.autoscaler._private.kuberay.autoscaling_config import _generate_legacy_autoscaling_config_fields

        def node_type(resources, most):
            return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}

        provider = {"type": "fake_multinode", "gcs_address": self.address, "head_node_id": self.HEAD_ID}
        provider |= dict.fromkeys(["launch_multiple", "use_node_id_as_ip", "disable_node_updaters"], True)
        types = {name: node_type({**each, "object_store_memory": 100 << 20}, 2) for name, each in self._groups.items()}
        config = {
            "cluster_name": "test",
            "provider": provider,
            "head_node_type": "ray.head.default",
            "available_node_types": {"ray.head.default": node_type({"CPU": 0}, 0), **types},
            "max_workers": 2 * len(types),
            "idle_timeout_minutes": 10,
            **_generate_legacy_autoscaling_config_fields(),
        }
        file = Path(self._running.enter_context(tempfile.TemporaryDirectory()), "autoscaler.json")
        file.write_text(json.dumps(config))
        variables = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        variables |= {"RAY_CLOUD_INSTANCE_ID": self.HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": self.HEAD_ID}
        variables["PRETEND_AUTOSCALER_DEFAULTS"] = str(file)
        return self._start_node("head", [*options, "--autoscaling-config", file], variables)
