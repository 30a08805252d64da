"""The pods of a job's own Ray cluster, sized from the config."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.config.cluster import ClusterSettings, sharers
from raytrain.errors import InputError
from raytrain.version import __version__

FOLDER = "/etc/raytrain"
_QUANTITY = re.compile(r"[1-9]\d*(\.\d+)?[MGT]i?")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_GIB_FOR_EACH = 8
# Time for the pod to end after Ray has drained it.
_SPARE_SECONDS = 10
_SPOT_TAINTS = (
    "cloud.google.com/gke-spot",
    "cloud.google.com/gke-preemptible",
    "kubernetes.azure.com/scalesetpriority",
)


@dataclass(frozen=True)
class Site:
    """What a manifest needs that a config does not say. The fields are the options of `raytrain k8s`."""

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
            for value in self.secrets if field == "secret" else [getattr(self, field)]:
                if value is not None and not re.fullmatch(pattern, str(value), re.ASCII):
                    raise InputError(f"--{field.replace('_', '-')} cannot be {value!r}. Use {advice}.")

    @property
    def secrets(self) -> list[str]:
        return [self.secret] if isinstance(self.secret, str) else list(dict.fromkeys(self.secret or ()))


def head_group(site: Site, volume: dict[str, Any]) -> dict[str, Any]:
    """It runs the driver, which prepares the data. It takes no worker, and stays off spot nodes."""
    resources = {"cpu": "2", "memory": f"{_GIB_FOR_EACH}Gi"}
    return {
        "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
        "template": _template("ray-head", site, volume, resources),
    }


def worker_group(
    cluster: ClusterSettings, gpus: float, loaders: int, site: Site, volume: dict[str, Any]
) -> dict[str, Any]:
    """Each worker has `loaders` processes that read its data."""
    if site.gpus_per_node and not gpus:
        raise InputError("--gpus-per-node is set, and cluster.gpus_per_worker is 0. Change one of them.")
    each = _workers_in_each_pod(cluster.max_workers, gpus, site)
    cpus = _whole_units(each, cluster.cpus_per_worker)
    # Beyond what Ray hands out: a CPU for each loader, and one for Ray's own processes, saves and reading ahead.
    resources = {"cpu": str(cpus + each * loaders + 1), "memory": site.memory or f"{_GIB_FOR_EACH * each}Gi"}
    if gpus:
        resources["nvidia.com/gpu"] = str(_whole_units(each, gpus))
    template = _template("ray-worker", site, volume, resources)
    taints = [*(["nvidia.com/gpu"] if gpus else []), *(_SPOT_TAINTS if site.spot else ())]
    if taints:
        template["spec"]["tolerations"] = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    fewest, most = math.ceil(cluster.min_workers / each), math.ceil(cluster.max_workers / each)
    custom = {name: _whole_units(each, amount) for name, amount in cluster.resources.items() if name != "memory"}
    if cluster.accelerator_type and most > fewest:  # The autoscaler knows a pod that is yet to start only by these.
        custom[f"accelerator_type:{cluster.accelerator_type}"] = 1
    # The operator pastes this into a shell command. The config allows no quote in a resource's name.
    listed = f"'{json.dumps(custom, separators=(',', ':'))}'"
    return {
        "groupName": "workers",
        "replicas": fewest,
        "minReplicas": fewest,
        "maxReplicas": most,
        "rayStartParams": {"num-cpus": str(cpus), **({"resources": listed} if custom else {})},
        "template": template,
    }


def workers_in_a_full_pod(gpus: float, site: Site) -> int:
    return (site.gpus_per_node or 1) * sharers(gpus) if gpus else 1


def _workers_in_each_pod(most: int, gpus: float, site: Site) -> int:
    """Pods are all alike, so they are as large as can be without a GPU to spare in the last."""
    if not gpus:
        return 1
    total = _whole_units(most, gpus)
    in_each = max(count for count in range(1, (site.gpus_per_node or 1) + 1) if total % count == 0)
    return min(in_each * sharers(gpus), most)


def _whole_units(workers: int, each: float) -> int:
    """Ray never splits one worker's fraction over two GPUs."""
    return math.ceil(workers / sharers(each) if each < 1 else workers * each)


def _template(name: str, site: Site, volume: dict[str, Any], resources: dict[str, str]) -> dict[str, Any]:
    container = {
        "name": name,
        "image": site.image,
        "env": [{"name": "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "value": str(site.grace_seconds - _SPARE_SECONDS)}],
        **({"envFrom": [{"secretRef": {"name": each}} for each in site.secrets]} if site.secrets else {}),
        "resources": {"requests": dict(resources), "limits": dict(resources)},
        "volumeMounts": [
            {"name": "job", "mountPath": FOLDER, "readOnly": True},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
    }
    return {
        "spec": {
            **({"serviceAccountName": site.service_account} if site.service_account else {}),
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": site.grace_seconds,
            "containers": [container],
            "volumes": [
                {"name": "job", "configMap": volume},
                {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
            ],
        }
    }
