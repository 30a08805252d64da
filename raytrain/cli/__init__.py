"""The `raytrain` command. Each subcommand has a file that parses its arguments, calls the API and prints.

Those files import the API only when they run, so that `--help` does not wait for torch.
"""

import io
import sys
from typing import Annotated

import typer

from raytrain.cli import (
    check,
    eval,
    export,
    generate,
    k8s,
    list,
    logs,
    predict,
    prepare,
    score,
    status,
    stop,
    submit,
    sweep,
    sync,
    train,
    verify,
)
from raytrain.cli.output import reporting_errors
from raytrain.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in (
    *(train, sweep, check, prepare, submit, k8s),
    *(list, status, logs, stop, verify, sync),
    *(eval, generate, score, predict, export),
):
    command = getattr(module, module.__name__.rpartition(".")[2])  # It has the name of its file.
    app.command()(reporting_errors(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"raytrain {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Kill a run, move it, resize it, and the same model comes out.

    Start with: raytrain train demo
    """


def main() -> None:
    # A sample may hold characters that the locale cannot print.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="raytrain")
