"""The interface of a callback, which watches a run and may end it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Request = Literal["stop", "finish"]


@dataclass
class Event:
    """Tells a callback where the run stands, and takes its request."""

    run: str
    """The run folder."""
    step: int
    epoch: float
    metrics: Mapping[str, float]
    """The new figures, by their full names, such as `train/loss` or `valid/accuracy`. After a save, the latest."""
    split: str | None = None
    """The split that was evaluated."""
    checkpoint: str | None = None
    """The folder of the checkpoint that was saved."""
    request: Request | None = field(default=None, init=False)

    def stop(self) -> None:
        """Has the run save and stop at this step, as `raytrain stop` would. The same command resumes it."""
        self.request = self.request or "stop"

    def finish(self) -> None:
        """Makes this step the run's last, as `eval.patience` would. It is not for `on_save`."""
        self.request = "finish"


class Callback:
    """Watches a run of any task. Subclass it, write the methods that you need, and name it in `train.callbacks`.

    It runs on the first worker, between steps. The steps since the last checkpoint run again after a kill, and so do
    their calls.
    """

    def on_metrics(self, event: Event) -> None:
        """Runs after each record of the training metrics."""

    def on_evaluation(self, event: Event) -> None:
        """Runs after each split that is evaluated."""

    def on_save(self, event: Event) -> None:
        """Runs once a checkpoint is stored. If a callback has this method, training waits for every save."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what it must remember across a restart: numbers and texts, in dicts and lists."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned. By default, each key names an attribute."""
        vars(self).update(state)
