"""Checks a job's paths against its pods' volumes, since what is kept in a pod dies with it."""

import os
import posixpath
from typing import Any

from raytrain.config.settings import Config
from raytrain.launch.outputs import require_persistent_output
from raytrain.launch.remote.job_bundle import is_found_by_the_job, other_inputs

_EPHEMERAL = ("emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI")
_VOLUME = "a volume that --patch mounts in the head and the workers"


def require_persistent_paths(config: Config, pods: list[dict[str, Any]], needs_run: bool) -> None:
    """Refuses output that would die with a pod, and input that no pod has. `pods` are the specs, the head's first."""

    def is_lost(key: str, path: str) -> bool:
        return not _is_shared(path, pods[:1] if key == "tracking.uri" else pods)

    require_persistent_output(config, is_lost, "would die with its pod", _VOLUME, needs_run)
    in_no_pod = f"which no pod has. Name a URL, or an absolute path on {_VOLUME}."
    for key, name in other_inputs(config).items():
        if not name.startswith("/") and (key.startswith("init.") or os.path.exists(name)):
            raise config.mistake(key.rstrip(".0123456789"), f"is {name}, {in_no_pod}")
    for split, names in config.data.sources().items():
        for name in names:
            if not is_found_by_the_job(name) and not name.startswith("/"):
                raise config.mistake(f"data.{split}", f"is {name}, {in_no_pod}")


def data_folder(config: Config, pods: list[dict[str, Any]]) -> str | None:
    """Returns the job's `data.dir`. By default it is beside a run on a volume, or in a run that is the whole volume."""
    run = config.run.dir.removeprefix("file://")
    if config.data.dir or "://" in run:
        return config.data.dir
    beside = posixpath.join(posixpath.dirname(posixpath.normpath(run)), "prepared")
    return beside if _is_shared(beside, pods) else posixpath.join(run, "prepared")


def _is_shared(path: str, pods: list[dict[str, Any]]) -> bool:
    volumes = [_volume_of(posixpath.normpath(path), pod) for pod in pods]
    return all(volume is not None and volume == volumes[0] for volume in volumes)


def _volume_of(path: str, pod: dict[str, Any]) -> Any:
    """Returns the source, mount path and subpath of the writable, persistent volume that holds the path, if any."""
    mounts = pod["containers"][0].get("volumeMounts", [])
    above = [mount for mount in mounts if f"{path}/".startswith(str(mount.get("mountPath")).rstrip("/") + "/")]
    mount = max(above, key=lambda mount: len(mount["mountPath"]), default=None)
    if mount is None or mount.get("readOnly"):
        return None
    for volume in pod.get("volumes", []):
        source = {key: value for key, value in volume.items() if key != "name"}
        if volume.get("name") == mount.get("name") and source and source.keys().isdisjoint(_EPHEMERAL):
            return source, mount["mountPath"].rstrip("/"), mount.get("subPath")
    return None
