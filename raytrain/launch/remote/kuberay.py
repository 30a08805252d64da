"""Renders a run as a KubeRay RayJob and its ConfigMap, and lays the user's patches over the RayJob."""

import contextlib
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
from raytrain.launch.remote.job_bundle import (
    CONFIG_FILE,
    STOP_WAIT_VARIABLE,
    command,
    modules,
    settings_text,
    yaml_text,
)
from raytrain.launch.remote.pods import FOLDER, ManifestOptions, head_group, worker_group, workers_in_a_full_pod
from raytrain.launch.remote.volumes import data_folder, require_persistent_paths
from raytrain.launch.slices import Slices
from raytrain.storage.location import Location
from raytrain.tracking.formatting import counted

MAX_CONFIG_MAP_BYTES = 1_000_000
# The keys that tell the items of a patched list apart. The first that an item has counts.
_MERGE_KEYS = ("groupName", "mountPath", "name")


def manifests(
    config: Config,
    options: ManifestOptions,
    patches: Sequence[Mapping[str, Any]],
    prepare: bool,
    allow_change: bool,
    note: Callable[[str], None],
) -> list[dict[str, Any]]:
    """Returns the ConfigMap that holds the job bundle, and the RayJob that trains it or only prepares its data."""
    if config.cluster.launcher != "ray" and not prepare:
        raise config.mistake("cluster.launcher", f"is {config.cluster.launcher}, and a RayJob needs ray. Change it.")
    name = options.name or _name(config.run.dir, "-prepare" if prepare else "")
    # Pinned, so that a job whose GPU pods are late never starts on CPUs.
    gpus = 1.0 if config.cluster.gpus_per_worker is None else config.cluster.gpus_per_worker
    sources = modules(config)
    keys = {path: _config_map_key(index, path) for index, path in enumerate(sources, 1)}
    items = [{"key": key, "path": path} for path, key in {CONFIG_FILE: CONFIG_FILE, **keys}.items()]
    volume = {"name": name, "items": items}

    entrypoint = command("prepare", FOLDER) if prepare else command("train", FOLDER, allow_change=allow_change)
    job = _ray_job(name, options, head_group(options, volume), entrypoint)
    changes: dict[str, Any] = {"cluster": {"gpus_per_worker": gpus}}
    if not prepare:
        cluster = _within_slices(config, gpus, options, note)
        loaders = config.data.loaders if isinstance(config.data, CustomDataSettings) else 0
        _add_workers(job["spec"]["rayClusterSpec"], worker_group(cluster, gpus, loaders, options, volume))
        if config.cluster.workers != "auto":
            changes["cluster"]["workers"] = cluster.values()["workers"]
    for patch in patches:
        job = patched(job, _checked_patch(patch, prepare))
    pods = _pods(job)
    replace(options, name=job["metadata"].get("name", ""))  # Checks a patched name, as the operator would only later.
    require_persistent_paths(config, pods, needs_run=not prepare)

    changes["data"] = {"dir": data_folder(config, pods)}
    variables = [variable.get("name") for variable in pods[0]["containers"][0].get("env", [])]
    if not config.tracking.uri and "MLFLOW_TRACKING_URI" not in variables and not prepare:
        note("tracking.uri is unset, so this job logs to no MLflow. `raytrain sync` can send its curves later.")
        changes["tracking"] = {"uri": "none"}
    if config.cluster.accelerator_type and not any(pod.keys() & {"nodeSelector", "affinity"} for pod in pods[1:]):
        note(f"Nothing steers the pods to {config.cluster.accelerator_type} nodes. Add a nodeSelector with --patch.")
    files = {CONFIG_FILE: settings_text(config, **changes).encode()}
    files |= {keys[path]: content for path, content in sources.items()}
    return [_config_map(name, job["metadata"].get("namespace"), files), job]


def _within_slices(
    config: Config, gpus: float, options: ManifestOptions, note: Callable[[str], None]
) -> ClusterSettings:
    """Caps the workers at the batch's slices, since a pod that has none would be rented for nothing."""
    cluster = config.cluster
    is_auto = cluster.workers == "auto"
    slices = Slices.of(config, workers_in_a_full_pod(gpus, options) if is_auto else cluster.max_workers)
    maximum = min(cluster.max_workers, slices.count)
    minimum = min(cluster.min_workers, maximum)
    workers = counted(maximum, "worker")
    if is_auto and not config.train.slice_size:
        note(f"The job gets one pod, for {workers}. For more, set train.micro_batch_size to a number.")
    elif is_auto:
        note(f"The job gets up to {workers}, as {slices}. cluster.workers sets fewer.")
    elif maximum < cluster.max_workers:
        advice = slices.advice_for(cluster.max_workers)
        note(f"The job gets {workers}, not {cluster.max_workers}, as {slices}. {advice}")
    return cluster.model_copy(update={"workers": maximum if minimum == maximum else (minimum, maximum)})


def _ray_job(name: str, options: ManifestOptions, head: dict[str, Any], entrypoint: str) -> dict[str, Any]:
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": _metadata(name, options.namespace),
        "spec": {
            "entrypoint": entrypoint,
            "runtimeEnvYAML": yaml_text({"env_vars": {STOP_WAIT_VARIABLE: str(options.grace_seconds)}}),
            "backoffLimit": options.retries,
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


def _config_map(name: str, namespace: str | None, files: dict[str, bytes]) -> dict[str, Any]:
    if (size := sum(map(len, files.values()))) > MAX_CONFIG_MAP_BYTES:
        raise InputError(
            f"The config and the modules that it imports take {size:,} bytes, and a ConfigMap holds 1 MB. "
            "Install them in the image, and run this from a folder that does not hold them."
        )
    texts = {key: content.decode() for key, content in files.items()}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": _metadata(name, namespace), "data": texts}


def _config_map_key(index: int, path: str) -> str:
    return f"{index}-{re.sub(r'[^A-Za-z0-9_.-]', '_', path)}"[:253]


def _metadata(name: str, namespace: str | None) -> dict[str, Any]:
    metadata = {"name": name, "namespace": namespace, "labels": {"app.kubernetes.io/name": "raytrain"}}
    if not namespace:
        del metadata["namespace"]
    return metadata


def _name(run: str, suffix: str) -> str:
    """Returns a DNS label of at most 47 characters, which differs where the folders' names do."""
    given = Location.of(run).name
    name = re.sub(r"[^a-z0-9]+", "-", given.lower()).strip("-")
    if name == given and name[:1].isalpha() and len(name + suffix) <= 47:
        return name + suffix
    stem = (name if name[:1].isalpha() else f"run-{name}")[: 40 - len(suffix)].rstrip("-")
    return f"{stem}-{hashlib.sha256(given.encode()).hexdigest()[:6]}{suffix}"


def _checked_patch(patch: Mapping[str, Any], prepare: bool) -> Any:
    """Refuses a patch that is not for a RayJob. For the job that prepares, it drops what is said of workers."""
    if unknown := patch.keys() - {"apiVersion", "kind", "metadata", "spec"}:
        raise InputError(f"The patch has {min(unknown)} at its top. It is laid over a RayJob: use metadata and spec.")
    if patch.get("kind", "RayJob") != "RayJob":
        raise InputError(f"The patch is for a {patch['kind']}. It is laid over a RayJob: change or remove its kind.")
    spec = patch.get("spec")
    cluster = spec.get("rayClusterSpec") if isinstance(spec, dict) else None
    if prepare and isinstance(cluster, dict):
        return {**patch, "spec": {**patch["spec"], "rayClusterSpec": {**cluster, "workerGroupSpecs": None}}}
    return dict(patch)


def patched(base: Any, patch: Any, path: str = "") -> Any:
    """Lays a patch over a value. Mappings merge, null removes a key, and a list's items merge by name or are added."""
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
        key = next((key for key in _MERGE_KEYS if isinstance(item, dict) and key in item), None)
        index = next((index for index, old in enumerate(base) if key and old.get(key) == item[key]), None)
        if index is not None:
            merged[index] = patched(merged[index], item, f"{path}[{item[key]}]")
        elif path.endswith(("workerGroupSpecs", "containers")) and not _is_whole(item):
            known = ", ".join(f"{name}: {old[name]}" for old in base for name in _MERGE_KEYS if name in old)
            raise InputError(f"In the patch, an item of {path} is neither whole nor one of ours. Give it `{known}`.")
        elif item not in merged:
            merged.append(item)
    return merged


def _is_whole(item: Any) -> bool:
    """Returns whether an item is a container or a worker group that can stand by itself."""
    return isinstance(item, dict) and ({"name", "image"} <= set(item) or {"groupName", "maxReplicas"} <= set(item))


def _pods(job: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the specs of the job's pods, the head's first. Refuses a job that a patch has left malformed."""
    with contextlib.suppress(KeyError, TypeError, IndexError, AttributeError):
        cluster = job["spec"]["rayClusterSpec"]
        pods = [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", []))]
        if job["metadata"] and all(map(_is_well_formed, pods)):
            return pods
    raise InputError("The patch leaves the job without whole pods. Compare it with what `raytrain k8s` prints alone.")


def _is_well_formed(pod: dict[str, Any]) -> bool:
    main = pod["containers"][0]
    items = [*pod["containers"], *pod.get("volumes", []), *main.get("env", []), *main.get("volumeMounts", [])]
    return all(isinstance(item, dict) for item in items)
