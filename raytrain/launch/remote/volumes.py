"""Refuses a manifest whose run would be kept in a pod, and so die with it."""

import os
import posixpath
from typing import Any

from raytrain.config.settings import Config
from raytrain.launch.outputs import require_lasting_output
from raytrain.launch.remote.job_bundle import is_found_by_the_job, other_inputs

_PASSING = ("emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI")
_VOLUME = "a volume that --patch mounts in the head and the workers"
_MOUNT = f"or an absolute path on {_VOLUME}."


def require_lasting(config: Config, pods: list[dict[str, Any]], needs_run: bool) -> None:
    """`pods` are the specs, the head's first."""

    def is_lost(key: str, path: str) -> bool:
        return not _is_shared(path, pods[:1] if key == "tracking.uri" else pods)

    require_lasting_output(config, is_lost, "would die with its pod", _VOLUME, needs_run)
    for key, name in other_inputs(config).items():
        if not name.startswith("/") and (key.startswith("init.") or os.path.exists(name)):
            raise config.mistake(key.rstrip(".0123456789"), f"is {name}, which no pod has. Name a URL, {_MOUNT}")
    for split, names in config.data.sources().items():
        for name in names:
            if not is_found_by_the_job(name) and not name.startswith("/"):
                raise config.mistake(f"data.{split}", f"is {name}, which no pod has. Name a URL, {_MOUNT}")


def data_folder(config: Config, pods: list[dict[str, Any]]) -> str | None:
    """Beside a run folder on a volume, or in it if it is the whole volume. Beside a remote one is the default."""
    run = config.run.dir.removeprefix("file://")
    if config.data.dir or "://" in run:
        return config.data.dir
    beside = posixpath.join(posixpath.dirname(posixpath.normpath(run)), "prepared")
    return beside if _is_shared(beside, pods) else posixpath.join(run, "prepared")


def _is_shared(path: str, pods: list[dict[str, Any]]) -> bool:
    sources = [_source(posixpath.normpath(path), pod) for pod in pods]
    return all(source is not None and source == sources[0] for source in sources)


def _source(path: str, pod: dict[str, Any]) -> Any:
    """The lasting volume that holds the path, with the place in it."""
    mounts = pod["containers"][0].get("volumeMounts", [])
    above = [each for each in mounts if f"{path}/".startswith(f"{str(each.get('mountPath')).rstrip('/')}/")]
    if not above or (mount := max(above, key=lambda each: len(each["mountPath"]))).get("readOnly"):
        return None
    for volume in pod.get("volumes", []):
        kinds = {key: value for key, value in volume.items() if key != "name"}
        if volume.get("name") == mount.get("name") and kinds and not any(kind in kinds for kind in _PASSING):
            return kinds, mount["mountPath"].rstrip("/"), mount.get("subPath")
    return None
