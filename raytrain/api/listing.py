"""Lists the runs below a folder or URL."""

import os
import time
from typing import Any

from raytrain.errors import InputError
from raytrain.runs.listing import differing_settings, find_runs
from raytrain.runs.summary import Summary
from raytrain.storage.location import Location


def list_runs(folder: str | os.PathLike[str] = "runs") -> list[dict[str, Any]]:
    """Describes each run by its `run`, `state`, `step`, `best`, `age_seconds`, `bytes` and `settings`.

    `settings` has those in which the runs differ. A run that cannot be read has the state `damaged`, and an `error`.
    """
    top = Location.of(folder)
    if top.is_local and not os.path.isdir(top.url):
        raise InputError(f"{top} is not a folder. Name a folder or a URL that holds runs.")
    found = find_runs(top)
    summaries = {location: summary for location, summary in found.items() if isinstance(summary, Summary)}
    settings = dict(zip(summaries, differing_settings([each.config for each in summaries.values()]), strict=True))
    prefix = str(top)
    now = time.time()
    rows = []
    for location, summary in found.items():
        name = prefix + location.url.removeprefix(top.url) if not top.is_local else str(location)
        if isinstance(summary, Summary):
            facts = summary.model_dump(include={"state", "step", "best", "bytes"})
            rows.append({"run": name, **facts, "age_seconds": now - summary.created, "settings": settings[location]})
        else:
            rows.append({"run": name, "state": "damaged", "error": str(summary), "settings": {}})
    return rows
