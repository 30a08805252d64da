"""`ray job submit`, `raytrain submit`, and the entrypoint of a KubeRay manifest."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import raytrain
from raytrain.launch.remote.pods import FOLDER
from raytrain.storage.location import Location
from tests.support.kubernetes import mount, pods_of, submit_command
from tests.support.runs import COMMAND, cli
from tests.support.servers import BIN, wait_for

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
    refused = cli(*arguments, "run.dir=s3://no-such-bucket/run")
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
