"""The `raytrain check` command."""

import math
from typing import Annotated, Any

import typer

from raytrain.cli.arguments import AsJson, ConfigName, Overrides
from raytrain.cli.output import print_json, print_rows
from raytrain.tracking.formatting import duration_text, plot_text


def check(
    config: ConfigName,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(help="How many steps to try.")] = 6,
    as_json: AsJson = False,
) -> None:
    """Try a few steps, a save and a restore, and show what to expect. The run is not touched.

    Example: raytrain check ptb-small model.hidden=650
    """
    from raytrain.api import checking

    report = checking.check(config, *overrides or (), steps=steps)
    if as_json:
        print_json(report)
    else:
        print_rows(_rows(report))
        print(f"\nlearning rate\n{plot_text(report['rates'])}")
    if not report["sound"]:
        raise typer.Exit(1)


def _rows(report: dict[str, Any]) -> dict[str, str]:
    parameters = f"{report['parameters']:,}"
    if frozen := report["parameters"] - report["trained_parameters"]:
        parameters += f", of which {frozen:,} are frozen at first"
    losses = report["losses"]
    loss = f"{losses[0]:.4f} at first, {losses[-1]:.4f} after {len(losses)} steps"
    if not all(map(math.isfinite, losses)):
        loss += ". It is not finite: lower optimizer.lr, or check the data."
    problem = report["resume_problem"]
    if report["resumes_exactly"]:
        resume = f"the same weights. {problem}" if problem else "the same weights"
    elif report["exact"]:
        resume = f"DIFFERENT weights. {problem}"
    else:
        resume = "only rounding may differ, as train.exact is off"
    memory = "GPU" if report["device"] == "cuda" else "main"
    return {
        "parameters": parameters,
        "steps": f"{report['steps']:,}, with {math.ceil(report['steps_per_epoch']):,} in an epoch",
        "loss": loss,
        "memory": f"{_size(report['memory_bytes'])} of {memory} memory for each worker",
        "checkpoint": _size(report["checkpoint_bytes"]),
        "time": f"{report['step_seconds']:.3g} s a step on one worker, so about "
        f"{duration_text(report['expected_seconds'])} on {report['workers']}, plus starting, exchanging and saving",
        "resume": resume,
    }


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
