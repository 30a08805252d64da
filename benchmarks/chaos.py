"""Trains through `ray job submit` on three nodes and S3, under seeded faults, and compares with an undisturbed run.

    python benchmarks/chaos.py lm sharded
    python benchmarks/chaos.py lm --hosts --rounds 2
    python benchmarks/chaos.py classifier gan --images mnist/t10k-images-idx3-ubyte.gz

It starts its own Ray nodes, MinIO and MLflow on this machine, and needs what `make setup` installs on the PATH.
`--hosts` needs root, in a network namespace with no route out.
"""

import argparse
import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import psutil
import s3fs

import raytrain
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader
from tests.support.cluster import Cluster, Node, titled
from tests.support.hosts import Network
from tests.support.mlflow import history, only_run
from tests.support.proxy import HANG_UP, Proxy
from tests.support.runs import curve
from tests.support.servers import BIN, Minio, Mlflow, wait_for

# Each has dropout, carried state or BatchNorm, and three slices or more, so that a change of size would show.
TASKS = {
    "lm": {"extends": "demo", "model": {"hidden": 64, "layers": 2, "dropout": 0.2}, "task": {"sample_tokens": 20}},
    "sharded": {
        "extends": "demo",
        "model": {"kind": "llama", "hidden": 32, "kv_heads": 2, "dropout": 0.2},
        "task": {"sample_tokens": 20},
    },
    "classifier": {"extends": "mnist", "model": {"kind": "resnet", "layers": 8}, "task": {"crop_padding": 2}},
    "gan": {"extends": "mnist-dcgan", "model": {"width": 8}},
}
ON_TEXT = {"lm", "sharded"}
SHARED = {
    "optimizer": {"schedule": {"kind": "cosine", "steps": 10_000, "final_factor": 0.1}},
    "train": {"batch_size": 32, "micro_batch_size": 9},
    "eval": {"every_steps": 150, "max_batches": 4},
    "log": {"every_steps": 5},
    "checkpoint": {"every_steps": 25},
    "cluster": {"workers": [2, 3], "max_restarts": 1000, "hang_seconds": 12},
}
FAULTS = {
    "kill_worker": 3,
    "kill_in_save": 3,
    "lose_node": 2,
    "drain_node": 1,
    "freeze_worker": 1,
    "freeze_at_start": 1,
    "kill_standby": 1,
    "lose_cluster": 1,
    "stop_job": 1,
    "s3_outage": 2,
    "mlflow_outage": 2,
    "corrupt_checkpoint": 2,
}
NETWORK_FAULTS = {"silence_node": 1, "long_partition": 1, "short_partition": 2, "slow_link": 2}
SHRINKING = ("lose_node", "drain_node", "lose_cluster", "silence_node", "long_partition")
SHORT = ("kill_in_save", "freeze_worker", "lose_node", "s3_outage", "corrupt_checkpoint", "lose_cluster")
NODES = 3
OUTAGE_SECONDS = 8
SHORT_PARTITION_SECONDS = 4


class Chaos:
    """Injects faults into one run. Each fault is a method, and returns the time at which it struck."""

    def __init__(self, task: str, cluster: Cluster, minio: Minio, s3: Proxy, mlflow: Mlflow, seed: int) -> None:
        self.task = task
        self.cluster = cluster
        self.minio = minio
        self.s3 = s3
        self.mlflow = mlflow
        self.run = f"s3://chaos/{task}"
        self.random = random.Random(f"{seed} {task}")
        self.jobs = 0
        self.count = 0
        self._entries: list = []
        self._journal: JournalReader | None = None

    def kill_worker(self) -> float:
        self._any_worker().kill()
        return self._restarts()

    def kill_in_save(self) -> float:
        """Kills a worker that uploads a checkpoint, at one of its files or at the pointer after them."""
        tensors = ["optimizer.safetensors"]
        if self.task == "sharded":
            tensors = ["optimizer-00000-00000.safetensors", "model-00001-00000.safetensors", "part-1.json"]
        file = self.random.choice([*tensors, "state.json", "manifest.json", "latest.json"])
        killed = threading.Event()

        def kill_sender(request):
            is_due = request.command == "PUT" and request.path.endswith(file) and not killed.is_set()
            if is_due and (worker := self._sender(*request.client_address)):
                worker.kill()
                killed.set()
                return HANG_UP
            return None

        self.s3.rule = kill_sender
        wait_for(killed.is_set, "a save")
        self.s3.rule = lambda request: None
        return self._restarts()

    def freeze_worker(self) -> float:
        self._any_worker().suspend()
        return self._restarts()

    def freeze_at_start(self) -> float:
        """Freezes a standby once it has become a worker. Another is killed, so that the group is slow to start."""
        killed, frozen = self.random.sample(self._standbys(), 2)
        killed.kill()
        self._any_worker().kill()
        wait_for(lambda: titled("ray::RayTrainWorker", [frozen]), "a new worker")
        frozen.suspend()
        return self._restarts()

    def kill_standby(self) -> float:
        """Kills a standby, and then a worker."""
        self.random.choice(self._standbys()).kill()
        return self.kill_worker()

    def silence_node(self) -> float:
        node = self._any_node()
        node.host.silence()
        struck = self._restarts()
        self.cluster.lose(node)
        return struck

    def long_partition(self) -> float:
        """Cuts a node off until the run has gone on without it. The run takes it back, unless Ray has given it up."""
        node = self._any_node()
        node.host.silence()
        struck = self._restarts()
        node.host.heal()
        self._until(lambda: node.process.poll() is not None or raytrain.status(self.run).workers == NODES)
        if node.process.poll() is not None:
            self.cluster.lose(node)
        self._until(lambda: self._attempt == raytrain.status(self.run).attempts and self._steps())
        return struck

    def short_partition(self) -> float:
        host = self._any_node().host
        return self._outage(host.silence, host.heal, SHORT_PARTITION_SECONDS)

    def slow_link(self) -> float:
        host = self._any_node().host
        return self._outage(lambda: host.slow_down("8mbit"), host.heal)

    def lose_node(self) -> float:
        self.cluster.lose(self._any_node())
        return self._restarts()

    def drain_node(self) -> float:
        self.cluster.drain(self._any_node())
        return self._restarts(loses_steps=False)

    def join_node(self) -> float:
        self.cluster.add_nodes()
        return self._restarts(loses_steps=False)

    def lose_cluster(self) -> float:
        self.cluster.kill()
        struck = time.time()
        self.cluster.start()
        self.cluster.add_nodes(NODES)
        self.submit()
        self._restarts()
        return struck

    def stop_job(self) -> float:
        struck = time.time()
        self._ray_job("stop", f"{self.task}-{self.jobs}")
        assert raytrain.status(self.run).state == "stopped"
        self.submit()
        self._restarts(loses_steps=False)
        return struck

    def s3_outage(self) -> float:
        return self._outage(self.minio.kill, self.minio.start)

    def mlflow_outage(self) -> float:
        return self._outage(self.mlflow.kill, self.mlflow.start)

    def corrupt_checkpoint(self) -> float:
        workers = self._workers()
        for worker in workers:
            worker.suspend()
        time.sleep(1)  # An upload that was under way lands first.
        checkpoints = RunFolder.open(self.run).checkpoints
        name, _ = next(checkpoints.committed())
        folder = checkpoints.location(name)
        file = folder / self.random.choice([each for each in folder.names() if each.startswith(("model", "optimizer"))])
        content = bytearray(file.read())
        content[self.random.randrange(len(content))] ^= 1
        file.write(bytes(content))
        assert not raytrain.verify(self.run)["sound"]
        for worker in workers:
            worker.kill()
        struck = self._restarts()
        assert any(entry.attempt == self._attempt and "checksum" in (entry.text or "") for entry in self._entries)
        return struck

    def inject(self, fault: str) -> None:
        time.sleep(self.random.uniform(0, 2))
        before = self._attempt
        struck = getattr(self, fault)()
        self._until(lambda: any(entry.time > struck for entry in self._steps()))
        logged = [entry for entry in self._entries if "train/loss" in entry.metrics and entry.time > struck]
        steps = [entry for entry in logged if entry.attempt > before or self._attempt == before]
        self.count += 1
        status = raytrain.status(self.run)
        print(
            f"{self.task} {self.count:3d} {fault:<18} next logged step after {steps[0].time - struck:5.1f} s: "
            f"step {steps[0].step}, attempt {status.attempts}, {status.workers} workers",
            flush=True,
        )
        self.until_saved()

    def submit(self, steps: int = 1_000_000, wait: bool = False) -> None:
        self.jobs += 1
        options = ["--working-dir", ".", "--submission-id", f"{self.task}-{self.jobs}"]
        if not wait:
            options.append("--no-wait")
        options += ["--runtime-env-json", json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"}})]
        self._ray_job("submit", *options, "--", "exec", "raytrain", "train", "job.yaml", f"train.steps={steps}")

    def until_saved(self) -> None:
        """Waits for a new checkpoint, so that the run gets further between faults and has one to fall back on."""

        def saved() -> bool:
            names = [name for name, _ in RunFolder.open(self.run).checkpoints.committed()]
            return len(names) > 1 and names[0].attempt == self._attempt

        self._until(saved)

    @property
    def _attempt(self) -> int:
        return self._entries[-1].attempt if self._entries else 0

    def _steps(self) -> list:
        return [entry for entry in self._entries if entry.attempt == self._attempt and "train/loss" in entry.metrics]

    def _restarts(self, loses_steps: bool = True) -> float:
        """Waits until a new attempt has logged a step, and returns the time at which the wait began."""
        struck = time.time()
        before = self._attempt
        self._until(lambda: self._attempt > before and self._steps())
        # An attempt before that may have got further than these, and lost its steps to a fault of its own.
        reached = {entry.attempt: entry.step for entry in self._entries}
        for start in [entry for entry in self._entries if entry.kind == "started" and entry.attempt > before]:
            is_seamless = start.step >= reached.get(start.attempt - 1, 0)
            assert loses_steps or is_seamless, f"Steps were trained twice:\n{self._recent_events()}"
        return struck

    def _recent_events(self) -> str:
        last = {entry.attempt: entry.step for entry in self._entries}
        events = [entry for entry in self._entries if entry.kind in ("restart", "started", "warning")][-10:]
        return "\n".join(
            f"attempt {event.attempt}, steps {event.step} to {last[event.attempt]}: {event.text}" for event in events
        )

    def _outage(self, begin, end, seconds: float = OUTAGE_SECONDS) -> float:
        begin()
        struck = time.time()
        before = self._attempt
        time.sleep(seconds)
        end()
        back = time.time()
        self._until(lambda: any(entry.time > back for entry in self._steps()))
        assert self._attempt == before, f"An outage restarted the workers:\n{self._recent_events()}"
        return struck

    def _until(self, condition):
        def met():
            with contextlib.suppress(raytrain.InputError):  # Until the job has made the run folder.
                self._journal = self._journal or JournalReader(RunFolder.open(self.run))
                self._entries += self._journal.new_entries()
                error = raytrain.status(self.run).error
                assert not error, error
                return condition()
            return None

        try:
            return wait_for(met, "the run", seconds=300, pause=1)
        except AssertionError:
            print(self._ray_job("logs", f"{self.task}-{self.jobs}"))
            raise

    def _workers(self) -> list[psutil.Process]:
        return [worker for node in self.cluster.nodes for worker in node.in_training()]

    def _standbys(self) -> list[psutil.Process]:
        nodes = self.cluster.busy_nodes()
        self._until(lambda: all(node.standbys() for node in nodes))
        return [standby for node in nodes for standby in node.standbys()]

    def _sender(self, address: str, port: int) -> psutil.Process | None:
        """Finds the worker at the other end of a connection to S3."""
        for node in self.cluster.nodes:
            for worker in node.in_training():
                if node.host and node.host.relayed_address == address:
                    return worker
                if not node.host and port in [connection.laddr.port for connection in worker.net_connections()]:
                    return worker
        return None

    def _any_node(self) -> Node:
        return self.random.choice(self.cluster.busy_nodes())

    def _any_worker(self) -> psutil.Process:
        return self.random.choice(self._workers())

    def _ray_job(self, verb: str, *arguments: str) -> str:
        command = [BIN / "ray", "job", verb, "--address", self.cluster.dashboard, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **self.cluster.access})
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


def write_config(chaos: Chaos, images: str | None) -> None:
    tracking = {"uri": chaos.mlflow.url, "experiment": chaos.task}
    config = {**TASKS[chaos.task], **SHARED, "run": {"dir": chaos.run}, "tracking": tracking}
    config["train"] = {**config["train"], "shard_model": chaos.task == "sharded"}
    if chaos.task not in ON_TEXT:
        config["data"] = {"train": images}
    Path("job.yaml").write_text(json.dumps(config))


def disturb(chaos: Chaos, faults: list[str], grows: bool, limit: float) -> raytrain.Status:
    """The run has no end while the faults strike. It is then stopped, and resumed to a limit just ahead."""
    chaos.random.shuffle(faults)
    chaos.submit()
    chaos.until_saved()
    for index, fault in enumerate(faults, 1):
        if chaos.count >= limit:
            break
        if grows and fault in SHRINKING and len(chaos.cluster.nodes) < NODES:
            chaos.inject("join_node")
        chaos.inject(fault)
        if grows and len(chaos.cluster.nodes) < NODES and (index == len(faults) or chaos.random.random() < 0.4):
            chaos.inject("join_node")
    chaos.submit(raytrain.stop(chaos.run).step + 10, wait=True)
    return raytrain.status(chaos.run)


def compare(chaos: Chaos, status: raytrain.Status, scratch: Path) -> None:
    """Trains the same config undisturbed, and requires the same weights and the same curves in MLflow."""
    calm = {"run.dir": scratch / chaos.task, "data.dir": scratch / "prepared", "train.steps": status.step}
    undisturbed = raytrain.train("job.yaml", calm, "cluster.launcher=local", "tracking.uri=none", quiet=True)
    assert (status.state, status.weights_sha256) == ("finished", undisturbed.weights_sha256), "The weights differ"
    client, run = only_run(chaos.mlflow.url, chaos.task)
    assert run.info.status == "FINISHED"
    names = [name for name in undisturbed.metrics if not name.startswith("speed/") and name in run.data.metrics]
    assert {"train/loss", "valid/loss"} <= set(names)
    for name in names:
        assert history(client, run, name) == list(curve(name, calm["run.dir"]).items()), f"{name} differs in MLflow"
    print(
        f"{chaos.task}: after {chaos.count} faults, {status.attempts} attempts and {status.step} steps, the weights "
        f"are equal ({status.weights_sha256[:12]}), and so are {len(names)} curves in one MLflow run.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--images", type=os.path.abspath, help="data.train for the classifier and the GAN")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="six faults")
    parser.add_argument("--hosts", action="store_true", help="put each node in namespaces, and add network faults")
    parser.add_argument("--rounds", type=int, default=1, help="how many times each fault's share is injected")
    parser.add_argument("--limit", type=int, default=math.inf, help="end once this many faults have struck")
    options = parser.parse_args()
    if set(options.tasks) - ON_TEXT and not options.images:
        parser.error("The classifier and the GAN need --images.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in ("minio", "mlflow", "job"):
            (scratch / name).mkdir()
        os.chdir(scratch / "job")
        minio = stack.enter_context(Minio(scratch / "minio"))
        mlflow = stack.enter_context(Mlflow(scratch / "mlflow"))
        s3 = stack.enter_context(Proxy(minio.url))
        os.environ.update(minio.variables)
        s3fs.S3FileSystem().mkdir("chaos")
        network = stack.enter_context(Network()) if options.hosts else None
        variables = {**minio.variables, "AWS_ENDPOINT_URL": network.expose(s3.url) if network else s3.url}
        shares = Counter(SHORT) if options.short else Counter(FAULTS | (NETWORK_FAULTS if network else {}))
        for task in options.tasks:
            with Cluster(variables, network=network, hidden=[scratch]) as cluster:
                cluster.add_nodes(NODES)
                chaos = Chaos(task, cluster, minio, s3, mlflow, options.seed)
                write_config(chaos, options.images)
                faults = list(shares.elements()) * options.rounds
                status = disturb(chaos, faults, grows=not options.short, limit=options.limit)
            compare(chaos, status, scratch)


if __name__ == "__main__":
    main()
