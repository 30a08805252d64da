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
            metavar="safetensors|npz|onnx|huggingface|adapter|mlflow", help="By default safetensors, or as --out ends."
        ),
    ] = None,
    checkpoint: Which = "best",
    weights: Weights = None,
    classes: Annotated[
        str | None, typer.Option(metavar="FILE|data", help="Name the classes, by a file's lines or as the data does.")
    ] = None,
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
        classes=classes,
        register=register,
        overwrite=overwrite,
        trust=trust,
    )
    if as_json:
        print_json(report)
        return
    for key in report.keys() & {"inputs", "outputs"}:
        report[key] = "\n".join(f"{name} ({', '.join(map(str, shape))})" for name, shape in report[key].items())
    if "difference" in report:
        report["difference"] = f"{report['difference']:.2g} at most, between onnxruntime and torch"
    print_rows(report)
