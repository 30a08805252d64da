"""The `raytrain status` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AsJson, RunName
from raytrain.cli.output import print_status


def status(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Show its progress until it ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where a run stands.

    Example: raytrain status s3://bucket/runs/ptb --follow
    """
    from raytrain.api import watching

    print_status(watching.status(run, follow), as_json)
