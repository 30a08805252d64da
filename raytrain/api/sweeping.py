"""Runs a sweep."""

from typing import Any

from raytrain.config.loading import ConfigSource
from raytrain.config.parsing import Override
from raytrain.config.space import load_sweep
from raytrain.errors import TrainingError
from raytrain.runs.sweeps import SweepFolder
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal


def sweep(
    config: ConfigSource, *overrides: Override, fresh: bool = False, allow_change: bool = False, quiet: bool = False
) -> dict[str, Any]:
    """Trains a trial for each point of a grid, or each draw from some ranges, or goes on with those that have begun.

    An override is "key=[a,b]" or "key=loguniform(low,high)", or the same in a mapping. The result has `best`, which is
    a run folder, the `command` that trains it alone, and the `trials` from best to worst.
    """
    loaded = load_sweep(config, overrides)
    from raytrain.sweeps.driver import drive_sweep
    from raytrain.sweeps.report import sweep_report

    record = drive_sweep(loaded, fresh, allow_change, Terminal(quiet))
    if record.state == "failed":
        first = record.trials[0]
        raise TrainingError(f"Every trial has failed. {first.name}: {first.error}")
    return sweep_report(SweepFolder(Location.of(loaded.config.run.dir)), record, loaded)
