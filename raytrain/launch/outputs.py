"""Keeps a run's output out of the places that end with its job: Ray's copy of the working folder, and its pods."""

import json
import os
from collections.abc import Callable

from raytrain.config.settings import Config
from raytrain.storage.location import Location
from raytrain.tracking.address import TrackingAddress


def job_folder() -> str | None:
    """Returns Ray's temporary copy of a job's working folder, if this process runs in one."""
    before, marker, after = os.getcwd().partition("/runtime_resources/working_dir_files/")
    return f"{before}{marker}{after.partition('/')[0]}" if marker else None


def job_id() -> str | None:
    """Returns the id of the Ray job or the Slurm job that this process runs in."""
    metadata = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata") or {}
    return metadata.get("job_submission_id") or os.environ.get("SLURM_JOB_ID")


def _is_in_job_folder(name: str) -> bool:
    folder = job_folder()
    return folder is not None and f"{Location.of(name).url}/".startswith(f"{folder}/")


def as_workers_see(folder: str, start: str) -> str:
    """Makes a path in the job's folder relative to `start`, since workers start in their own node's copy."""
    return os.path.relpath(folder, start) if _is_in_job_folder(folder) else folder


def require_persistent_output(
    config: Config, is_lost: Callable[[str, str], bool], fate: str, disk: str, needs_run: bool = True
) -> None:
    """Refuses an output path for which `is_lost(key, path)` holds.

    For the message, `fate` says what would become of it, and `disk` where a path would be safe.
    """
    outputs = {
        "run.dir": config.run.dir if needs_run or not config.data.dir else None,
        "data.dir": config.data.dir,
        "tracking.uri": (config.tracking.uri or "").partition("sqlite:///")[2] if needs_run else None,
    }
    for key, name in outputs.items():
        if name and "://" not in (path := name.removeprefix("file://")) and is_lost(key, path):
            better = "an MLflow server" if key == "tracking.uri" else "an s3:// URL"
            raise config.mistake(key, f"is {name}, which {fate}. Name {better}, or an absolute path on {disk}.")


def require_outside_job_folder(config: Config, is_inside: Callable[[str], bool], needs_run: bool = True) -> None:
    fate = "would be in the job's temporary folder, and Ray deletes that"
    require_persistent_output(config, lambda _, path: is_inside(path), fate, "a disk that every node mounts", needs_run)


def with_persistent_output(config: Config, note: Callable[[str], None], needs_run: bool = True) -> Config:
    """Inside a job, refuses settings that would write into its folder, and moves the defaults that would."""
    if job_folder() is None:
        return config
    require_outside_job_folder(config, _is_in_job_folder, needs_run)
    changes: dict[str, object] = {}
    if not config.data.dir and (run := Location.of(config.run.dir)).is_local:
        changes["data"] = config.data.model_copy(update={"dir": (run.parent / "prepared").url})
    address = TrackingAddress.of(config)
    if needs_run and address and address.database and _is_in_job_folder(str(address.database)):
        if os.environ.get("MLFLOW_TRACKING_URI"):
            problem = "comes from MLFLOW_TRACKING_URI, and is in the job's temporary folder, which Ray deletes"
            raise config.mistake("tracking.uri", f"{problem}. Name an MLflow server, or none.")
        note(f"No MLflow server is set. `raytrain sync {config.run.dir}` sends the curves to one at any time.")
        changes["tracking"] = config.tracking.model_copy(update={"uri": "none"})
    return config.model_copy(update=changes)
