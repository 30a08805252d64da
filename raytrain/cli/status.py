"""The `raytrain status` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AsJson, RunName
from raytrain.cli.output import print_status, print_sweep
from raytrain.periodic import ticks


def status(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Show its progress until it ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where a run or a sweep stands.

    Example: raytrain status s3://bucket/runs/ptb --follow
    """
    from raytrain.api import watching

    if not watching.sweep_status(run):
        print_status(watching.status(run, follow), as_json)
        return
    for _ in ticks(2):
        report = watching.sweep_status(run) or {}
        if not follow or report["state"] != "running":
            print_sweep(report, as_json)
            return
