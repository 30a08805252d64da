"""A sweep as a job on a cluster."""

import json
import subprocess

import pytest
from ruamel.yaml import YAML

import raytrain
from raytrain.launch.remote.pods import FOLDER
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from tests.support.kubernetes import mount, pods_of, submit_command
from tests.support.runs import COMMAND, train
from tests.support.servers import BIN

pytestmark = pytest.mark.clusters


def test_a_submitted_sweep_shares_the_cluster_and_the_manifests_entrypoint_goes_on_with_it(
    cluster, job, bucket, workspace
):
    settings = ["train.steps=9", "cluster.workers=1", "cluster.gpus_per_worker=0", "optimizer.lr=uniform(0.001,0.05)"]
    for split in ("train", "valid", "test"):
        Location.of(f"{bucket}/{split}.txt").copy_from(Location.of(f"{split}.txt"))
        settings.append(f"data.{split}={bucket}/{split}.txt")
    submitted = raytrain.submit("job.yaml", *settings, "sweep.trials=2", address=cluster.dashboard)
    assert (submitted.state, submitted.job_status) == ("finished", "SUCCEEDED")
    best, other = submitted.sweep["trials"]
    assert raytrain.status(best["run"]).job_id == submitted.job_id
    alone = train("run.dir=alone", "train.steps=9", best["settings"])
    assert raytrain.status(best["run"]).weights_sha256 == alone.weights_sha256
    assert any("Joining the Ray cluster" in line.text for line in raytrain.logs(other["run"]))

    text = subprocess.run(
        [*COMMAND, "k8s", "job.yaml", *settings, "sweep.trials=3"], capture_output=True, check=True
    ).stdout
    config_map, ray_job = YAML(typ="safe").load_all(text)
    mount(config_map, pods_of(ray_job)[0], workspace / "pod")
    command = submit_command(ray_job, cluster.dashboard).replace(FOLDER, str(workspace / "pod"))
    job.start(command=["bash", "-ce", f"PATH={BIN}:$PATH; {command}"])
    assert job.ends() == 0
    record = json.loads((Location(job.run) / "sweep.json").read())
    assert [trial["state"] for trial in record["trials"]] == ["finished"] * 3
    assert [len(RunFolder.open(run["run"]).attempts.all()) for run in raytrain.list(job.run)] == [1, 1, 1]
