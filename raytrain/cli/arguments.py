"""Arguments and options that several commands take."""

from typing import Annotated

import typer

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a shipped config.")]
ConfigOrRun = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, the name of a shipped config, or a run folder.")
]
AsSweep = Annotated[bool, typer.Option("--sweep", help="Run `raytrain sweep`, so that KEY=[A,B] lists choices.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run folder: a path or a URL.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Which = Annotated[str, typer.Option("--checkpoint", metavar="best|latest|STEP", help="The checkpoint to use.")]
Weights = Annotated[str | None, typer.Option(metavar="raw|averaged", help="By default those that the run evaluated.")]
Trust = Annotated[bool, typer.Option("--trust", help="Run the module:name code that the run holds.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Set the old run aside, and start from zero.")]
AllowChange = Annotated[bool, typer.Option("--allow-change", help="Resume although the optimizer or task has changed.")]
