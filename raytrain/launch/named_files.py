"""Notices a change in the files that a run keeps no copy of: a Dataset's, and those of its first weights."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from raytrain.config.data import SPLITS
from raytrain.config.environment import resolve_env
from raytrain.config.section import Custom, SettingError
from raytrain.config.settings import Config
from raytrain.data.files.sources import find_sources
from raytrain.errors import InputError
from raytrain.launch.remote.job_bundle import other_inputs, texts_in
from raytrain.launch.remote.key_files import holds_keys
from raytrain.launch.resume import NEW_RUN, ExistingRun
from raytrain.runs.folder import NamedFiles

# Every launch reads up to this much at each path.
_MAX_FILES = 1000
_MAX_BYTES = 128 << 20

_ADVICE = f"{NEW_RUN} To go on with this run all the same, pass --allow-change."


def named_files(config: Config, written_before: float) -> NamedFiles:
    """Digests a sample of the files at each path. Newer ones are the Dataset's own work, such as a cache or a lock."""
    digests: NamedFiles = {}
    for key, root in (_dataset_paths(config) | _weights_paths(config)).items():
        with contextlib.suppress(InputError, SettingError):
            sources = find_sources({key: [str(root)]})[key]
            files = [Path(source.location.url) for source in sources if (source.modified or 0) < written_before]
            sample = files[:: max(1, math.ceil(len(files) / _MAX_FILES))]
            digests[key] = {file.relative_to(root).as_posix(): _digest(file, len(sample)) for file in sample}
    return digests


def require_same_files(config: Config, run: ExistingRun) -> None:
    """Refuses a resume if a Dataset's split has moved to other files, or a file that is still there has changed."""
    recorded = run.record.named_files
    paths = _dataset_paths(config)
    if run.has_ended:  # The first weights have done their work, so they matter only where a result stands for them.
        paths |= _weights_paths(config)
    for key, pair in run.changes.items():
        if isinstance(config.data, Custom) and key.removeprefix("data.") in SPLITS:
            is_copy = key in paths and recorded.get(key) and not any(_differing(paths[key], recorded[key]))
            if not is_copy:
                raise InputError(f"{run.describe({key: pair})} The data is not the same. {_ADVICE}")
    for key in recorded.keys() & paths.keys():
        for file in _differing(paths[key], recorded[key]):
            if file.exists():
                raise InputError(f"{file}, in {key}, has changed since {run.folder} began. {_ADVICE}")


def _differing(root: Path, digests: dict[str, str]) -> Iterator[Path]:
    return (root / name for name, digest in digests.items() if _digest(root / name, len(digests)) != digest)


def _digest(path: Path, among: int) -> str:
    """Returns the file's size and a hash of its first bytes, which are its share of `_MAX_BYTES` among so many."""
    try:
        with path.open("rb") as file:
            return f"{path.stat().st_size}:{hashlib.sha256(file.read(_MAX_BYTES // among)).hexdigest()[:16]}"
    except OSError:
        return "unreadable"


def _weights_paths(config: Config) -> dict[str, Path]:
    """Returns the local files that the first weights come from, by dotted key."""
    paths = {}
    for key, name in other_inputs(config).items():
        path = Path(os.path.abspath(os.path.expanduser(name)))
        if not key.startswith("data.") and os.path.exists(path):
            # A run may train on after it has given its weights. Its run.json tells it from one that took its place.
            paths[key] = path / "run.json" if os.path.exists(path / "run.json") else path
    return paths


def _dataset_paths(config: Config) -> dict[str, Path]:
    """Returns the local files and folders that a Dataset's settings name, by dotted key."""
    if not isinstance(config.data, Custom):
        return {}
    given = {"args": config.data.arguments(), **resolve_env(config.data.given(), config.data.kind)}
    paths = {}
    for keys, text in texts_in(given):
        if not os.path.exists(os.path.expanduser(text)):
            continue
        path = Path(os.path.abspath(os.path.expanduser(text)))
        # A folder that holds the run, or the current folder, holds more than data. Credentials get rotated.
        is_too_wide = Path.cwd().is_relative_to(path) or Path(os.path.abspath(config.run.dir)).is_relative_to(path)
        if not is_too_wide and not (path.is_file() and holds_keys(path)):
            paths[".".join(map(str, ("data", *keys)))] = path
    return paths
