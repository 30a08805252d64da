"""Renders a run as a KubeRay RayJob and its ConfigMap."""

import hashlib
import importlib.metadata
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytrain.config.cluster import ClusterSettings
from raytrain.config.data import CustomDataSettings
from raytrain.config.settings import Config
from raytrain.errors import InputError
from raytrain.launch.remote.job_bundle import CONFIG_FILE, STOP_WAIT_VARIABLE, command, modules, settings_text
from raytrain.launch.remote.pods import FOLDER, Site, head_group, worker_group, workers_in_a_full_pod
from raytrain.launch.remote.volumes import data_folder, require_lasting
from raytrain.launch.remote.yaml_text import yaml_text
from raytrain.launch.slices import Slices
from raytrain.storage.location import Location
from raytrain.tracking.formatting import counted

MAX_CONFIG_MAP_BYTES = 1_000_000


def manifests(
    config: Config,
    site: Site,
    patches: Sequence[Mapping[str, Any]],
    prepare: bool,
    allow_change: bool,
    note: Callable[[str], None],
) -> list[dict[str, Any]]:
    if config.cluster.launcher != "ray" and not prepare:
        raise config.mistake("cluster.launcher", f"is {config.cluster.launcher}, and a RayJob needs ray. Change it.")
    name = site.name or _name(config.run.dir, "-prepare" if prepare else "")
    # Pinned, so that a job whose GPU pods are late never starts on CPUs.
    gpus = 1.0 if config.cluster.gpus_per_worker is None else config.cluster.gpus_per_worker
    sources = modules(config)
    keys = {path: f"{index}-{re.sub(r'[^A-Za-z0-9_.-]', '_', path)}"[:253] for index, path in enumerate(sources, 1)}
    items = [{"key": key, "path": path} for path, key in {CONFIG_FILE: CONFIG_FILE, **keys}.items()]
    volume = {"name": name, "items": items}

    job = _ray_job(name, site, head_group(site, volume), prepare, allow_change)
    changes: dict[str, Any] = {"cluster": {"gpus_per_worker": gpus}}
    if not prepare:
        cluster = _within_slices(config, gpus, site, note)
        loaders = config.data.loaders if isinstance(config.data, CustomDataSettings) else 0
        _add_workers(job["spec"]["rayClusterSpec"], worker_group(cluster, gpus, loaders, site, volume))
        if config.cluster.workers != "auto":
            changes["cluster"]["workers"] = cluster.values()["workers"]
    for patch in patches:
        job = patched(job, _for_job(patch, prepare))
    pods = _pods(job)
    replace(site, name=job["metadata"].get("name", ""))  # The operator checks the name only after it is applied.
    require_lasting(config, pods, needs_run=not prepare)

    changes["data"] = {"dir": data_folder(config, pods)}
    variables = [each.get("name") for each in pods[0]["containers"][0].get("env", [])]
    if not config.tracking.uri and "MLFLOW_TRACKING_URI" not in variables and not prepare:
        note("tracking.uri is unset, so this job logs to no MLflow. `raytrain sync` can send its curves later.")
        changes["tracking"] = {"uri": "none"}
    if config.cluster.accelerator_type and not any(pod.keys() & {"nodeSelector", "affinity"} for pod in pods[1:]):
        note(f"Nothing steers the pods to {config.cluster.accelerator_type} nodes. Add a nodeSelector with --patch.")
    files = {CONFIG_FILE: settings_text(config, **changes).encode()}
    files |= {keys[path]: content for path, content in sources.items()}
    return [_config_map(name, job["metadata"].get("namespace"), files), job]


def _within_slices(config: Config, gpus: float, site: Site, note: Callable[[str], None]) -> ClusterSettings:
    """Pods are rented, so none is asked for that the batch has no slice for."""
    cluster = config.cluster
    is_auto = cluster.workers == "auto"
    slices = Slices.of(config, workers_in_a_full_pod(gpus, site) if is_auto else cluster.max_workers)
    most = min(cluster.max_workers, slices.count)
    fewest = min(cluster.min_workers, most)
    if is_auto and not config.train.micro_batch_size:
        note(f"The job gets one pod, for {counted(most, 'worker')}. For more, set train.micro_batch_size.")
    elif is_auto:
        note(f"The job gets up to {counted(most, 'worker')}, as {slices}. cluster.workers sets fewer.")
    elif most < cluster.max_workers:
        note(
            f"The job gets {counted(most, 'worker')}, not {cluster.max_workers}, as {slices}. "
            f"{slices.how_to_use(cluster.max_workers)}"
        )
    return cluster.model_copy(update={"workers": most if fewest == most else (fewest, most)})


def _ray_job(name: str, site: Site, head: dict[str, Any], prepare: bool, allow_change: bool) -> dict[str, Any]:
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": _metadata(name, site.namespace),
        "spec": {
            "entrypoint": command("prepare", FOLDER)
            if prepare
            else command("train", FOLDER, allow_change=allow_change),
            "runtimeEnvYAML": yaml_text({"env_vars": {STOP_WAIT_VARIABLE: str(site.grace_seconds)}}),
            "backoffLimit": site.retries,
            "shutdownAfterJobFinishes": True,
            "rayClusterSpec": {
                "rayVersion": importlib.metadata.version("ray"),
                "authOptions": {"mode": "token"},
                "headGroupSpec": head,
            },
        },
    }


def _add_workers(cluster: dict[str, Any], workers: dict[str, Any]) -> None:
    if workers["maxReplicas"] > workers["minReplicas"]:
        cluster.update(enableInTreeAutoscaling=True, autoscalerOptions={"version": "v2"})
    cluster["workerGroupSpecs"] = [workers]


def _for_job(patch: Mapping[str, Any], prepare: bool) -> Any:
    """One patch serves both jobs, though the one that prepares has no workers."""
    if unknown := patch.keys() - {"apiVersion", "kind", "metadata", "spec"}:
        raise InputError(f"The patch has {min(unknown)} at its top. It is laid over a RayJob: use metadata and spec.")
    if patch.get("kind", "RayJob") != "RayJob":
        raise InputError(f"The patch is for a {patch['kind']}. It is laid over a RayJob: change or remove its kind.")
    spec = patch.get("spec")
    if prepare and isinstance(spec, dict) and isinstance(cluster := spec.get("rayClusterSpec"), dict):
        return {**patch, "spec": {**spec, "rayClusterSpec": {**cluster, "workerGroupSpecs": None}}}
    return dict(patch)


def _pods(job: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        cluster = job["spec"]["rayClusterSpec"]
        pods = [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", []))]
        lists = [each for pod in pods for each in (pod["containers"], pod.get("volumes", []))]
        lists += [pod["containers"][0].get(key, []) for pod in pods for key in ("env", "volumeMounts")]
        if job["metadata"] and all(isinstance(item, dict) for each in lists for item in each):
            return pods
    except (KeyError, TypeError, IndexError, AttributeError):
        pass
    raise InputError("The patch leaves the job without whole pods. Compare it with what `raytrain k8s` prints alone.")


def _config_map(name: str, namespace: str | None, files: dict[str, bytes]) -> dict[str, Any]:
    if (size := sum(map(len, files.values()))) > MAX_CONFIG_MAP_BYTES:
        raise InputError(
            f"The config and the modules that it imports take {size:,} bytes, and a ConfigMap holds 1 MB. "
            "Install them in the image, and run this from a folder that does not hold them."
        )
    texts = {key: content.decode() for key, content in files.items()}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": _metadata(name, namespace), "data": texts}


def _metadata(name: str, namespace: str | None) -> dict[str, Any]:
    labels = {"app.kubernetes.io/name": "raytrain"}
    return {"name": name, **({"namespace": namespace} if namespace else {}), "labels": labels}


def _name(run: str, suffix: str) -> str:
    """A DNS label of at most 47 characters, which differs where the folders' names do."""
    given = Location.of(run).name
    name = re.sub(r"[^a-z0-9]+", "-", given.lower()).strip("-")
    if name == given and name[:1].isalpha() and len(name + suffix) <= 47:
        return name + suffix
    stem = (name if name[:1].isalpha() else f"run-{name}")[: 40 - len(suffix)].rstrip("-")
    return f"{stem}-{hashlib.sha256(given.encode()).hexdigest()[:6]}{suffix}"


# What tells the items of a list apart. The first that an item has counts.
_IDENTITIES = ("groupName", "mountPath", "name")


def patched(base: Any, patch: Any, path: str = "") -> Any:
    """Mappings merge, and null removes a key. A list's items merge by name, and those without one are added."""
    if isinstance(base, dict | list) and type(base) is not type(patch):
        shape = "keys and values" if isinstance(base, dict) else "a list"
        raise InputError(f"In the patch, {path} should hold {shape}, not {patch!r}. Correct it.")
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = patched(merged.get(key), value, f"{path}.{key}".lstrip("."))
        return merged
    if isinstance(base, list):
        return _patched_list(base, patch, path)
    return patch


def _patched_list(base: list[Any], patch: list[Any], path: str) -> list[Any]:
    merged = list(base)
    for item in patch:
        key = next((key for key in _IDENTITIES if isinstance(item, dict) and key in item), None)
        index = next((index for index, old in enumerate(base) if key and old.get(key) == item[key]), None)
        if index is not None:
            merged[index] = patched(merged[index], item, f"{path}[{item[key]}]")
        elif path.endswith(("workerGroupSpecs", "containers")) and not _is_whole(item):
            known = ", ".join(f"{name}: {old[name]}" for old in base for name in _IDENTITIES if name in old)
            raise InputError(f"In the patch, an item of {path} is neither whole nor one of ours. Give it `{known}`.")
        elif item not in merged:
            merged.append(item)
    return merged


def _is_whole(item: Any) -> bool:
    return isinstance(item, dict) and ({"name", "image"} <= set(item) or {"groupName", "maxReplicas"} <= set(item))
