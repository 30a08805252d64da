"""Prints results on standard output, and errors on standard error."""

import functools
import json
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import typer

from raytrain.errors import RaytrainError
from raytrain.tracking.formatting import counted, duration_text, metrics_text, printable, value_text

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
    from raytrain.storage.records import finite

    print(json.dumps(finite(values), default=str))


def print_rows(rows: Mapping[str, Any]) -> None:
    """Prints labels and values in two columns, leaving out the values that are None."""
    width = max(map(len, rows), default=0)
    for label, value in rows.items():
        if value is not None:
            text = str(value).replace("\n", "\n" + " " * (width + 2))
            print(printable(f"{label:<{width}}  {text}"))


def print_table(rows: list[dict[str, str]]) -> None:
    """Prints the rows in columns, below their keys."""
    header = {key: key for row in rows for key in row}
    widths = {key: max(len(row.get(key, "")) for row in (header, *rows)) for key in header}
    for row in (header, *rows) if rows else ():
        cells = (row.get(key, "").replace("\n", " ").ljust(width) for key, width in widths.items())
        print(printable("  ".join(cells).rstrip()))


def print_sweep(report: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    from raytrain.config.settings import show

    metric = report["metric"] or "score"
    rows = []
    for trial in report["trials"]:
        value = "" if trial["value"] is None else value_text(metric, trial["value"])
        settings = {key: show(setting) for key, setting in trial["settings"].items()}
        name = trial["run"].rpartition("/")[2]
        rows.append({"trial": name, "state": trial["state"], "step": f"{trial['step']:,}", metric: value, **settings})
    print_table(rows)
    print()
    failures = {trial["run"].rpartition("/")[2]: trial["error"] for trial in report["trials"]}
    state = f"{report['state']}, after {report['steps']:,} steps in all"
    print_rows(
        {
            **failures,
            "sweep": report["run"],
            "state": state,
            **{key: report[key] for key in ("best", "plot", "command")},
        }
    )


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
    left = None
    if status.seconds_left is not None:
        left = f"about {duration_text(status.seconds_left)}, to step {status.last_step}"
    print_rows(
        {
            "run": status.run,
            "state": f"{status.state} at step {status.step}, with {counted(status.epoch, 'epoch')} done",
            "now": status.waiting,
            "time left": left,
            "job": status.job_id,
            "attempts": attempts,
            "checkpoint": saved,
            "weights": status.weights_sha256,
            "spikes": f"{status.skipped_spikes} skipped" if status.skipped_spikes else None,
            "rollbacks": f"{status.rollbacks}, the latest {status.last_rollback}" if status.rollbacks else None,
            **{group: metrics_text(metrics) for group, metrics in groups.items()},
            "error": status.error,
        }
    )
