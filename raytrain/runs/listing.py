"""Finds the runs below a folder, and the settings in which they differ."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raytrain.config.settings import flatten
from raytrain.errors import InputError, StorageError
from raytrain.redaction import redact_settings
from raytrain.runs.folder import RunFolder
from raytrain.runs.summary import Summary
from raytrain.storage.location import Location

MAX_DEPTH = 4
_REQUESTS_AT_ONCE = 16
_NAMING_KEYS = ("run.dir", "tracking.name")
_HOLD_NO_RUNS = ("prepared", "mlartifacts", "earlier", "code")

Found = Summary | InputError
"""A run's summary, or why it cannot be read."""


def find_runs(top: Location) -> dict[Location, Found]:
    """Searches `MAX_DEPTH` levels of folders, and no run's own."""
    runs: dict[Location, Found] = {}
    level = [top]
    with ThreadPoolExecutor(1 if top.is_local else _REQUESTS_AT_ONCE) as pool:
        for _ in range(MAX_DEPTH + 1):
            found = dict(zip(level, pool.map(_summary_at, level), strict=True))
            runs |= {folder: summary for folder, summary in found.items() if summary}
            others = [folder for folder, summary in found.items() if not summary]
            level = [folder for below in pool.map(_folders_to_search, others) for folder in below]
    return dict(sorted(runs.items(), key=lambda pair: pair[0].url))


def differing_settings(configs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps of each config the dotted keys that have another value in some other."""
    flat = [flatten(config) for config in configs]
    values: dict[str, list[Any]] = defaultdict(list)
    for settings in flat:
        for key, value in settings.items():
            if len(values[key]) < 2 and value not in values[key]:
                values[key].append(value)
    keys = [key for key, seen in values.items() if len(seen) > 1 and key not in _NAMING_KEYS]
    # An earlier release masked less.
    shown: dict[tuple[str, str], Any] = {}

    def redacted(key: str, value: Any) -> Any:
        if (pair := (key, json.dumps(value))) not in shown:
            shown[pair] = redact_settings(value, key)
        return shown[pair]

    return [{key: redacted(key, settings[key]) for key in keys if key in settings} for settings in flat]


def _summary_at(folder: Location) -> Found | None:
    run = RunFolder(folder)
    if not folder.is_local and "/" not in folder.url.partition("://")[2]:  # A bucket is no run.
        return None
    try:
        # A disk is quick enough to be asked, and people delete checkpoints there.
        if not folder.is_local and (stored := Summary.stored_in(run)):
            return stored
        record = run.record()
        return Summary.of(run, record) if record else None
    except InputError as error:
        if isinstance(error, StorageError) and not folder.is_local:
            raise
        return error


def _folders_to_search(folder: Location) -> list[Location]:
    return [each for each in folder.folders() if not each.name.startswith(".") and each.name not in _HOLD_NO_RUNS]
