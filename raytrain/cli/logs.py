"""The `raytrain logs` command."""

import dataclasses
from typing import Annotated

import typer

from raytrain.cli.arguments import AsJson, RunName
from raytrain.cli.output import print_json
from raytrain.tracking.formatting import printable


def logs(
    run: RunName,
    attempt: Annotated[int | None, typer.Option(metavar="N", help="Only this attempt, counted from 1.")] = None,
    worker: Annotated[int | None, typer.Option(metavar="N", help="Only this worker, counted from 0.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Show new lines until the run ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a run's driver and workers have printed.

    Example: raytrain logs s3://bucket/runs/ptb --follow
    """
    from raytrain.api.logs import logs as read_logs

    lines = read_logs(run, attempt=attempt, worker=worker, follow=follow)
    if as_json:
        print_json({"lines": [dataclasses.asdict(line) for line in lines]})
        return
    shown = 0
    for line in lines:
        if line.attempt != shown:
            shown = line.attempt
            print(f"--- attempt {shown}")
        print(printable(f"{line.time[:19].replace('T', ' ')} {line.source:<9} {line.text}"), flush=follow)
