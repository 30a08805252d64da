"""The `raytrain export` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AsJson, Overrides, RunName, Trust, Weights, Which
from raytrain.cli.output import print_json, print_rows


def export(
    run: RunName,
    out: Annotated[str, typer.Option(metavar="PATH", help="A file or folder, or a URL.")],
    overrides: Overrides = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="safetensors|npz|huggingface|adapter|mlflow", help="By default safetensors, or as --out ends."
        ),
    ] = None,
    checkpoint: Which = "best",
    weights: Weights = None,
    register: Annotated[str | None, typer.Option(metavar="NAME", help="Add it to MLflow's model registry.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint for other programs.

    Example: raytrain export runs/mnist --format mlflow --out mnist-model
    """
    from raytrain.api import exporting

    report = exporting.export(
        run,
        out,
        *overrides or (),
        format=format,
        checkpoint=checkpoint,
        weights=weights,
        register=register,
        overwrite=overwrite,
        trust=trust,
    )
    if as_json:
        print_json(report)
    else:
        print_rows(report)
