"""The `raytrain predict` command."""

from typing import Annotated, Any

import typer

from raytrain.cli.arguments import AsJson, RunName, Trust, Weights, Which
from raytrain.cli.output import print_json, print_rows


def predict(
    run: RunName,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Images, tables or texts: files, folders or URLs.")
    ],
    top: Annotated[int, typer.Option(help="How many of the likeliest classes to show.")] = 5,
    checkpoint: Which = "best",
    weights: Weights = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Predict for images, a table's rows or texts, with the preprocessing that the model was trained with.

    Example: raytrain predict runs/cifar10-resnet20 cat.jpg holiday/
    """
    from raytrain.api import predicting

    predictions = predicting.predict(run, *files, top=top, checkpoint=checkpoint, weights=weights, trust=trust)
    if as_json:
        print_json({"predictions": predictions})
        return
    rows = {}
    for prediction in predictions:
        row = f", row {prediction['row']}" if "row" in prediction else ""
        rows[prediction["file"] + row] = _text(prediction)
    print_rows(rows)


def _text(prediction: dict[str, Any]) -> str:
    if "probabilities" in prediction:
        return "  ".join(f"{name} {share:.1%}" for name, share in prediction["probabilities"].items())
    return f"{prediction['value']:.6g}" if "value" in prediction else str(prediction["text"])
