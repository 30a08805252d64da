"""Manifests, checked by a real kube-apiserver and against the rules that only KubeRay's operator enforces."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from ruamel.yaml import YAML

import raytrain
from raytrain.config.loading import load_config, shipped_configs
from raytrain.launch.remote.job_bundle import yaml_text
from tests.support.finetuning import files_for
from tests.support.kubernetes import accepted, api_server, mount, pods_of
from tests.support.runs import ROOT, cli

REMOTE = "run.dir=s3://bucket/runs/ptb"
CLAIM = {"volumes": [{"name": "runs", "persistentVolumeClaim": {"claimName": "runs"}}]}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as run:
        yield run


def rendered(*overrides, config="ptb-small", **options):
    return list(YAML(typ="safe").load_all(raytrain.k8s(config, REMOTE, *overrides, **options)))


def mounting(path, volumes=CLAIM, workers=True):
    def template(name):
        containers = [{"name": name, "volumeMounts": [{"name": "runs", "mountPath": path}]}]
        return {"template": {"spec": {**volumes, "containers": containers}}}

    groups = [{"groupName": "workers", **template("ray-worker")}] if workers else []
    return {"spec": {"rayClusterSpec": {"headGroupSpec": template("ray-head"), "workerGroupSpecs": groups}}}


def require_valid(kubectl, text):
    """Pods are checked too, since the definitions hold only their shape."""
    found = accepted(kubectl, text)
    for resource in found:
        if resource["kind"] not in ("RayJob", "RayCluster"):
            continue
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": pod} for pod in pods_of(resource)
        ]
        accepted(kubectl, yaml_text(*pods))
        assert re.fullmatch(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?", resource["metadata"]["name"])
        assert {pod.get("restartPolicy", "Never") for pod in pods_of(resource)} == {"Never"}
        assert len({pod["containers"][0]["image"] for pod in pods_of(resource)}) == 1
    return found


def test_the_server_rejects_a_misspelt_field(kubectl):
    with pytest.raises(AssertionError, match="backofLimit"):
        accepted(kubectl, raytrain.k8s("demo", REMOTE, patch={"spec": {"backofLimit": 1}}))


def test_every_shipped_config_renders_a_valid_job(kubectl):
    texts = [raytrain.k8s(name, files_for(name), f"run.dir=s3://bucket/{name}") for name in shipped_configs()]
    assert len(accepted(kubectl, "---\n".join(texts))) == 2 * len(texts)


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        (
            ["cluster.workers=[2,16]", "cluster.accelerator_type=H100", "cluster.resources={nvme: 1}"],
            {"gpus_per_node": 8},
        ),
        (["cluster.gpus_per_worker=0"], {"secret": "s3", "service_account": "trainer", "spot": False, "retries": 0}),
        ([f"run.dir=s3://bucket/3 Läufe_{'x' * 60}"], {"prepare": True, "patch": mounting("/mnt")}),
        ([], {"patch": ROOT / "cluster" / "site-patch.yaml"}),
    ],
)
def test_each_option_renders_a_valid_job(kubectl, overrides, options):
    _, job = require_valid(kubectl, raytrain.k8s("ptb-small", REMOTE, *overrides, **options))
    assert job["spec"]["shutdownAfterJobFinishes"]


def test_the_shipped_manifests_are_valid(kubectl):
    built = kubectl("kustomize", str(ROOT / "cluster"))
    kinds = {resource["kind"] for resource in require_valid(kubectl, built.stdout)}
    assert kinds == {"Deployment", "PersistentVolumeClaim", "RayCluster", "Service"}
    require_valid(kubectl, (ROOT / "cluster" / "rayjob.yaml").read_text())


def test_the_example_job_is_what_its_first_line_prints():
    first_line, _, text = (ROOT / "cluster" / "rayjob.yaml").read_text().partition("\n")
    assert cli(*shlex.split(first_line)[2:]).stdout == text


def test_the_shipped_cluster_and_image_have_the_tested_ray():
    version = rendered()[1]["spec"]["rayClusterSpec"]["rayVersion"].rpartition(".")[0]
    assert f'rayVersion: "{version}.' in (ROOT / "cluster" / "raycluster.yaml").read_text()
    assert f"ray=={version}." in (ROOT / "constraints.txt").read_text()


@pytest.mark.parametrize(
    ("package", "accepted", "refused"),
    [("torch", ["2.10.0a0+b558c98", "2.10.0", "2.11.0+cu128", "2.14.1"], "2.9.1"), ("ray", ["2.61.0"], "2.62.0")],
)
def test_an_install_keeps_an_images_own_torch_and_takes_no_untested_ray(package, accepted, refused):
    wanted = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = next(requirement.specifier for requirement in wanted if requirement.name == package)
    assert list(allowed.filter([*accepted, refused])) == accepted


@pytest.mark.parametrize(("cuda", "index"), [(None, "cu126"), ("13.0", "cu130")])
def test_the_image_takes_torch_for_the_cuda_that_it_is_given_and_finds_the_driver_of_gke(cuda, index):
    """A shell runs its variables and its first pip command."""
    lines = (ROOT / "cluster" / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    script = ['pip() { echo "$@"; }', *(line[4:] for line in lines if line.startswith(("ARG ", "ENV ")))]
    if cuda:
        script.append(f"CUDA={cuda}")
    script += [next(line[4:] for line in lines if line.startswith("RUN pip")), 'echo "$LD_LIBRARY_PATH"']
    pip, libraries = subprocess.check_output(["sh", "-c", "\n".join(script)], text=True).splitlines()
    assert ("torch" in pip.split(), pip.rpartition("/")[2]) == (True, index)
    assert "/usr/local/nvidia/lib64" in libraries.split(":")


def test_text_and_modules_arrive_unchanged(kubectl):
    files = {
        "net.py": "# coding: latin-1\r\n# é\r\nimport parts; x = '$(y)'  \n",
        "parts/__init__.py": "",
        "unused.py": "",
        "parts/é.py": "\ttab\n",
    }
    for name, text in files.items():
        Path("code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("code", name).write_bytes(text.encode("latin-1" if name == "net.py" else "utf-8"))
    Path("code/job.yaml").write_text("extends: demo\nmodel: {kind: 'net:Net'}\n")
    overrides = [REMOTE, "cluster.gpus_per_worker=0", "tracking.uri=none", 'tracking.name=no; $(rm x) `y` "z"\n---']
    config_map, job = require_valid(kubectl, raytrain.k8s("code/job.yaml", *overrides, name="no"))
    mount(config_map, pods_of(job)[0], "pod")
    assert job["spec"]["entrypoint"] == "exec raytrain train /etc/raytrain/raytrain-job.yaml"
    arrived = load_config("pod/raytrain-job.yaml")
    assert arrived.values() == load_config("code/job.yaml", overrides).values()
    assert str(Path("pod").absolute()) in arrived.folders
    assert Path("pod/net.py").read_text() == "# coding: utf-8\n# é\nimport parts; x = '$(y)'  \n"
    assert Path("pod/parts/é.py").read_text() == files["parts/é.py"]
    assert not Path("pod/unused.py").exists()


@given(
    st.dictionaries(st.text(min_size=1), st.text() | st.sampled_from(["on", "N", "1e3", "0o7", "1:30", "a: b", "~"]))
)
def test_any_text_is_text_in_both_versions_of_yaml(values):
    import yaml

    text = yaml_text(values)
    assert yaml.safe_load(text) == values == YAML(typ="safe", pure=True).load(text)


@pytest.mark.parametrize(
    ("overrides", "per_node", "pods", "gpus", "cpus"),
    [
        (["cluster.workers=4"], None, (4, 4), "1", "1"),
        (["cluster.workers=[3,16]", "cluster.cpus_per_worker=4"], 8, (1, 2), "8", "32"),
        (["cluster.workers=2"], 8, (1, 1), "2", "2"),
        (["cluster.workers=12"], 8, (2, 2), "6", "6"),
        ([], 8, (1, 4), "8", "8"),
        (["train.micro_batch_size=null"], 4, (1, 1), "4", "4"),
        (["cluster.workers=6", "cluster.gpus_per_worker=0.3", "cluster.cpus_per_worker=0.5"], 1, (2, 2), "1", "2"),
    ],
)
def test_the_cluster_is_sized_from_the_config(overrides, per_node, pods, gpus, cpus):
    cluster = rendered("train.batch_size=320", *overrides, gpus_per_node=per_node)[1]["spec"]["rayClusterSpec"]
    (group,) = cluster["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (group["minReplicas"], group["maxReplicas"]) == pods
    assert (limits["nvidia.com/gpu"], group["rayStartParams"]["num-cpus"]) == (gpus, cpus)
    assert cluster.get("enableInTreeAutoscaling", False) == (pods[0] < pods[1])


@given(st.integers(1, 40), st.integers(1, 8), st.sampled_from(["auto", 1, 5, 32, [3, 64]]))
def test_no_job_rents_more_gpus_than_it_has_slices_or_waits_for_more_than_it_rents(slices, per_node, workers):
    settings = {"train.batch_size": 10 * slices, "cluster.workers": workers}
    config_map, job = rendered(settings, gpus_per_node=per_node)
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    gpus_per_pod = int(pods_of(job)[1]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    sent = load_config(YAML(typ="safe").load(config_map["data"]["raytrain-job.yaml"])).cluster
    assert group["maxReplicas"] * gpus_per_pod == min(slices, load_config("ptb-small", [settings]).cluster.max_workers)
    assert group["minReplicas"] * gpus_per_pod >= sent.min_workers


def test_a_job_that_gets_fewer_workers_than_it_asked_for_says_why(capsys):
    rendered("cluster.workers=32")
    assert "gets 2 workers, not 32, as a batch of 20 makes 2 slices of 10. train.micro" in capsys.readouterr().err


def test_a_pod_has_a_cpu_for_each_loader():
    config = {"data": {"kind": "absent:Samples", "loaders": 6}, "task": "classifier", "cluster": {"workers": 4}}
    worker = pods_of(rendered(config=config, gpus_per_node=4)[1])[1]
    assert worker["containers"][0]["resources"]["requests"]["cpu"] == str(4 + 4 * 6 + 1)


def test_the_head_takes_no_gpu_and_no_spot_node_and_the_job_never_falls_back_to_cpus():
    config_map, job = rendered(secret="s3")
    head, worker = pods_of(job)
    assert "nvidia" not in json.dumps(head)
    assert "tolerations" not in head
    assert "cloud.google.com/gke-spot" in [toleration["key"] for toleration in worker["tolerations"]]
    assert job["spec"]["rayClusterSpec"]["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0", "num-gpus": "0"}
    assert YAML(typ="safe").load(config_map["data"]["raytrain-job.yaml"])["cluster"]["gpus_per_worker"] == 1
    for pod in (head, worker):
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "s3"}}]
        assert "/dev/shm" in [mounted["mountPath"] for mounted in pod["containers"][0]["volumeMounts"]]


def test_a_second_secret_or_patch_adds_to_the_first():
    for name in ("a", "b"):
        Path(f"{name}.yaml").write_text(json.dumps({"metadata": {"labels": {name: "set"}}}))
    flags = ["--secret", "s3", "--secret", "hub", "--patch", "a.yaml", "--patch", "b.yaml", "--json"]
    job = json.loads(cli("k8s", "ptb-small", "run.dir=s3://bucket/run", *flags).stdout)["items"][1]
    assert job["metadata"]["labels"].keys() >= {"a", "b"}
    for pod in pods_of(job):
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "s3"}}, {"secretRef": {"name": "hub"}}]


def test_the_job_that_prepares_has_no_gpus():
    job = rendered(prepare=True, patch=ROOT / "cluster" / "site-patch.yaml")[1]
    assert (job["metadata"]["name"], len(pods_of(job))) == ("ptb-prepare", 1)
    assert job["spec"]["entrypoint"].startswith("exec raytrain prepare ")
    assert "nvidia" not in json.dumps(job)


def test_a_patch_adds_to_what_is_there():
    config_map, job = rendered("run.dir=/mnt/runs/a", patch={**mounting("/mnt/runs"), "metadata": {"namespace": "ml"}})
    worker = pods_of(job)[1]
    assert [volume["name"] for volume in worker["volumes"]] == ["job", "shared-memory", "runs"]
    assert worker["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert config_map["metadata"]["namespace"] == "ml"
    assert "dir: /mnt/runs/prepared" in config_map["data"]["raytrain-job.yaml"]


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["run.dir=runs/a"], {}, "would die with its pod"),
        (["run.dir=/mnt/a"], {}, "would die with its pod"),
        (["run.dir=/mnt/../a"], {"patch": mounting("/mnt")}, "would die with its pod"),
        (["run.dir=/mnt/a"], {"patch": mounting("/mnt", workers=False)}, "would die with its pod"),
        (["run.dir=/mnt/a"], {"patch": mounting("/mnt", {"volumes": [{"name": "runs", "emptyDir": {}}]})}, "would die"),
        (["data.dir=shards"], {"prepare": True}, "data.dir is shards"),
        (["data.train=book.txt"], {}, "which no pod has"),
        (["tracking.uri=sqlite:///m.db"], {}, "Name an MLflow server"),
        (["tracking.uri=postgresql://ann:hunter2@host/db"], {}, "holds a password"),
        (["cluster.launcher=local"], {}, "needs ray"),
        (["cluster.workers=[4,2]"], {}, r"Write \[2,4\]"),
        (["cluster.resources={'a;b': 1}"], {}, "cannot name"),
        (["cluster.gpus_per_worker=0"], {"gpus_per_node": 2}, "Change one"),
        ([], {"name": "x" * 48}, "--name"),
        ([], {"name": "ok\n"}, "--name"),
        ([], {"memory": "32 GB"}, "32Gi"),
        ([], {"grace_seconds": 3}, "20 seconds"),
        ([], {"patch": {"labels": {}}}, "metadata and spec"),
        ([], {"patch": {"spec": []}}, "spec should hold keys"),
        ([], {"patch": {"spec": None}}, "without whole pods"),
        ([], {"patch": {"spec": {"rayClusterSpec": {"workerGroupSpecs": [{"replicas": 2}]}}}}, "groupName: workers"),
    ],
)
def test_a_job_that_cannot_work_is_refused(overrides, options, message):
    with pytest.raises(raytrain.InputError, match=message):
        rendered(*overrides, **options)
