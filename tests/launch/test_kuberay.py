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
from tests.support.kubernetes import accepted, api_server, created_for, fits, mount, pods_of
from tests.support.runs import ROOT, cli

REMOTE = "run.dir=s3://bucket/runs/ptb"
CLAIM = {"volumes": [{"name": "runs", "persistentVolumeClaim": {"claimName": "runs"}}]}

# Nodes' labels and taints, as Karpenter, EKS, GKE and AKS set them.
AKS = "kubernetes.azure.com/scalesetpriority"
SPOT_NODES = [
    ({"karpenter.sh/capacity-type": "spot"}, []),
    ({"eks.amazonaws.com/capacityType": "SPOT"}, []),
    ({"cloud.google.com/gke-spot": "true"}, []),
    ({"cloud.google.com/gke-spot": "true"}, ["cloud.google.com/gke-spot"]),
    ({"cloud.google.com/gke-preemptible": "true"}, ["cloud.google.com/gke-preemptible"]),
    ({AKS: "spot"}, [AKS]),
]
OTHER_NODES = [
    ({"karpenter.sh/capacity-type": "on-demand"}, []),
    ({"eks.amazonaws.com/capacityType": "ON_DEMAND"}, []),
    ({}, []),
]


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


def more_groups(*names):
    group = {"maxReplicas": 1, "template": {"spec": {"containers": [{"name": "ray-worker", "image": "ray"}]}}}
    return {"spec": {"rayClusterSpec": {"workerGroupSpecs": [{"groupName": name, **group} for name in names]}}}


def groups_of(job):
    return {group["groupName"]: group for group in job["spec"]["rayClusterSpec"]["workerGroupSpecs"]}


def require_valid(kubectl, text, namespace="default"):
    """Pods are checked too, since the definitions hold only their shape."""
    found = accepted(kubectl, text)
    for resource in found:
        if resource["kind"] not in ("RayJob", "RayCluster"):
            continue
        accepted(kubectl, yaml_text(*created_for(resource, namespace)))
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
        ([], {"patch": ROOT / "cluster" / "site-patch.yaml", "on_demand": 1, "spot_label": "pool.example/kind=1e3"}),
        ([], {"protect_head": False, "queue": "007", "pull_secret": "no", "ttl_seconds": 0}),
    ],
)
def test_each_option_renders_a_valid_job(kubectl, overrides, options):
    _, job = require_valid(kubectl, raytrain.k8s("ptb-small", REMOTE, *overrides, **options))
    assert job["spec"]["shutdownAfterJobFinishes"]


def test_the_shipped_manifests_are_valid(kubectl):
    built = kubectl("kustomize", str(ROOT / "cluster"))
    found = {resource["kind"]: resource for resource in require_valid(kubectl, built.stdout, "restricted")}
    assert found.keys() == {"Deployment", "PersistentVolumeClaim", "RayCluster", "Service"}
    server = {
        "metadata": {"name": "a", "namespace": "restricted"},
        "spec": found["Deployment"]["spec"]["template"]["spec"],
    }
    accepted(kubectl, yaml_text({"apiVersion": "v1", "kind": "Pod", **server}))
    standing = found["RayCluster"]["spec"]["headGroupSpec"]["template"]
    own = rendered()[1]["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]
    assert standing["metadata"]["annotations"] == own["metadata"]["annotations"]
    assert standing["spec"]["affinity"] == own["spec"]["affinity"]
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


def test_a_platforms_job_needs_no_patch_and_is_the_same_from_python(kubectl):
    overrides = [REMOTE, "train.batch_size=80", "cluster.workers=[2,8]"]
    flags = "--on-demand 2 --restricted --ttl-seconds 60 --deadline-seconds 900 --queue research --spot-label a=b"
    text = cli("k8s", "ptb-small", *overrides, *flags.split(), "--pull-secret", "a", "--pull-secret", "b").stdout
    options = {"on_demand": 2, "restricted": True, "ttl_seconds": 60, "deadline_seconds": 900, "queue": "research"}
    assert text == raytrain.k8s("ptb-small", *overrides, **options, spot_label="a=b", pull_secret=["a", "b"])
    _, job = require_valid(kubectl, text, "restricted")
    assert (job["spec"]["ttlSecondsAfterFinished"], job["spec"]["activeDeadlineSeconds"]) == (60, 900)
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    pods = [made["spec"] for made in created_for(job) if made["kind"] == "Pod"]
    assert [pod["imagePullSecrets"] for pod in pods] == 4 * [[{"name": "a"}, {"name": "b"}]]


def test_only_a_restricted_job_is_admitted_to_a_restricted_namespace(kubectl):
    require_valid(kubectl, raytrain.k8s("ptb-small", REMOTE, prepare=True, restricted=True), "restricted")
    with pytest.raises(AssertionError, match=r'(?s)violates PodSecurity.*"autoscaler".*"wait-gcs-ready".*submitter'):
        require_valid(kubectl, raytrain.k8s("ptb-small", REMOTE, "cluster.workers=[1,2]"), "restricted")


def test_the_image_has_a_user_that_the_kubelet_knows_is_not_root_and_starts_in_its_home():
    text = (ROOT / "cluster" / "Dockerfile").read_text()
    user, name = re.search(r"useradd --create-home --uid ([1-9]\d*) (\w+)", text).groups()
    assert re.findall(r"^(?:USER|WORKDIR) (.*)", text, re.MULTILINE) == [user, f"/home/{name}"]


def nodes_for(pod):
    """Whether the pod fits spot nodes, and whether it fits others. Each must hold on every cloud or on none."""
    (spot,) = {fits(pod, *node) for node in SPOT_NODES}
    (other,) = {fits(pod, *node) for node in OTHER_NODES}
    return spot, other


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({}, [(True, True)]),
        ({"spot": False}, [(False, True)]),
        ({"on_demand": 1}, [(False, True), (True, False)]),
        ({"on_demand": 0}, [(True, False)]),
    ],
)
def test_only_the_workers_that_may_be_lost_fit_spot_nodes(options, workers):
    job = rendered("cluster.workers=[1,2]", **options)[1]
    assert list(map(nodes_for, pods_of(job)[1:])) == workers
    for template in (job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"], job["spec"]["submitterPodTemplate"]):
        assert nodes_for(template["spec"]) == (False, True)
        assert template["metadata"]["annotations"] == {
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            "karpenter.sh/do-not-disrupt": "true",
        }


def test_a_site_names_its_own_spot_nodes_or_leaves_the_head_unprotected():
    job = rendered("cluster.workers=2", on_demand=1, spot_label="pool=cheap")[1]
    assert [fits(pod, {"pool": "cheap"}) for pod in pods_of(job)] == [False, False, True]
    assert [fits(pod, {"pool": "dear"}) for pod in pods_of(job)] == [True, True, False]
    assert fits(pods_of(job)[2], {"pool": "cheap"}, ["pool"])
    assert "capacity" not in json.dumps(job)
    text = cli("k8s", "ptb-small", REMOTE, "--no-protect-head").stdout
    assert [word for word in ("RayJob", "nodeAffinity", "evict", "disrupt") if word in text] == ["RayJob"]


def launched_by_rays_autoscaler(job, workers, running=()):
    """The pods that its scheduler adds to each group, for the placement groups that raytrain's driver would hold."""
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.schema import AutoscalerInstance
    from ray.core.generated.autoscaler_pb2 import GangResourceRequest, ResourceRequest
    from ray.core.generated.instance_manager_pb2 import Instance

    cluster = {"metadata": {"name": "a", "namespace": "a"}, "spec": job["spec"]["rayClusterSpec"]}
    config = AutoscalingConfig(_derive_autoscaling_config_from_ray_cr(cluster), skip_content_hash=True)
    bundle = ResourceRequest(resources_bundle={"CPU": 1, "GPU": 1})
    instances = [
        Instance(instance_id=str(index), instance_type=group, status=Instance.ALLOCATED)
        for index, group in enumerate(running)
    ]
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=config.get_node_type_configs(),
        max_num_nodes=config.get_max_num_nodes(),
        gang_resource_requests=[GangResourceRequest(requests=[bundle]) for _ in range(workers)],
        current_instances=[AutoscalerInstance(im_instance=each, cloud_instance_id="a") for each in instances],
    )
    return {launch.instance_type: launch.count for launch in ResourceDemandScheduler().schedule(request).to_launch}


def test_rays_autoscaler_fills_the_floor_on_demand_and_only_the_rest_from_spot():
    job = rendered("train.batch_size=80", "cluster.workers=[1,8]", on_demand=3)[1]
    assert launched_by_rays_autoscaler(job, 1) == {"on-demand": 3}
    assert launched_by_rays_autoscaler(job, 8) == {"on-demand": 3, "spot": 5}
    assert launched_by_rays_autoscaler(job, 8, 2 * ["on-demand"] + 5 * ["spot"]) == {"on-demand": 1}
    assert launched_by_rays_autoscaler(job, 8, 3 * ["on-demand"]) == {"spot": 5}


@given(st.lists(st.integers(1, 16), min_size=2, max_size=2).map(sorted), st.integers(0, 16), st.integers(1, 4))
def test_a_floor_changes_where_pods_run_and_not_how_many(workers, floor, per_node):
    settings = {"train.batch_size": 120, "cluster.workers": workers}
    floor = min(floor, workers[1])
    (whole,) = groups_of(rendered(settings, gpus_per_node=per_node)[1]).values()
    job = rendered(settings, gpus_per_node=per_node, on_demand=floor)[1]
    groups = groups_of(job)
    per_pod = int(whole["rayStartParams"]["num-cpus"])
    fixed = groups.get("on-demand", {"minReplicas": 0, "maxReplicas": 0})
    assert 0 <= fixed["minReplicas"] * per_pod - min(floor, 12) < per_pod
    assert fixed["minReplicas"] == fixed["maxReplicas"]
    fewest, most = (sum(group[key] for group in groups.values()) for key in ("minReplicas", "maxReplicas"))
    assert (fewest, most) == (max(whole["minReplicas"], fixed["minReplicas"]), whole["maxReplicas"])
    assert job["spec"]["rayClusterSpec"].get("enableInTreeAutoscaling", False) == (fewest < most)


@pytest.mark.parametrize(
    "queue", [{"queue": "a"}, {"patch": {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "a"}}}}]
)
def test_kueue_takes_a_job_that_autoscales_only_as_an_elastic_one(queue, capsys):
    assert "annotations" not in rendered("cluster.workers=2", **queue)[1]["metadata"]
    assert "Kueue" not in capsys.readouterr().err
    assert rendered("cluster.workers=[1,2]", **queue)[1]["metadata"]["annotations"] == {
        "kueue.x-k8s.io/elastic-job": "true"
    }
    assert "Kueue 0.18" in capsys.readouterr().err


def test_the_submitter_has_failed_well_before_kuberay_gives_a_lost_head_up_without_a_retry():
    """KubeRay does that after 300 s. tests/clusters runs the probe."""
    spec = rendered()[1]["spec"]
    pod = spec["submitterPodTemplate"]["spec"]
    probe = pod["containers"][0]["livenessProbe"]
    failing = (probe["failureThreshold"] + 1) * max(probe["periodSeconds"], probe["timeoutSeconds"])
    assert failing + pod["terminationGracePeriodSeconds"] < 150
    assert (pod["restartPolicy"], spec["submitterConfig"]["backoffLimit"], spec["backoffLimit"]) == ("Never", 0, 3)
    (apart,) = pod["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    head = spec["rayClusterSpec"]["headGroupSpec"]["template"]
    assert apart["podAffinityTerm"]["labelSelector"]["matchLabels"] == head["metadata"]["labels"]


def test_the_submitter_follows_a_patched_image_and_gives_way_to_another_mode():
    head = {"template": {"spec": {"containers": [{"name": "ray-head", "image": "own:1"}]}}}
    spec = rendered(patch={"spec": {"rayClusterSpec": {"headGroupSpec": head}}})[1]["spec"]
    assert spec["submitterPodTemplate"]["spec"]["containers"][0]["image"] == "own:1"
    spec = rendered(patch={"spec": {"submissionMode": "SidecarMode"}})[1]["spec"]
    assert spec.keys().isdisjoint({"submitterPodTemplate", "submitterConfig"})


def test_a_patch_of_the_workers_reaches_both_groups_and_its_affinity_narrows_theirs(capsys):
    term = {"matchExpressions": [{"key": "gpu", "operator": "In", "values": ["h100"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    steering = mounting("/mnt", {**CLAIM, "affinity": affinity})
    rendered("cluster.workers=2", "cluster.accelerator_type=H100", on_demand=1)
    assert "Nothing steers" in capsys.readouterr().err
    job = rendered("cluster.workers=2", "cluster.accelerator_type=H100", "run.dir=/mnt/a", on_demand=1, patch=steering)[
        1
    ]
    assert "Nothing steers" not in capsys.readouterr().err
    spot = SPOT_NODES[0][0]
    nodes = [{}, spot, {"gpu": "h100"}, {"gpu": "h100", **spot}]
    assert [[node for node in nodes if fits(pod, node)] for pod in pods_of(job)] == [nodes[2:3], nodes[2:3], nodes[3:]]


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
        ([], {"retries": "3"}, "'3' is not valid for --retries"),
        ([], {"image": None}, "--image"),
        ([], {"restricted": "no"}, "--restricted"),
        ([], {"pull_secret": ["ok", "a b"]}, r"'a b' is not valid for --pull-secret\. Use lower"),
        ([], {"pull_secret": 3}, "--pull-secret"),
        ([], {"queue": "Team_A"}, "--queue"),
        ([], {"queue": "q" * 64}, "--queue"),
        ([], {"ttl_seconds": -1}, "--ttl-seconds"),
        ([], {"ttl_seconds": 2**31}, "--ttl-seconds"),
        ([], {"deadline_seconds": 0}, "--deadline-seconds"),
        ([], {"spot_label": "spot"}, "--spot-label"),
        ([], {"spot_label": "a=b=c"}, "--spot-label"),
        ([], {"on_demand": True}, "--on-demand"),
        ([], {"on_demand": 1, "spot": False}, "--no-spot"),
        (["cluster.workers=[1,2]"], {"on_demand": 3}, "--on-demand is 3, and cluster.workers allows at most 2"),
        ([], {"ttl": 60}, "no option ttl.*ttl_seconds"),
        # What only KubeRay's operator or Kueue's webhook would refuse.
        ([], {"patch": {"metadata": {"name": "1st"}}}, "--name"),
        ([], {"ttl_seconds": 60, "patch": {"spec": {"shutdownAfterJobFinishes": False}}}, "--ttl-seconds needs"),
        ([], {"restricted": True, "patch": {"spec": {"submissionMode": "SidecarMode"}}}, "--restricted needs"),
        ([], {"queue": "a", "patch": {"spec": {"shutdownAfterJobFinishes": None}}}, "Kueue.*shutdownAfterJob"),
        ([], {"queue": "a", "patch": {"spec": {"clusterSelector": {"ray.io/cluster": "a"}}}}, "Kueue.*clusterSel"),
        ([], {"queue": "a", "patch": more_groups("head")}, "Kueue.*called head"),
        ([], {"queue": "a", "patch": more_groups(*"abcdefghijklmnop")}, "Kueue.*over 16"),
        ([], {"patch": {"labels": {}}}, "metadata and spec"),
        ([], {"patch": {"spec": []}}, "spec should hold keys"),
        ([], {"patch": {"spec": None}}, "without whole pods"),
        ([], {"patch": {"spec": {"rayClusterSpec": {"workerGroupSpecs": [{"replicas": 2}]}}}}, "groupName: workers"),
    ],
)
def test_a_job_that_cannot_work_is_refused(overrides, options, message):
    with pytest.raises(raytrain.InputError, match=message):
        rendered(*overrides, **options)


def test_a_sweeps_cluster_grows_to_its_parallel_trials(kubectl):
    settings = [REMOTE, "optimizer.lr=[1,2,3,4]", "cluster.workers=2"]
    _, job = accepted(kubectl, raytrain.k8s("ptb-small", *settings, "sweep.parallel=3"))
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert (group["minReplicas"], group["maxReplicas"]) == (2, 6)
    assert job["spec"]["rayClusterSpec"]["enableInTreeAutoscaling"]
    assert "raytrain sweep " in job["spec"]["entrypoint"]
    assert "raytrain sweep " in raytrain.k8s("ptb-small", *settings, sweep=True)
    with pytest.raises(raytrain.InputError, match="which no pod has"):
        raytrain.k8s("ptb-small", REMOTE, "data.train=[s3://bucket/a.txt,b.txt]", sweep=True)
    with pytest.raises(raytrain.InputError, match="holds a password"):
        raytrain.k8s("ptb-small", REMOTE, "data.train=[s3://bucket/a.txt,'https://me:hunter2@host/b.txt']", sweep=True)
