"""Where a machine keeps what it can fetch or find out again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "raytrain"
    return Path(os.environ.get("RAYTRAIN_CACHE_DIR") or default)
