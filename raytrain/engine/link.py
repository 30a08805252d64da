"""What a launcher tells a worker, besides the job."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

Request = Literal["stop", "regroup"]


@dataclass(frozen=True)
class Link:
    request: Callable[[], Request | None] = lambda: None
    """Both save at the next step. After `regroup` the run goes on with other workers, so it records no outcome."""
    node: str = field(default_factory=platform.node)
    reason: str | None = None
    """Why the workers before these ended."""
