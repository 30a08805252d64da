"""A job's folder and its pods are deleted when it ends, so what a run writes must lie elsewhere."""

import os
from collections.abc import Callable

from raytrain.config.settings import Config
from raytrain.storage.location import Location
from raytrain.tracking.address import TrackingAddress


def job_folder() -> str | None:
    """The temporary copy, if this process runs in one."""
    before, marker, after = os.getcwd().partition("/runtime_resources/working_dir_files/")
    return f"{before}{marker}{after.partition('/')[0]}" if marker else None


def as_workers_see(folder: str, start: str) -> str:
    """Workers start in their own node's copy, so a path in the copy is made relative to `start`."""
    return os.path.relpath(folder, start) if _is_temporary(folder) else folder


def with_lasting_output(config: Config, note: Callable[[str], None], needs_run: bool = True) -> Config:
    """Refuses settings that would write into the copy, and moves the defaults that would."""
    if job_folder() is None:
        return config
    require_outside_job_folder(config, _is_temporary, needs_run)
    data, tracking = config.data, config.tracking
    if not data.dir and (run := Location.of(config.run.dir)).is_local:
        data = data.model_copy(update={"dir": (run.parent / "prepared").url})
    address = TrackingAddress.of(config)
    if needs_run and address and address.database and _is_temporary(str(address.database)):
        if os.environ.get("MLFLOW_TRACKING_URI"):
            problem = "comes from MLFLOW_TRACKING_URI, and is in the job's temporary folder, which Ray deletes"
            raise config.mistake("tracking.uri", f"{problem}. Name an MLflow server, or none.")
        note(f"No MLflow server is set. `raytrain sync {config.run.dir}` sends the curves to one at any time.")
        tracking = tracking.model_copy(update={"uri": "none"})
    return config.model_copy(update={"data": data, "tracking": tracking})


def _is_temporary(name: str) -> bool:
    location, folder = Location.of(name), job_folder()
    return folder is not None and f"{location.url}/".startswith(f"{folder}/")


def require_lasting_output(
    config: Config, is_lost: Callable[[str, str], bool], fate: str, disk: str, needs_run: bool = True
) -> None:
    """`is_lost` is given each key that names a path, and that path. `disk` says where a path would be safe."""
    places = {
        "run.dir": config.run.dir if needs_run or not config.data.dir else None,
        "data.dir": config.data.dir,
        "tracking.uri": (config.tracking.uri or "").partition("sqlite:///")[2] if needs_run else None,
    }
    for key, name in places.items():
        if name and "://" not in (path := name.removeprefix("file://")) and is_lost(key, path):
            better = "an MLflow server" if key == "tracking.uri" else "an s3:// URL"
            raise config.mistake(key, f"is {name}, which {fate}. Name {better}, or an absolute path on {disk}.")


def require_outside_job_folder(config: Config, is_inside: Callable[[str], bool], needs_run: bool = True) -> None:
    fate = "would be in the job's temporary folder, and Ray deletes that"
    require_lasting_output(config, lambda _, path: is_inside(path), fate, "a disk that every node mounts", needs_run)
