"""Prints results on standard output, and errors on standard error."""

import functools
import json
import math
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import typer

from raytrain.errors import RaytrainError
from raytrain.tracking.formatting import counted, metrics_text, printable

if TYPE_CHECKING:
    from raytrain.runs.status import Status


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that raytrain's errors and a signal end it with their exit status, and no traceback."""

    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
        except RaytrainError as error:
            print(printable(str(error)), file=sys.stderr)
            raise typer.Exit(error.exit_status) from None
        except KeyboardInterrupt as interruption:
            raise typer.Exit(getattr(interruption, "exit_status", 130)) from None

    return run


def print_json(values: Mapping[str, Any]) -> None:
    print(json.dumps(_finite(values)))


def print_rows(rows: Mapping[str, Any]) -> None:
    """Prints labels and values in two columns, leaving out the values that are None."""
    width = max(map(len, rows), default=0)
    for label, value in rows.items():
        if value is not None:
            print(printable(f"{label:<{width}}  {value}"))


def print_status(status: "Status", as_json: bool) -> None:
    if as_json:
        print_json(status.model_dump())
        return
    groups: dict[str, dict[str, float]] = {}
    for name, value in status.metrics.items():
        groups.setdefault(name.partition("/")[0], {})[name] = value
    saved = "none yet" if status.checkpoint_step is None else f"step {status.checkpoint_step}"
    if status.best_step is not None:
        saved += f"; the best is step {status.best_step}"
    attempts = f"{status.attempts}, the latest on {counted(status.workers, 'worker')}" if status.workers else 0
    print_rows(
        {
            "run": status.run,
            "state": f"{status.state} at step {status.step}, with {counted(status.epoch, 'epoch')} done",
            "now": status.waiting,
            "attempts": attempts,
            "checkpoint": saved,
            "weights": status.weights_sha256,
            "spikes": f"{status.skipped_spikes} skipped" if status.skipped_spikes else None,
            "rollbacks": f"{status.rollbacks}, the latest {status.last_rollback}" if status.rollbacks else None,
            **{group: metrics_text(metrics) for group, metrics in groups.items()},
            "error": status.error,
        }
    )


def _finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
