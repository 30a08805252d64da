"""The promise, through the command line, on a real Ray cluster with MinIO and an MLflow server."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import raytrain
from raytrain.storage.location import Location
from tests.support import servers
from tests.support.cluster import Cluster
from tests.support.images import coloured
from tests.support.mlflow import history, only_run
from tests.support.runs import COMMAND, LSTM, cli, curve, snapshot, train
from tests.support.servers import kill_tree, wait_for
from tests.support.toys import toy

pytestmark = pytest.mark.usefixtures("corpus")
STEPS = 50


@pytest.fixture(scope="module")
def ray_head(request):
    try:
        keys = request.getfixturevalue("minio")
    except pytest.skip.Exception:
        keys = {}
    with Cluster(keys, head_cpus=3, jobs=False) as cluster:
        yield cluster.access


@pytest.fixture
def cluster(ray_head, monkeypatch):
    for name, value in ray_head.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def job(workspace, mlflow_server):
    """Writes job.yaml. Returns a check that the run ended as an unbroken one in a single process does."""
    unbroken = train("run.dir=unbroken", f"train.steps={STEPS}", "data.dir=own")
    config = {
        **LSTM,
        "task": {"kind": "tests.support.toys:Gated", "args": {"gate": str(workspace / "gate")}},
        "train": {**LSTM["train"], "steps": STEPS},
        "checkpoint": {"every_steps": 7},
        "cluster": {"workers": 2},
        "tracking": {"uri": mlflow_server, "experiment": workspace.name},
    }
    Path("job.yaml").write_text(json.dumps(config))

    def check(output, workers, attempts):
        status = json.loads(output)
        assert (status["state"], status["workers"], status["attempts"]) == ("finished", workers, attempts)
        assert status["weights_sha256"] == unbroken.weights_sha256
        client, run = only_run(mlflow_server, workspace.name)
        assert run.info.status == "FINISHED"
        for name in ("train/loss", "valid/perplexity", "test/loss"):
            assert history(client, run, name) == list(curve(name, "unbroken").items())

    return check


def finish(*overrides):
    result = cli("train", "job.yaml", "--json", *overrides)
    assert result.returncode == 0, result.stderr
    return result


@contextlib.contextmanager
def held_mid_epoch(*overrides):
    """A job that has saved step 28 and waits in step 33. Yields its driver and its workers' process ids."""
    Path("gate").touch()
    command = [*COMMAND, "train", "job.yaml", "--json", *overrides]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True, start_new_session=True) as driver:
        try:
            wait_for(lambda: len(list(Path().glob("waiting-*"))) == 2 or driver.poll() is not None, "the workers")
            assert driver.poll() is None, driver.stderr.read()
            wait_for(lambda: raytrain.status("run").checkpoint_step == 28 and 32 in curve("train/loss"), "the save")
            yield driver, [int(path.name.partition("-")[2]) for path in Path().glob("waiting-*")]
        finally:
            if driver.poll() is None:
                kill_tree(driver.pid)


def noise(result):
    """The lines of standard error that are not raytrain's own progress."""
    expected = ("Preparing", "Joining", "Starting", "Training", "Testing", "epoch ", "See the curves")
    return [line for line in result.stderr.splitlines() if not line.startswith(expected)]


@pytest.mark.clusters
def test_an_unbroken_run_on_one_worker(cluster, job):
    result = finish("cluster.workers=1")
    job(result.stdout, workers=1, attempts=1)
    assert noise(result) == []


@pytest.mark.clusters
def test_a_worker_killed_mid_epoch_is_replaced(cluster, job):
    with held_mid_epoch() as (driver, workers):
        os.kill(workers[0], signal.SIGKILL)
        Path("gate").unlink()
        output, errors = driver.communicate()
    job(output, workers=2, attempts=2)
    assert "Resuming at step 28" in errors


@pytest.mark.clusters
def test_a_job_killed_whole_resumes_on_three_workers(cluster, job):
    with held_mid_epoch() as (driver, workers):
        for pid in (driver.pid, *workers):
            kill_tree(pid)
    assert raytrain.status("run").state == "lost"
    Path("gate").unlink()
    job(finish("cluster.workers=3").stdout, workers=3, attempts=2)


@pytest.mark.clusters
def test_an_unbroken_run_on_two_workers_with_the_run_and_the_data_on_s3(cluster, job, bucket, minio):
    for name in ("train", "valid", "test"):
        Location.of(f"{bucket}/{name}.txt").write(Path(f"{name}.txt").read_bytes())
    before = snapshot()
    result = finish(
        f"run.dir={bucket}/run", *(f"data.{name}={bucket}/{name}.txt" for name in ("train", "valid", "test"))
    )
    job(result.stdout, workers=2, attempts=1)
    assert noise(result) == []
    assert snapshot() == before
    written = b"".join(file.read() for file in Location.of(bucket).files()) + result.stderr.encode()
    assert all(minio[key].encode() not in written for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))


def test_ctrl_c_saves_on_a_private_ray_instance(job, cold_start):
    with held_mid_epoch() as (driver, _):
        os.killpg(driver.pid, signal.SIGINT)
        next(line for line in driver.stderr if line.startswith("Saving and stopping"))
        beats = set()  # The workers hear of it well within the time between two heartbeats.
        wait_for(
            lambda: beats.add(Path("run/attempts/0001/heartbeat.json").read_text()) or len(beats) > 2, "heartbeats"
        )
        Path("gate").unlink()
        _, errors = driver.communicate()
    assert driver.returncode == 130
    status = raytrain.status("run")
    assert (status.state, status.checkpoint_step) == ("stopped", max(curve("train/loss")))
    assert f"Saved at step {status.step}" in errors
    job(finish("cluster.launcher=local").stdout, workers=1, attempts=2)


@pytest.mark.clusters
def test_a_workers_error_is_shown_once_as_itself_and_not_retried(cluster):
    Path("job.yaml").write_text(json.dumps({**toy("Faulty", rank=1), "cluster": {"workers": 2}}))
    result = cli("train", "job.yaml")
    assert result.returncode == 1
    assert result.stderr.count("ZeroDivisionError: the task's own bug") == 1
    assert "toys.py" in result.stderr
    assert "site-packages/ray" not in result.stderr
    status = raytrain.status("run")
    assert (status.state, status.attempts) == ("failed", 1)
    assert [line.text for line in raytrain.logs("run", worker=1) if "about" in line.text] == ["about to fail"]
    assert "toys.py" in status.error


@pytest.mark.clusters
def test_a_machines_error_is_retried_until_it_recurs_at_one_step(cluster, workspace):
    config = toy("Flaky", epochs=[0.3, 0.3], count_file=str(workspace / "count"))
    Path("job.yaml").write_text(json.dumps({**config, "cluster": {"workers": 2}}))
    result = cli("train", "job.yaml")
    assert (result.returncode, raytrain.status("run").attempts) == (1, 2)
    assert "raised RuntimeError at step 4" in result.stderr
    assert result.stderr.count("RuntimeError: CUDA error") == 1
    assert "uncorrectable ECC error" in " ".join(line.text for line in raytrain.logs("run"))


@pytest.mark.clusters
def test_an_error_of_nccls_own_is_not_taken_for_a_death_while_the_other_worker_waits(cluster):
    text = "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"
    config = toy("Raising", error="DistBackendError", text=text, rank=1)
    Path("job.yaml").write_text(json.dumps({**config, "cluster": {"workers": 2}}))
    result = cli("train", "job.yaml")
    status = raytrain.status("run")
    assert (result.returncode, status.attempts) == (1, 2)
    assert text in status.error
    assert "died" not in result.stderr


@pytest.mark.clusters
def test_a_cluster_without_room_is_described_and_nothing_is_written(cluster):
    Path("job.yaml").write_text(json.dumps({**LSTM, "cluster": {"workers": 4, "wait_seconds": 1}}))
    before = snapshot()
    result = cli("train", "job.yaml")
    assert result.returncode == 1
    assert "Waited 1 s for 4 workers with 1 CPU each; the cluster has 3 CPUs" in result.stderr
    assert "1 of 4 workers will be idle" in result.stderr
    assert snapshot() == before


def test_torchrun_runs_the_same_engine(job):
    command = [servers.BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={servers.free_port()}", "-m", "raytrain", "train", "job.yaml", "--json"]
    job(subprocess.run(command, capture_output=True, text=True, check=True).stdout, workers=2, attempts=1)


@pytest.mark.clusters
def test_text_and_images_prepared_by_ray_tasks_have_the_fingerprint_of_one_process(cluster, bucket):
    for index, (image, label) in enumerate(zip(*coloured(12, 0), strict=True)):
        Path("photos", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/{index}.png")
    for data in ({"train": "train.txt", "tokenizer": "bpe"}, {"kind": "images", "train": "photos", "size": 6}):
        Path("job.yaml").write_text(json.dumps({"data": {**data, "part_mb": 0.001, "workers": 3, "dir": bucket}}))
        result = cli("prepare", "job.yaml", "--json")
        assert "Preparing with 3 tasks" in result.stderr
        assert json.loads(result.stdout)["fingerprint"] == raytrain.prepare({"data": data})["fingerprint"]
    Path("train.txt").write_bytes(b"fine\n" * 900 + b"\xff")
    result = cli("prepare", "demo", "data.train=train.txt", "data.part_mb=0.001")
    assert (result.returncode, "train.txt:901: the byte 0xff is not" in result.stderr) == (2, True)
    assert "Traceback" not in result.stderr
