"""Notices a change in the files that a run keeps no copy of: a Dataset's, and those of its first weights."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raytrain.config.comparing import differences
from raytrain.config.data import SPLITS
from raytrain.config.environment import supplied
from raytrain.config.section import Custom, SettingError
from raytrain.config.settings import Config
from raytrain.data.files.sources import find_sources
from raytrain.errors import InputError
from raytrain.launch.remote.job_bundle import other_inputs
from raytrain.launch.remote.key_files import holds_keys
from raytrain.launch.resume import NEW_RUN, History, describe
from raytrain.runs.folder import NamedFiles, RunFolder

# For each path. Every launch reads this much.
_MOST_FILES = 1000
_MOST_BYTES = 128 << 20

_WAYS_ON = f"{NEW_RUN} To go on with this run all the same, pass --allow-change."


def named_files(config: Config, written_before: float) -> NamedFiles:
    """A file that is newer than the command is the Dataset's own work, such as a cache or a lock."""
    found: NamedFiles = {}
    for key, root in (_dataset_paths(config) | _weights_paths(config)).items():
        with contextlib.suppress(InputError, SettingError):
            sources = find_sources({key: [str(root)]})[key]
            files = [Path(each.location.url) for each in sources if (each.modified or 0) < written_before]
            sample = files[:: max(1, math.ceil(len(files) / _MOST_FILES))]
            found[key] = {file.relative_to(root).as_posix(): _digest(file, len(sample)) for file in sample}
    return found


def require_same_files(config: Config, run: RunFolder, history: History) -> None:
    """The first weights have done their work, so they matter only where a finished run stands for them."""
    recorded = history.record.named_files
    paths = _dataset_paths(config) | (_weights_paths(config) if history.has_ended else {})
    for key, pair in differences(history.config, config).items():
        if not isinstance(config.data, Custom) or key.removeprefix("data.") not in SPLITS:
            continue
        is_copy = key in paths and recorded.get(key) and all(same for _, same in _compared(paths[key], recorded[key]))
        if not is_copy:
            raise InputError(f"{describe(run, {key: pair})} The data is not the same. {_WAYS_ON}")
    for key in recorded.keys() & paths.keys():
        for file, same in _compared(paths[key], recorded[key]):
            if not same and file.exists():
                raise InputError(f"{file}, in {key}, has changed since {run} began. {_WAYS_ON}")


def _compared(root: Path, digests: dict[str, str]) -> Iterator[tuple[Path, bool]]:
    for name, digest in digests.items():
        yield root / name, _digest(root / name, len(digests)) == digest


def _digest(path: Path, among: int) -> str:
    try:
        with path.open("rb") as file:
            return f"{path.stat().st_size}:{hashlib.sha256(file.read(_MOST_BYTES // among)).hexdigest()[:16]}"
    except OSError:
        return "unreadable"


def _weights_paths(config: Config) -> dict[str, Path]:
    """A run may train on after it has given its weights. Its run.json tells it from one that took its place."""
    names = {key: name for key, name in other_inputs(config).items() if not key.startswith("data.")}
    paths = {key: Path(os.path.abspath(os.path.expanduser(name))) for key, name in names.items()}
    existing = {key: path for key, path in paths.items() if os.path.exists(path)}
    return {key: path / "run.json" if os.path.exists(path / "run.json") else path for key, path in existing.items()}


def _dataset_paths(config: Config) -> dict[str, Path]:
    """By dotted key. A folder that holds the run, or the current folder, holds more than data. Keys get rotated."""
    if not isinstance(config.data, Custom):
        return {}
    own = [Path.cwd(), Path(os.path.abspath(config.run.dir))]
    given = {"args": config.data.arguments(), **supplied(config.data.given(), config.data.kind)}
    texts = dict(_texts(given, "data"))
    paths = {key: os.path.expanduser(text) for key, text in texts.items()}
    existing = {key: Path(os.path.abspath(path)) for key, path in paths.items() if os.path.exists(path)}
    apart = {key: path for key, path in existing.items() if not any(each.is_relative_to(path) for each in own)}
    return {key: path for key, path in apart.items() if not (path.is_file() and holds_keys(path))}


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{key}.{name}")
