"""What a resume may change."""

from raytrain.config.comparing import Changes, differences
from raytrain.config.data import SPLITS, STORAGE_KEYS
from raytrain.config.settings import Config, show
from raytrain.errors import InputError
from raytrain.runs.folder import RunFolder

_FIXED = ("model.", "data.", "train.batch_size", "run.seed", "init.")
# A Dataset's arguments often hold a path, which differs on another machine.
_GUARDED = ("optimizer.", "task.", "data.args.", *(f"data.{split}." for split in SPLITS))
# The splits may be named differently, as long as their content is the same. That is checked by fingerprint.
_FREE = (*(f"data.{key}" for key in (*STORAGE_KEYS, *SPLITS)), "task.sample_tokens")

NEW_RUN = "Use a new run.dir, or pass --fresh to set the old run aside."


def ways_on(run: RunFolder) -> str:
    return f"{NEW_RUN} A new run can start from its weights, with init.source={run}."


def describe(run: RunFolder, changes: Changes) -> str:
    return "\n".join(
        f"{run} was trained with {key}={show(old)}, and this config says {show(new)}."
        for key, (old, new) in changes.items()
    )


def training_changes(old: Config, new: Config) -> Changes:
    """The changes that make a different model."""
    changes = differences(old, new)
    if not new.init.source and not new.init.vectors:  # It has done its work.
        changes = {key: pair for key, pair in changes.items() if not key.startswith("init.")}
    return {key: pair for key, pair in changes.items() if key.startswith(_FIXED + _GUARDED) and key not in _FREE}


def require_resumable(run: RunFolder, old: Config, new: Config, allow_change: bool) -> None:
    changes = training_changes(old, new)
    if fixed := {key: pair for key, pair in changes.items() if not key.startswith(_GUARDED)}:
        is_about_init = any(key.startswith("init.") for key in fixed)
        raise InputError(f"{describe(run, fixed)} {NEW_RUN if is_about_init else ways_on(run)}")
    if changes and not allow_change:
        raise InputError(
            f"{describe(run, changes)} To compare settings, give each a run.dir of its own. "
            "To go on with this run under the new ones, pass --allow-change."
        )
