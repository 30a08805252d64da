"""A run's result belongs to the config and the code that it was trained with."""

import os

from raytrain.config.comparing import differences, scoring_changes
from raytrain.config.settings import Config
from raytrain.errors import InputError
from raytrain.launch.resume import History, describe, training_changes, ways_on
from raytrain.runs.folder import RunFolder

_CHOOSING = ("eval.metric", "eval.mode", "eval.splits", "eval.final_splits")


def config_file(config: Config) -> str | None:
    """From the current folder, as the default `run.dir` is, so that both can move together."""
    return os.path.relpath(config.file) if config.file and os.path.isabs(config.file) else config.file


def require_own_run(config: Config, run: RunFolder, history: History, edited: list[str]) -> None:
    """Two configs of one name get the same default `run.dir`."""
    first = history.record.config_file
    own = config_file(config)
    if not config.has_default_run_dir or first is None or own in (None, first):
        return
    is_shipped = not os.path.splitext(first)[1]
    if (is_shipped or os.path.exists(first)) and (edited or differences(history.config, config)):
        raise InputError(
            f"{run} is the run of {'the shipped config ' * is_shipped}{first}, and {own} only has the same name. "
            f"Give it a run.dir of its own, or set run.dir={run} to go on with that run."
        )


def require_same_code(run: RunFolder, edited: list[str]) -> None:
    if edited:
        raise InputError(
            f"{run} has finished, and {', '.join(edited)} has changed since. {ways_on(run)} "
            "To train on with the new code, raise train.steps or train.epochs and pass --allow-change."
        )


def require_same_result(config: Config, run: RunFolder, trained: Config, edited: list[str]) -> None:
    """For a run with no step left, whose figures are about to be given as this command's answer."""
    require_same_code(run, edited)
    if changes := training_changes(trained, config):
        raise InputError(
            f"{describe(run, changes)} It has finished, so no step would use that. "
            f"Raise train.steps or train.epochs too. {ways_on(run)}"
        )
    choosing = {key: pair for key, pair in differences(trained, config).items() if key in _CHOOSING}
    if changes := scoring_changes(trained, config) | choosing:
        raise InputError(
            f"{describe(run, changes)} It has finished, so its figures are those of the old settings. "
            f"Give the new ones to `raytrain eval {run}`, or raise train.steps or train.epochs."
        )
