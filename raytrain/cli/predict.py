"""The `raytrain predict` command."""

from typing import Annotated, Any

import typer

from raytrain.cli.arguments import AsJson, RunName, Trust, Weights, Which
from raytrain.cli.output import print_json, print_rows


def predict(
    run: RunName,
    files: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Images, tables or texts: files, folders or URLs.")
    ],
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a row for each input to this .csv, .jsonl or .parquet.")
    ] = None,
    top: Annotated[int, typer.Option(help="How many of the likeliest classes to show.")] = 5,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column of a table. May be repeated.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="The inputs in one forward pass.")] = 64,
    workers: Annotated[int | None, typer.Option(help="Processes for a large input. By default one a core.")] = None,
    checkpoint: Which = "best",
    weights: Weights = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")] = False,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Predict for images, a table's rows or texts, with the preprocessing that the model was trained with.

    Example: raytrain predict runs/cifar10-resnet20 cat.jpg holiday/ --out classes.csv
    """
    from raytrain.collector import collector_paused

    with collector_paused():
        from raytrain.api import predicting

    result = predicting.predict(
        run,
        *files,
        out=out,
        top=top,
        keep=keep or (),
        batch_size=batch_size,
        workers=workers,
        checkpoint=checkpoint,
        weights=weights,
        overwrite=overwrite,
        trust=trust,
    )
    if as_json:
        print_json(result if out else {"predictions": result})
    elif out:
        print_rows(result)
    else:
        print_rows({_place(prediction): _text(prediction) for prediction in result})


def _place(prediction: dict[str, Any]) -> str:
    return f"{prediction['file']}, row {prediction['row']}" if "row" in prediction else str(prediction["file"])


def _text(prediction: dict[str, Any]) -> str:
    if "error" in prediction:
        return f"error: {prediction['error']}"
    if isinstance(prediction.get("probabilities"), dict):
        return "  ".join(f"{name} {share:.1%}" for name, share in prediction["probabilities"].items())
    values = {name: value for name, value in prediction.items() if name not in ("file", "row")}
    texts = {name: f"{value:.6g}" if isinstance(value, float) else str(value) for name, value in values.items()}
    return "  ".join(text if len(texts) == 1 else f"{name} {text}" for name, text in texts.items())
