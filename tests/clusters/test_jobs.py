"""`ray job submit`, `raytrain submit`, and the entrypoint of a KubeRay manifest."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

import raytrain
from raytrain.launch.remote.pods import FOLDER
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from tests.support.cluster import Cluster
from tests.support.kubernetes import mount, pods_of, submit_command
from tests.support.runs import COMMAND, cli
from tests.support.servers import BIN, kill_tree, wait_for

pytestmark = pytest.mark.clusters
# A task of the user's own, which fails unless the job's variables reach it.
OWN_TASK = """
import os
from tests.support.toys import Slowed

class Own(Slowed):
    def loss(self, rows):
        assert os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] == "0.3"
        assert open("words.list").read() == "sent too"
        return super().loss(rows)
"""
ENVIRONMENT = {"env_vars": {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3"}}


def ray_job(cluster, verb, *arguments):
    return [BIN / "ray", "job", verb, "--address", cluster.dashboard, *arguments]


def write_project(job):
    Path("project").mkdir()
    Path("project/own.py").write_text(OWN_TASK)
    Path("project/job.yaml").write_text(json.dumps({"extends": "../job.yaml"}))
    Path("job.yaml").write_text(json.dumps({**job.config, "task": {**job.config["task"], "kind": "own:Own"}}))
    Path("words.list").write_text("sent too")


def test_ray_job_stop_saves_and_raytrain_submit_resumes(cluster, job, minio):
    write_project(job)
    environment = {"env_vars": {**ENVIRONMENT["env_vars"], "RAY_JOB_STOP_WAIT_TIME_S": "60"}}
    options = ["--working-dir", ".", "--runtime-env-json", json.dumps(environment), "--submission-id", "first"]
    job.start(command=ray_job(cluster, "submit", *options, "--", "exec", "raytrain", "train", "project/job.yaml"))
    job.trains(attempt=1)
    subprocess.run(ray_job(cluster, "stop", "first"), check=True, capture_output=True)
    job.process.wait()
    stopped = raytrain.status(job.run)
    assert (stopped.state, stopped.checkpoint_step) == ("stopped", job.steps_trained()[-1])
    assert job.mlflow()[1].info.status == "KILLED"

    job.ends()
    Path(".gitignore").write_text("*.txt\n*.yaml\n")
    status = raytrain.submit("project/job.yaml", address=cluster.dashboard, runtime_env=ENVIRONMENT, working_dir=".")
    assert (status.state, status.job_status, status.attempts) == ("finished", "SUCCEEDED", 2)
    job.require_equal_to_an_unbroken_run()
    written = b"".join(file.read() for file in Location.of(job.run).files()).decode(errors="replace")
    tracked = str(job.mlflow()[1].to_dictionary())
    for secret in (minio["AWS_ACCESS_KEY_ID"], minio["AWS_SECRET_ACCESS_KEY"], cluster.access["RAY_AUTH_TOKEN"]):
        assert secret not in written + tracked + job.log


def test_a_job_whose_run_would_be_lost_fails(cluster, job):
    command = ray_job(cluster, "submit", "--working-dir", ".", "--", "raytrain", "train", "job.yaml", "run.dir=runs/a")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert "run.dir is runs/a, which would be in the job's temporary folder" in result.stdout


def test_submit_explains_a_wrong_token_and_passes_a_jobs_refusal_on(cluster, job):
    arguments = ["submit", "job.yaml", "--address", cluster.dashboard]
    wrong = cli(*arguments, variables={"RAY_AUTH_TOKEN": "not-the-token"})
    assert (wrong.returncode, "RAY_AUTH_TOKEN" in wrong.stderr, wrong.stderr.count("\n")) == (2, True, 1)
    refused = cli(*arguments, "run.dir=s3://no-such-bucket/run", "--retries", "2")
    assert (refused.returncode, refused.stderr.count("no such bucket")) == (2, 1), refused.stderr


def test_the_rendered_entrypoints_prepare_and_train(cluster, job, bucket, workspace):
    sources = []
    for split in ("train", "valid", "test"):
        Location.of(f"{bucket}/{split}.txt").copy_from(Location.of(f"{split}.txt"))
        sources.append(f"data.{split}={bucket}/{split}.txt")
    Path("beside.py").write_text("from tests.support.toys import Slowed as Task\n")
    overrides = [*sources, "cluster.gpus_per_worker=0", "task.kind=beside:Task", f"task.args.gate={job.gate}"]
    for flags in (["--prepare"], []):
        text = subprocess.run([*COMMAND, "k8s", "job.yaml", *overrides, *flags], capture_output=True, check=True).stdout
        config_map, ray_job = YAML(typ="safe").load_all(text)
        pod = workspace / f"pod{len(flags)}"
        mount(config_map, pods_of(ray_job)[0], pod)
        command = submit_command(ray_job, cluster.dashboard).replace(FOLDER, str(pod))
        job.start(command=["bash", "-ce", f"PATH={BIN}:$PATH; {command}"])
        assert job.ends() == 0
    assert len(re.findall("Preparing the data", job.log)) == 1
    job.require_equal_to_an_unbroken_run()


def test_stop_ends_a_job_that_ray_has_not_started(cluster, job):
    from ray.job_submission import JobSubmissionClient

    client = JobSubmissionClient(cluster.dashboard)
    sent = raytrain.submit("job.yaml", address=cluster.dashboard, wait=False)
    assert raytrain.stop(job.run).state == "stopped"
    wait_for(lambda: client.get_job_status(sent.job_id).is_terminal(), "the job's end")
    assert client.get_job_status(sent.job_id) == "STOPPED"
    assert Location.of(job.run).names() == []


def test_stop_ends_a_new_run_that_is_waiting_for_workers(cluster, job):
    job.start("cluster.resources={absent: 1}")
    job.says("Waiting for")
    assert raytrain.stop(job.run).state == "stopped"
    assert job.ends() == 0
    assert Location.of(job.run).names() == []


def kill_driver(job):
    driver = RunFolder.open(job.run).attempts.newest()[1].driver
    os.kill(driver.pid, signal.SIGKILL)
    wait_for(driver.is_known_dead, "the driver's end")


def test_a_job_that_nobody_waits_for_replaces_a_killed_driver_and_stops_between_two(cluster, job, monkeypatch):
    from ray.job_submission import JobSubmissionClient

    job.gate.write_text("0.15")
    sent = raytrain.submit("job.yaml", address=cluster.dashboard, retries=3, wait=False)
    wait_for(lambda: RunFolder(Location.of(job.run)).attempts.newest(), "an attempt", pause=0.3)
    kill_driver(job)
    wait_for(lambda: "retry 1 of 3" in (raytrain.status(job.run).waiting or ""), "the retry")
    monkeypatch.setenv("RAYTRAIN_CACHE_DIR", "elsewhere")  # As on a machine that does not know the dashboard.
    assert raytrain.stop(job.run).state == "stopped"
    client = JobSubmissionClient(cluster.dashboard)
    wait_for(lambda: client.get_job_status(sent.job_id).is_terminal(), "the job's end")
    assert (client.get_job_status(sent.job_id), raytrain.status(job.run).state) == ("SUCCEEDED", "stopped")
    assert "Retry 2" not in client.get_job_logs(sent.job_id)


class ReplacedHead(Cluster):
    """A head that trains by itself, and whose successor has its dashboard's address, as behind a Service."""

    url = None

    def _start_head(self, options):
        self.dashboard = self.url = self.url or self.dashboard
        return super()._start_head([*options[:-1], self.url.rpartition(":")[2]])


@pytest.mark.timeout(900)
def test_retries_outlast_a_killed_driver_a_killed_job_and_a_drained_head(job, minio, monkeypatch):
    _, manifest = YAML(typ="safe").load_all(raytrain.k8s("demo", f"run.dir={job.run}"))
    probe = manifest["spec"]["submitterPodTemplate"]["spec"]["containers"][0]["livenessProbe"]["exec"]["command"]
    with ReplacedHead(minio, head_cpus=1) as cluster:
        monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.access["RAY_AUTH_TOKEN"])
        in_submitter = {"PATH": str(BIN), "RAY_DASHBOARD_ADDRESS": cluster.dashboard.removeprefix("http://")}
        options = ["--address", cluster.dashboard, "--retries", "3", "--fresh", "--json"]
        job.start("cluster.workers=1", "checkpoint.every_steps=5", command=[*COMMAND, "submit", "job.yaml", *options])
        job.trains(attempt=1)
        job.until(lambda: raytrain.status(job.run).checkpoint_step, "a checkpoint")
        kill_driver(job)
        job.trains(attempt=2)
        (supervisor,) = [each for each in cluster.head.processes() if is_job_supervisor(each)]
        kill_tree(supervisor.pid)  # Ray would end its process group, which forks of the warm Python are not in.
        job.trains(attempt=3)
        assert subprocess.run(probe, env=in_submitter).returncode == 0
        cluster.head.process.terminate()
        cluster.head.process.wait()
        cluster.kill()
        assert subprocess.run(probe, env=in_submitter, capture_output=True).returncode == 1
        cluster.start()
        assert job.ends() == 0
    assert re.findall(r"(killed|new head).*Retry (\d) of 3", job.log) == [
        ("killed", "1"),
        ("killed", "2"),
        ("new head", "3"),
    ]
    result = json.loads(re.findall(r"^{.*", job.log, re.MULTILINE)[-1])
    assert (result["state"], result["job_status"], result["attempts"]) == ("finished", "SUCCEEDED", 4)
    job.require_equal_to_an_unbroken_run()


def is_job_supervisor(process):
    with contextlib.suppress(psutil.Error):
        return "".join(process.cmdline()).startswith("ray::JobSupervisor")
    return False
