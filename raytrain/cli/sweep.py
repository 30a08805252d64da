"""The `raytrain sweep` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AsJson, ConfigName
from raytrain.cli.output import print_sweep


def sweep(
    config: ConfigName,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUES]...",
            help="Choices as [A,B], one value, or (LOW,HIGH) after uniform, loguniform, randint or lograndint.",
        ),
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Set the old sweep aside, and start from zero.")] = False,
    allow_change: Annotated[bool, typer.Option("--allow-change", help="Go on although the code has changed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a trial for each of many settings, side by side. The same command resumes it.

    Example: raytrain sweep demo 'optimizer.lr=loguniform(1e-4,1e-2)' sweep.trials=12 sweep.stop_early=true
    """
    from raytrain.api import sweeping

    print_sweep(sweeping.sweep(config, *overrides or (), fresh=fresh, allow_change=allow_change), as_json)
