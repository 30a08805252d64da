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

    found = checking.check(config, *overrides or (), steps=steps)
    if as_json:
        print_json(found)
    else:
        print_rows(_rows(found))
        print(f"\nlearning rate\n{plot_text(found['rates'])}")
    if not found["sound"]:
        raise typer.Exit(1)


def _rows(found: dict[str, Any]) -> dict[str, str]:
    frozen, losses = found["parameters"] - found["trained_parameters"], found["losses"]
    diverges = "" if all(map(math.isfinite, losses)) else ". It is not finite: lower optimizer.lr, or check the data."
    differs = (
        "only rounding may differ, as train.exact is off"
        if not found["exact"]
        else (
            "DIFFERENT weights. Keep all state in the model's parameters and buffers, or in the carry, and draw random "
            "numbers from the global generators."
        )
    )
    memory, expected = "GPU" if found["device"] == "cuda" else "main", duration_text(found["expected_seconds"])
    return {
        "parameters": f"{found['parameters']:,}{f', of which {frozen:,} are frozen at first' * bool(frozen)}",
        "steps": f"{found['steps']:,}, with {math.ceil(found['steps_per_epoch']):,} in an epoch",
        "loss": f"{losses[0]:.4f} at first, {losses[-1]:.4f} after {len(losses)} steps{diverges}",
        "memory": f"{_size(found['memory_bytes'])} of {memory} memory for each worker",
        "checkpoint": _size(found["checkpoint_bytes"]),
        "time": f"{found['step_seconds']:.3g} s a step on one worker, so about {expected} "
        f"on {found['workers']}, plus starting, exchanging and saving",
        "resume": "the same weights" if found["resumes_exactly"] else differs,
    }


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
