"""The `raytrain eval` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AsJson, Overrides, RunName, Trust, Weights, Which
from raytrain.cli.output import print_json, print_rows, print_table
from raytrain.tracking.formatting import value_text


def eval(
    run: RunName,
    overrides: Overrides = None,
    split: Annotated[
        str | None, typer.Option(metavar="train|valid|test", help="By default test, or valid if there is none.")
    ] = None,
    checkpoint: Which = "best",
    weights: Weights = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Score a checkpoint on a whole split, or on other files.

    Example: raytrain eval runs/ptb-small data.test=other.txt
    """
    from raytrain.api.evaluating import evaluate
    from raytrain.config.attacks import attack_text

    scores = evaluate(run, *overrides or (), split=split, checkpoint=checkpoint, weights=weights, trust=trust)
    if as_json:
        print_json(scores)
        return
    if "attack" in scores:
        scores["attack"] = attack_text(scores["attack"])
    curve = scores.pop("curve", [])
    print_rows({name: value_text(name, value) if isinstance(value, float) else value for name, value in scores.items()})
    if curve:
        print()
        print_table(
            [
                {
                    name: f"{value:.4g}" if name == "epsilon" else value_text(name, value)
                    for name, value in point.items()
                }
                for point in curve
            ]
        )
