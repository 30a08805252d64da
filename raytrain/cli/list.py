"""The `raytrain list` command."""

import builtins
from typing import Annotated, Any

import typer

from raytrain.cli.arguments import AsJson
from raytrain.cli.output import print_json, print_table
from raytrain.tracking.formatting import age_text, size_text, value_text

_MAX_SETTINGS = 4
_MAX_VALUE_CHARACTERS = 30


def list(
    folder: Annotated[str, typer.Argument(metavar="[FOLDER]", help="A folder or URL that holds runs.")] = "runs",
    as_json: AsJson = False,
) -> None:
    """List the runs below a folder, with the settings in which they differ.

    Example: raytrain list s3://bucket/runs
    """
    from raytrain.api.listing import list_runs
    from raytrain.tracking.terminal import Terminal

    runs = list_runs(folder)
    if as_json:
        print_json({"runs": runs})
        return
    keys = builtins.list(dict.fromkeys(key for run in runs for key in run["settings"]))
    keys.sort(key=lambda key: not key.endswith(".kind"))
    print_table([_row(run, keys[:_MAX_SETTINGS]) for run in runs])
    terminal = Terminal()
    if not runs:
        terminal.note(f"There are no runs below {folder}.")
    if len(keys) > _MAX_SETTINGS:
        terminal.note(f"They differ in {len(keys) - _MAX_SETTINGS} more settings, which --json shows.")
    for run in runs:
        if "error" in run:
            terminal.warn(run["error"])


def _row(run: dict[str, Any], keys: builtins.list[str]) -> dict[str, str]:
    from raytrain.config.settings import show

    row = {"run": run["run"], "state": run["state"]}
    if "error" in run:
        return row
    best = run["best"]
    row["step"] = f"{run['step']:,}"
    row["best"] = f"{best['metric']} {value_text(best['metric'], best['value'])}" if best else ""
    row["age"] = age_text(run["age_seconds"])
    row["size"] = size_text(run["bytes"])
    for key in keys:
        text = show(run["settings"][key]) if key in run["settings"] else ""
        row[key] = text if len(text) <= _MAX_VALUE_CHARACTERS else f"...{text[3 - _MAX_VALUE_CHARACTERS :]}"
    return row
