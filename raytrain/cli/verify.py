"""The `raytrain verify` command."""

import typer

from raytrain.cli.arguments import AsJson, RunName
from raytrain.cli.output import print_json, print_rows


def verify(run: RunName, as_json: AsJson = False) -> None:
    """Check every checkpoint against its checksums. Ends with status 1 if any is damaged.

    Example: raytrain verify s3://bucket/runs/ptb
    """
    from raytrain.api import watching

    report = watching.verify(run)
    if as_json:
        print_json(report)
    else:
        rows = {}
        for checkpoint in report["checkpoints"]:
            rows[checkpoint["folder"]] = ": ".join(filter(None, (checkpoint["state"], checkpoint["problem"])))
        if report["resume_step"] is not None:
            rows["resume"] = f"from step {report['resume_step']}"
        elif report["sound"]:
            rows["resume"] = "from the start"
        else:
            rows["resume"] = "not possible. Restore a checkpoint, or pass --fresh."
        print_rows(rows)
    if not report["sound"]:
        raise typer.Exit(1)
