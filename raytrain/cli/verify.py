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
        rows = {
            each["folder"]: ": ".join(filter(None, (each["state"], each["problem"]))) for each in report["checkpoints"]
        }
        if report["resume_step"] is not None:
            resume = f"from step {report['resume_step']}"
        else:
            resume = "from the start" if report["sound"] else "not possible. Restore a checkpoint, or pass --fresh."
        print_rows({**rows, "resume": resume})
    if not report["sound"]:
        raise typer.Exit(1)
