"""Builds the pods of a RayJob: the head, the submitter, and worker groups that are sized from the config."""

import json
import math
from collections.abc import Callable
from typing import Any

from raytrain.config.cluster import ClusterSettings, workers_per_gpu
from raytrain.errors import InputError
from raytrain.launch.remote.options import ManifestOptions, listed
from raytrain.launch.remote.patches import WORKERS
from raytrain.launch.remote.placement import NO_EVICTION, Nodes, apart_from, placement

FOLDER = "/etc/raytrain"
_GIB_PER_PROCESS = 8
_GIB_PER_FURTHER_DRIVER = 2
# Time for the pod to end after Ray has drained it.
_SPARE_SECONDS = 10
_HEAD_LABEL = "raytrain/head-of"
# The user is the image's own, since a site may assign one.
_RESTRICTED_POD = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
_RESTRICTED_CONTAINER = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_ASK_THE_HEAD = (
    "import os, urllib.request; "
    "urllib.request.urlopen('http://' + os.environ['RAY_DASHBOARD_ADDRESS'] + '/api/gcs_healthz', timeout=8)"
)


def head_group(name: str, options: ManifestOptions, volume: dict[str, Any], drivers: int) -> dict[str, Any]:
    """Returns the head's spec. It runs the drivers, one for each run at once, and takes no worker."""
    memory = _GIB_PER_PROCESS + _GIB_PER_FURTHER_DRIVER * (drivers - 1)
    spec = _ray_pod("ray-head", options, volume, {"cpu": "2", "memory": f"{memory}Gi"})
    template = _protected(spec, options)
    template["metadata"]["labels"] = {_HEAD_LABEL: name}
    return {"rayStartParams": {"num-cpus": "0", "num-gpus": "0"}, "template": template}


def submitter(name: str, options: ManifestOptions) -> dict[str, Any]:
    """Returns the RayJob's fields for the pod that submits the job. That pod fails soon after the head is lost.

    KubeRay retries a job whose submitter has failed, but not one whose head has been silent for 300 s. Its own
    submitter would wait for a new head all that time, and so would a second one.
    """
    container = {
        "name": "ray-job-submitter",
        "image": options.image,
        "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
        "livenessProbe": {
            "exec": {"command": ["python", "-c", _ASK_THE_HEAD]},
            "periodSeconds": 10,
            "timeoutSeconds": 10,
            "failureThreshold": 9,
        },
    }
    template = _protected(_pod(container, options, grace_seconds=5), options)
    # On the head's node it could be lost together with the head, and nothing would report that.
    template["spec"].setdefault("affinity", {}).update(apart_from({_HEAD_LABEL: name}))
    return {"submitterConfig": {"backoffLimit": 0}, "submitterPodTemplate": template}


def autoscaler(options: ManifestOptions) -> dict[str, Any]:
    """Returns the options of the container that KubeRay adds to the head."""
    return {"version": "v2", **({"securityContext": _RESTRICTED_CONTAINER} if options.restricted else {})}


def worker_groups(
    cluster: ClusterSettings,
    gpus: float,
    loaders: int,
    options: ManifestOptions,
    volume: dict[str, Any],
    note: Callable[[str], None],
) -> list[dict[str, Any]]:
    """Returns the worker groups' specs, whose pods are all alike. Each worker has `loaders` processes for its data."""
    if options.gpus_per_node and not gpus:
        raise InputError("--gpus-per-node is set, and cluster.gpus_per_worker is 0. Change one of them.")
    per_pod = _workers_per_pod(cluster.max_workers, gpus, options)
    cpus = _whole_units(per_pod, cluster.cpus_per_worker)
    # Beyond what Ray hands out: a CPU for each loader, and one for Ray's own processes, saves and reading ahead.
    resources = {
        "cpu": str(cpus + per_pod * loaders + 1),
        "memory": options.memory or f"{_GIB_PER_PROCESS * per_pod}Gi",
    }
    if gpus:
        resources["nvidia.com/gpu"] = str(_whole_units(per_pod, gpus))
    min_pods = math.ceil(cluster.min_workers / per_pod)
    max_pods = math.ceil(cluster.max_workers / per_pod)
    custom = {name: _whole_units(per_pod, amount) for name, amount in cluster.resources.items() if name != "memory"}
    # The autoscaler knows a pod that is yet to start only by these.
    if cluster.accelerator_type and max_pods > min_pods:
        custom[f"accelerator_type:{cluster.accelerator_type}"] = 1
    parameters = {"num-cpus": str(cpus)}
    if custom:  # The operator pastes this into a shell command. The config allows no quote in a resource's name.
        parameters["resources"] = f"'{json.dumps(custom, separators=(',', ':'))}'"
    pod = _ray_pod("ray-worker", options, volume, resources)

    def group(name: str, nodes: Nodes, fewest: int, most: int) -> dict[str, Any]:
        return {
            "groupName": name,
            "replicas": fewest,
            "minReplicas": fewest,
            "maxReplicas": most,
            "rayStartParams": parameters,
            "template": {"spec": pod | placement(nodes, options, has_gpus=gpus > 0)},
        }

    if options.on_demand is None:
        return [group(WORKERS, "any" if options.spot else "on-demand", min_pods, max_pods)]
    floor = min(math.ceil(options.on_demand / per_pod), max_pods)
    if (workers := min(floor * per_pod, cluster.max_workers)) > options.on_demand:
        note(f"A pod holds {per_pod} workers, so {workers} are on demand, not {options.on_demand}.")
    # The floor's size is fixed, so the autoscaler can only add spot pods, and replaces a lost pod in its own group.
    groups = [
        group("on-demand", "on-demand", floor, floor),
        group("spot", "spot", max(min_pods - floor, 0), max_pods - floor),
    ]
    return [each for each in groups if each["maxReplicas"]]


def workers_in_a_full_pod(gpus: float, options: ManifestOptions) -> int:
    return (options.gpus_per_node or 1) * workers_per_gpu(gpus) if gpus else 1


def _workers_per_pod(workers: int, gpus: float, options: ManifestOptions) -> int:
    """Returns the most workers in a pod that leave no GPU idle in the last one, since pods are all alike."""
    if not gpus:
        return 1
    total = _whole_units(workers, gpus)
    gpus_per_pod = max(count for count in range(1, (options.gpus_per_node or 1) + 1) if total % count == 0)
    return min(gpus_per_pod * workers_per_gpu(gpus), workers)


def _whole_units(workers: int, amount: float) -> int:
    """Returns the units of a resource that the workers need. Ray never splits one worker's fraction over two."""
    return math.ceil(workers / workers_per_gpu(amount) if amount < 1 else workers * amount)


def _protected(spec: dict[str, Any], options: ManifestOptions) -> dict[str, Any]:
    """Returns the template of a pod whose loss would end the job."""
    if not options.protect_head:
        return {"metadata": {}, "spec": spec}
    return {"metadata": {"annotations": NO_EVICTION}, "spec": spec | placement("on-demand", options)}


def _ray_pod(name: str, options: ManifestOptions, volume: dict[str, Any], resources: dict[str, str]) -> dict[str, Any]:
    container: dict[str, Any] = {
        "name": name,
        "image": options.image,
        "env": [
            {"name": "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "value": str(options.grace_seconds - _SPARE_SECONDS)}
        ],
    }
    if secrets := listed(options.secret):
        container["envFrom"] = [{"secretRef": {"name": secret}} for secret in secrets]
    container["resources"] = {"requests": dict(resources), "limits": dict(resources)}
    container["volumeMounts"] = [
        {"name": "job", "mountPath": FOLDER, "readOnly": True},
        {"name": "shared-memory", "mountPath": "/dev/shm"},
    ]
    volumes = [{"name": "job", "configMap": volume}, {"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]
    return {**_pod(container, options, options.grace_seconds), "volumes": volumes}


def _pod(container: dict[str, Any], options: ManifestOptions, grace_seconds: int) -> dict[str, Any]:
    """Returns a spec with what every pod of the job has."""
    spec: dict[str, Any] = {"restartPolicy": "Never", "terminationGracePeriodSeconds": grace_seconds}
    if options.service_account:
        spec["serviceAccountName"] = options.service_account
    if secrets := listed(options.pull_secret):
        spec["imagePullSecrets"] = [{"name": secret} for secret in secrets]
    if options.restricted:
        spec["securityContext"] = _RESTRICTED_POD
        container = {**container, "securityContext": _RESTRICTED_CONTAINER}
    return {**spec, "containers": [container]}
