"""The `raytrain sync` command."""

from raytrain.cli.arguments import AsJson, Overrides, RunName
from raytrain.cli.output import print_json, print_rows


def sync(run: RunName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Send MLflow whatever it lacks of a run.

    Example: raytrain sync s3://bucket/runs/ptb tracking.uri=http://mlflow:5000
    """
    from raytrain.api import watching

    report = watching.sync(run, *overrides or ())
    if as_json:
        print_json(report)
    else:
        print_rows({name.replace("_", " "): value for name, value in report.items()})
