"""Renders a run as a KubeRay RayJob and its ConfigMap."""

import hashlib
import importlib.metadata
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytrain.config.cluster import ClusterSettings
from raytrain.config.data import LoadingSettings
from raytrain.config.settings import Config
from raytrain.config.space import Sweep
from raytrain.errors import InputError
from raytrain.launch.remote.controllers import QUEUE_LABEL, fit_to_kuberay, fit_to_kueue
from raytrain.launch.remote.job_bundle import (
    CONFIG_FILE,
    STOP_WAIT_VARIABLE,
    Work,
    command,
    configs_of,
    modules,
    settings_text,
    yaml_text,
)
from raytrain.launch.remote.options import ManifestOptions
from raytrain.launch.remote.patches import patched_job, pod_specs
from raytrain.launch.remote.pods import FOLDER, autoscaler, head_group, submitter, worker_groups, workers_in_a_full_pod
from raytrain.launch.remote.volumes import data_folder, require_persistent_paths
from raytrain.launch.slices import Slices
from raytrain.storage.location import Location
from raytrain.tracking.formatting import counted

MAX_CONFIG_MAP_BYTES = 1_000_000
_PARALLEL_TRIALS = 4


def manifests(
    work: Work,
    options: ManifestOptions,
    patches: Sequence[Mapping[str, Any]],
    prepare: bool,
    allow_change: bool,
    note: Callable[[str], None],
) -> list[dict[str, Any]]:
    """Returns the ConfigMap that holds the job bundle, and the RayJob that trains it or only prepares its data."""
    config = configs_of(work)[0]
    if prepare and isinstance(work, Sweep):
        raise InputError("--prepare is for one config. A sweep prepares its own data, so leave out one of them.")
    if config.cluster.launcher != "ray" and not prepare:
        raise config.mistake("cluster.launcher", f"is {config.cluster.launcher}, and a RayJob needs ray. Change it.")
    name = options.name or _name(config.run.dir, "-prepare" if prepare else "")
    # Pinned, so that a job whose GPU pods are late never starts on CPUs.
    gpus = 1.0 if config.cluster.gpus_per_worker is None else config.cluster.gpus_per_worker
    sources = modules(work)
    keys = {path: _config_map_key(index, path) for index, path in enumerate(sources, 1)}
    items = [{"key": key, "path": path} for path, key in {CONFIG_FILE: CONFIG_FILE, **keys}.items()]
    volume = {"name": name, "items": items}

    verb = "sweep" if isinstance(work, Sweep) else "train"
    entrypoint = command("prepare", FOLDER) if prepare else command(verb, FOLDER, allow_change=allow_change)
    drivers = 1
    if isinstance(work, Sweep):
        drivers = min(work.settings.parallel or _PARALLEL_TRIALS, work.trials)
        work = replace(work, settings=work.settings.model_copy(update={"parallel": drivers}))
        note(f"The job has pods for up to {counted(drivers, 'trial')} at once. sweep.parallel sets how many.")
    job = _ray_job(name, options, volume, entrypoint, drivers)
    groups = []
    changes: dict[str, Any] = {"cluster": {"gpus_per_worker": gpus}}
    if not prepare:
        cluster = _within_slices(config, gpus, options, note)
        loaders = config.data.loaders if isinstance(config.data, LoadingSettings) else 0
        groups = worker_groups(_for_trials(cluster, drivers), gpus, loaders, options, volume, note)
        _add_workers(job["spec"]["rayClusterSpec"], groups, options)
        if config.cluster.workers != "auto" or isinstance(work, Sweep):
            changes["cluster"]["workers"] = cluster.values()["workers"]
    for patch in patches:
        job = patched_job(job, patch, [group["groupName"] for group in groups])
    pods = pod_specs(job)
    job = fit_to_kueue(fit_to_kuberay(job, options), options, note)
    for each in configs_of(work):
        require_persistent_paths(each, pods, needs_run=not prepare)

    changes["data"] = {"dir": data_folder(config, pods)}
    variables = [variable.get("name") for variable in pods[0]["containers"][0].get("env", [])]
    if not config.tracking.uri and "MLFLOW_TRACKING_URI" not in variables and not prepare:
        note("tracking.uri is unset, so this job logs to no MLflow. `raytrain sync` can send its curves later.")
        changes["tracking"] = {"uri": "none"}
    own_affinities = [group["template"]["spec"].get("affinity") for group in groups]
    is_steered = any("nodeSelector" in pod or pod.get("affinity") not in own_affinities for pod in pods[1:])
    if config.cluster.accelerator_type and groups and not is_steered:
        note(f"Nothing steers the pods to {config.cluster.accelerator_type} nodes. Add a nodeSelector with --patch.")
    files = {CONFIG_FILE: settings_text(work, **changes).encode()}
    files |= {keys[path]: content for path, content in sources.items()}
    return [_config_map(name, job["metadata"].get("namespace"), files), job]


def _within_slices(
    config: Config, gpus: float, options: ManifestOptions, note: Callable[[str], None]
) -> ClusterSettings:
    """Caps the workers at the batch's slices, since a pod that has none would be rented for nothing."""
    cluster = config.cluster
    if (options.on_demand or 0) > cluster.max_workers:
        raise InputError(
            f"--on-demand is {options.on_demand}, and cluster.workers allows at most {cluster.max_workers}. "
            "Lower the one, or raise the other."
        )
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


def _for_trials(cluster: ClusterSettings, trials: int) -> ClusterSettings:
    """Lets the cluster grow to that many runs at once, and shrink again as a sweep's trials end."""
    return cluster.model_copy(update={"workers": (cluster.min_workers, cluster.max_workers * trials)})


def _ray_job(
    name: str, options: ManifestOptions, volume: dict[str, Any], entrypoint: str, drivers: int
) -> dict[str, Any]:
    metadata = _metadata(name, options.namespace)
    if options.queue:
        metadata["labels"][QUEUE_LABEL] = options.queue
    limits = {"ttlSecondsAfterFinished": options.ttl_seconds, "activeDeadlineSeconds": options.deadline_seconds}
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": metadata,
        "spec": {
            "entrypoint": entrypoint,
            "runtimeEnvYAML": yaml_text({"env_vars": {STOP_WAIT_VARIABLE: str(options.grace_seconds)}}),
            "backoffLimit": options.retries,
            "shutdownAfterJobFinishes": True,
            **{field: seconds for field, seconds in limits.items() if seconds is not None},
            **submitter(name, options),
            "rayClusterSpec": {
                "rayVersion": importlib.metadata.version("ray"),
                "authOptions": {"mode": "token"},
                "headGroupSpec": head_group(name, options, volume, drivers),
            },
        },
    }


def _add_workers(cluster: dict[str, Any], groups: list[dict[str, Any]], options: ManifestOptions) -> None:
    if any(group["maxReplicas"] > group["minReplicas"] for group in groups):
        cluster.update(enableInTreeAutoscaling=True, autoscalerOptions=autoscaler(options))
    cluster["workerGroupSpecs"] = groups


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
