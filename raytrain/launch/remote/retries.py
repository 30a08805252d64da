"""The budget of `submit --retries`, which the command that waits shares with the job that it has sent."""

import re
from dataclasses import dataclass

_ANNOUNCEMENT = re.compile(r"\. Retry (\d+) of \d+\.$")


@dataclass
class Retries:
    """How many retries a submission may make, and how many it has made."""

    limit: int
    used: int = 0
    since: float = 0
    """When its first job began, by the cluster's clock. What a run folder holds from before then is not its own."""

    @property
    def left(self) -> int:
        return max(self.limit - self.used, 0)

    def spend(self, reason: str) -> str:
        """Counts a retry, and returns its announcement."""
        self.used += 1
        return f"{reason} Retry {self.used} of {self.limit}."

    def count(self, line: str) -> None:
        """Counts a retry that this line of the job's log announces. The log is the job's only way back."""
        if announcement := _ANNOUNCEMENT.search(line):
            self.used = max(self.used, int(announcement[1]))

    def prefix(self) -> list[str]:
        """Returns the words that put a job's command under `watchdog.py`, with what is left of this budget."""
        if not self.limit:
            return []
        return ["python3", "-m", "raytrain.launch.remote.watchdog", str(self.limit), str(self.used), str(self.since)]
