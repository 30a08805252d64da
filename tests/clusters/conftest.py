"""One head and two nodes serve these tests, with MinIO and an MLflow server. The head takes no worker."""

import json
import subprocess
import threading
from pathlib import Path

import pytest

import raytrain
from tests.support.cluster import Cluster
from tests.support.mlflow import history, only_run
from tests.support.runs import COMMAND, LSTM, curve, entries, train
from tests.support.servers import kill_tree, wait_for

STEPS = 300


@pytest.fixture(scope="module")
def shared_cluster(minio):
    with Cluster(minio) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    """A test may add and remove nodes. It finds two sound ones."""
    shared_cluster.add_nodes(2 - len(shared_cluster.nodes))
    sound = list(shared_cluster.nodes)
    for name, value in shared_cluster.access.items():
        monkeypatch.setenv(name, value)
    yield shared_cluster
    for node in [node for node in shared_cluster.nodes if node not in sound]:
        shared_cluster.retire(node)


class Job:
    """A small language model on S3. It is slow while the file `gate` exists, and saves only when it must."""

    def __init__(self, run, tracking, gate):
        self.run = run
        self.tracking = tracking
        self.gate = gate
        self.config = {
            **LSTM,
            "run": {"dir": run},
            "task": {"kind": "tests.support.toys:Slowed", "args": {"gate": str(self.gate)}},
            "train": {**LSTM["train"], "steps": STEPS},
            "eval": {"every_steps": STEPS},
            "checkpoint": {"every_seconds": None},
            "cluster": {"workers": 2},
            "tracking": tracking,
        }
        Path("job.yaml").write_text(json.dumps(self.config))
        self.process = None
        self.log = ""

    def start(self, *overrides, command=(*COMMAND, "train", "job.yaml")):
        self.gate.write_text("0.15")
        self.process = subprocess.Popen([*command, *overrides], stdout=-1, stderr=subprocess.STDOUT, text=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.log += line

    def until(self, condition, what):
        def met():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.log
            return result

        return wait_for(met, what, pause=0.3)

    def says(self, text):
        self.until(lambda: text in self.log, text)

    def trains(self, attempt):
        """Waits for that attempt's first steps."""
        self.says("Starting")
        self.until(lambda: any(each.attempt == attempt and each.metrics for each in entries(self.run)), "a step")
        return raytrain.status(self.run)

    def ends(self):
        self.gate.unlink(missing_ok=True)
        self.process.wait()
        self._reader.join()
        return self.process.returncode

    def steps_trained(self):
        return [each.step for each in entries(self.run) if "train/loss" in each.metrics]

    def mlflow(self):
        return only_run(*self.tracking.values())

    def require_equal_to_an_unbroken_run(self):
        unbroken = train("run.dir=unbroken", f"train.steps={STEPS}", f"eval.every_steps={STEPS}")
        status = raytrain.status(self.run)
        client, run = self.mlflow()
        assert (status.state, run.info.status) == ("finished", "FINISHED"), self.log
        assert status.weights_sha256 == unbroken.weights_sha256
        assert history(client, run, "train/loss") == list(curve("train/loss", "unbroken").items())
        assert "Traceback" not in self.log


@pytest.fixture
def job(cluster, corpus, bucket, mlflow_server, workspace, tmp_path_factory):
    gate = tmp_path_factory.mktemp("seen-by-all") / "gate"
    job = Job(f"{bucket}/run", {"uri": mlflow_server, "experiment": workspace.name}, gate)
    yield job
    print(job.log)
    if job.process and job.process.poll() is None:
        kill_tree(job.process.pid)
