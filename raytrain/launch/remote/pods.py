"""Builds the head and worker groups of a RayJob's own cluster, with pods that are sized from the config."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.config.cluster import ClusterSettings, workers_per_gpu
from raytrain.errors import InputError
from raytrain.version import __version__

FOLDER = "/etc/raytrain"
_QUANTITY = re.compile(r"[1-9]\d*(\.\d+)?[MGT]i?")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_GIB_PER_PROCESS = 8
# Time for the pod to end after Ray has drained it.
_SPARE_SECONDS = 10
_SPOT_TAINTS = (
    "cloud.google.com/gke-spot",
    "cloud.google.com/gke-preemptible",
    "kubernetes.azure.com/scalesetpriority",
)


@dataclass(frozen=True)
class ManifestOptions:
    """The options of `raytrain k8s`, which give what a manifest needs and a config does not say."""

    image: str = f"raytrain:{__version__}"
    name: str | None = None
    namespace: str | None = None
    secret: str | Sequence[str] | None = None
    service_account: str | None = None
    gpus_per_node: int | None = None
    memory: str | None = None
    spot: bool = True
    grace_seconds: int = 120
    retries: int = 3

    def __post_init__(self) -> None:
        subdomain = (rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*", "lower-case letters, digits, dots and hyphens")
        forms = {
            "image": (r"[\w][\w./:@-]*", "a name such as team/raytrain:1"),
            "name": (
                rf"(?=[a-z].{{0,46}}$){_LABEL}",
                "up to 47 lower-case letters, digits and hyphens, a letter first",
            ),
            "namespace": (rf"(?=.{{1,63}}$){_LABEL}", "up to 63 lower-case letters, digits and hyphens"),
            "secret": subdomain,
            "service_account": subdomain,
            "gpus_per_node": (r"[1-9]\d?", "a number from 1 to 99"),
            "memory": (_QUANTITY.pattern, "an amount such as 32Gi"),
            "grace_seconds": (r"[2-9]\d|[1-9]\d{2,4}", "20 seconds or more, up to 99999"),
            "retries": (r"\d{1,4}", "a number from 0 to 9999"),
        }
        for field, (pattern, advice) in forms.items():
            values = self.secrets if field == "secret" else [getattr(self, field)]
            for value in values:
                if value is not None and not re.fullmatch(pattern, str(value), re.ASCII):
                    raise InputError(f"--{field.replace('_', '-')} cannot be {value!r}. Use {advice}.")

    @property
    def secrets(self) -> list[str]:
        return [self.secret] if isinstance(self.secret, str) else list(dict.fromkeys(self.secret or ()))


def head_group(options: ManifestOptions, volume: dict[str, Any]) -> dict[str, Any]:
    """Returns the head's spec. It runs the driver, which prepares the data; it takes no worker and no spot node."""
    resources = {"cpu": "2", "memory": f"{_GIB_PER_PROCESS}Gi"}
    return {
        "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
        "template": _template("ray-head", options, volume, resources),
    }


def worker_group(
    cluster: ClusterSettings, gpus: float, loaders: int, options: ManifestOptions, volume: dict[str, Any]
) -> dict[str, Any]:
    """Returns the worker group's spec. Each worker has `loaders` processes that read its data."""
    if options.gpus_per_node and not gpus:
        raise InputError("--gpus-per-node is set, and cluster.gpus_per_worker is 0. Change one of them.")
    per_pod = _workers_per_pod(cluster.max_workers, gpus, options)
    cpus = _whole_units(per_pod, cluster.cpus_per_worker)
    # Beyond what Ray hands out: a CPU for each loader, and one for Ray's own processes, saves and reading ahead.
    resources = {
        "cpu": str(cpus + per_pod * loaders + 1),
        "memory": options.memory or f"{_GIB_PER_PROCESS * per_pod}Gi",
    }
    taints: list[str] = []
    if gpus:
        resources["nvidia.com/gpu"] = str(_whole_units(per_pod, gpus))
        taints.append("nvidia.com/gpu")
    if options.spot:
        taints += _SPOT_TAINTS
    template = _template("ray-worker", options, volume, resources)
    if taints:
        template["spec"]["tolerations"] = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    min_pods = math.ceil(cluster.min_workers / per_pod)
    max_pods = math.ceil(cluster.max_workers / per_pod)
    custom = {name: _whole_units(per_pod, amount) for name, amount in cluster.resources.items() if name != "memory"}
    # The autoscaler knows a pod that is yet to start only by these.
    if cluster.accelerator_type and max_pods > min_pods:
        custom[f"accelerator_type:{cluster.accelerator_type}"] = 1
    parameters = {"num-cpus": str(cpus)}
    if custom:  # The operator pastes this into a shell command. The config allows no quote in a resource's name.
        parameters["resources"] = f"'{json.dumps(custom, separators=(',', ':'))}'"
    return {
        "groupName": "workers",
        "replicas": min_pods,
        "minReplicas": min_pods,
        "maxReplicas": max_pods,
        "rayStartParams": parameters,
        "template": template,
    }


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


def _template(name: str, options: ManifestOptions, volume: dict[str, Any], resources: dict[str, str]) -> dict[str, Any]:
    container: dict[str, Any] = {
        "name": name,
        "image": options.image,
        "env": [
            {"name": "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "value": str(options.grace_seconds - _SPARE_SECONDS)}
        ],
    }
    if options.secrets:
        container["envFrom"] = [{"secretRef": {"name": secret}} for secret in options.secrets]
    container["resources"] = {"requests": dict(resources), "limits": dict(resources)}
    container["volumeMounts"] = [
        {"name": "job", "mountPath": FOLDER, "readOnly": True},
        {"name": "shared-memory", "mountPath": "/dev/shm"},
    ]
    account = {"serviceAccountName": options.service_account} if options.service_account else {}
    return {
        "spec": {
            **account,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": options.grace_seconds,
            "containers": [container],
            "volumes": [
                {"name": "job", "configMap": volume},
                {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
            ],
        }
    }
