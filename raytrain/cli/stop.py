"""The `raytrain stop` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AsJson, RunName
from raytrain.cli.output import print_status, print_sweep


def stop(
    run: RunName,
    address: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The Ray dashboard of a pending job. By default where submit sent it."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Ask a run or a sweep to save and stop, and wait until it has.

    Example: raytrain stop runs/demo
    """
    from raytrain.api import watching

    status = watching.stop(run, address)
    if not status.attempts and (report := watching.sweep_status(run)):
        print_sweep(report, as_json)
    else:
        print_status(status, as_json)
