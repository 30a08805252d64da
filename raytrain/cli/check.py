"""The `raytrain check` command."""

import math
from typing import Annotated, Any

import typer

from raytrain.cli.arguments import AsJson, ConfigName, Overrides
from raytrain.cli.output import print_json, print_rows
from raytrain.tracking.formatting import duration_text, plot_text, size_text


def check(
    config: ConfigName,
    overrides: Overrides = None,
    steps: Annotated[
        int | None, typer.Option(help="How many steps to try. Unset: 6, or 0 if the model is too large for that.")
    ] = None,
    memory: Annotated[
        float | None, typer.Option(metavar="GB", help="The memory of a worker's device. Unset: this machine's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the memory that a worker needs, and try a few steps, a save and a restore. The run is not touched.

    Example: raytrain check ptb-small model.hidden=650
    """
    from raytrain.api import checking

    report = checking.check(config, *overrides or (), steps=steps, memory=memory)
    if as_json:
        print_json(report)
    else:
        print_rows(_size_rows(report) | _trial_rows(report))
        if report["rates"]:
            print(f"\nlearning rate\n{plot_text(report['rates'])}")
    if not report["sound"]:
        raise typer.Exit(1)


def _size_rows(report: dict[str, Any]) -> dict[str, str]:
    parameters = f"{report['parameters']:,}"
    if frozen := report["parameters"] - report["trained_parameters"]:
        parameters += f", of which {frozen:,} are frozen at first"
    kind = "GPU" if report["memory_device"] == "cuda" else "main"
    total = size_text(report["memory_bytes"])
    per_epoch = report["steps_per_epoch"]
    rows = {
        "parameters": parameters,
        "steps": f"{report['steps']:,}" + (f", with {math.ceil(per_epoch):,} in an epoch" if per_epoch else ""),
        "memory": f"{total} of {kind} memory for each worker, in slices of {report['slice_size']}",
    }
    for part, count in report["memory"].items():
        rows[f"  {part}"] = "unknown, as the task does not run on zeros" if count is None else size_text(count)
    rows["  copy to save"] = rows.pop("  checkpoint") + (", in main memory" if kind == "GPU" else "")
    if report["device_bytes"] is None:
        rows["fits"] = "pass --memory with a GPU's gigabytes to find out"
    elif advice := report["memory_advice"]:
        rows["fits"] = f"NO, not in {size_text(report['device_bytes'])}. {advice}"
    else:
        rows["fits"] = f"yes, in {size_text(report['device_bytes'])}"
    return rows | {"checkpoint": size_text(report["checkpoint_bytes"])}


def _trial_rows(report: dict[str, Any]) -> dict[str, str]:
    if not (losses := report["losses"]):
        return {"trial": "none, so the model was never allocated. --steps 6 would train it in this process"}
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
    return {
        "loss": loss,
        "time": f"{report['step_seconds']:.3g} s a step on one worker, so about "
        f"{duration_text(report['expected_seconds'])} on {report['workers']}, plus starting, exchanging and saving",
        "resume": resume,
    }
