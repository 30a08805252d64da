"""A job with a working folder runs in a temporary copy of it, on each node. Nothing may be kept there."""

import os
from collections.abc import Callable

from raytrain.config.settings import Config
from raytrain.storage.location import Location
from raytrain.tracking.address import TrackingAddress

_SHARED = "Name an s3:// URL, or an absolute path on a disk that every node mounts."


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
    data, tracking = config.data, config.tracking
    if _is_temporary(config.run.dir) and (needs_run or not data.dir):
        raise _would_be_lost(config, "run.dir", config.run.dir)
    if data.dir and _is_temporary(data.dir):
        raise _would_be_lost(config, "data.dir", data.dir)
    if not data.dir and (run := Location.of(config.run.dir)).is_local:
        data = data.model_copy(update={"dir": (run.parent / "prepared").url})
    address = TrackingAddress.of(config)
    if needs_run and address and address.database and _is_temporary(str(address.database)):
        if tracking.uri or os.environ.get("MLFLOW_TRACKING_URI"):
            advice = "Name an MLflow server, or none."
            raise config.mistake("tracking.uri", f"is in the job's temporary folder, which Ray deletes. {advice}")
        note(f"No MLflow server is set. `raytrain sync {config.run.dir}` sends the curves to one at any time.")
        tracking = tracking.model_copy(update={"uri": "none"})
    return config.model_copy(update={"data": data, "tracking": tracking})


def _is_temporary(name: str) -> bool:
    location, folder = Location.of(name), job_folder()
    return folder is not None and f"{location.url}/".startswith(f"{folder}/")


def _would_be_lost(config: Config, key: str, value: str) -> Exception:
    return config.mistake(key, f"is {value}, inside the job's temporary folder, which Ray deletes. {_SHARED}")
