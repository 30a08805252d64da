"""Locates the folder in which a machine caches shards, downloads and whatever else it can get again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Returns the folder in which this machine caches shards, downloads and whatever else it can get again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "raytrain"
    return Path(os.environ.get("RAYTRAIN_CACHE_DIR") or default)
