"""The `raytrain train` command."""

from raytrain.cli.arguments import AllowChange, AsJson, ConfigOrRun, Fresh, Overrides, Trust
from raytrain.cli.output import print_status


def train(
    config: ConfigOrRun,
    overrides: Overrides = None,
    fresh: Fresh = False,
    allow_change: AllowChange = False,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Train a model. The same command resumes it.

    Example: raytrain train shakespeare-gpt-cpu data.train=book.txt cluster.workers=4
    """
    from raytrain.api import training

    status = training.train(config, *overrides or (), fresh=fresh, allow_change=allow_change, trust=trust)
    from raytrain.launch.driver import is_first_rank

    if is_first_rank():
        print_status(status, as_json)
