"""A job's folder and its pods are deleted when it ends, so what a run writes must lie elsewhere."""

from collections.abc import Callable

from raytrain.config.settings import Config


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
