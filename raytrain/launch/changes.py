"""What a resume may change."""

from typing import Any

from raytrain.config.data import SPLITS, STORAGE_KEYS
from raytrain.config.settings import Config, flatten, show
from raytrain.errors import InputError
from raytrain.runs.folder import RunFolder

_FIXED = ("model.", "data.", "train.batch_size", "run.seed", "init.")
# A Dataset's arguments often hold a path, which differs on another machine.
_GUARDED = ("optimizer.", "task.", "data.args.", *(f"data.{split}." for split in SPLITS))
# The splits may be named differently, as long as their content is the same. That is checked by fingerprint.
_FREE = (*(f"data.{key}" for key in (*STORAGE_KEYS, *SPLITS)), "task.sample_tokens")

NEW_RUN = "Use a new run.dir, or pass --fresh to set the old run aside."


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before, after = flatten(old.stored_values()), flatten(new.stored_values())
    changed = {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}
    # Where a kind has changed, the keys that came and went with it say nothing more.
    sections = tuple(key.removesuffix("kind") for key in changed if key.endswith(".kind"))
    return {
        key: pair for key, pair in changed.items() if (key in before and key in after) or not key.startswith(sections)
    }


def describe(run: RunFolder, changes: dict[str, tuple[Any, Any]]) -> str:
    return "\n".join(
        f"{run} was trained with {key}={show(old)}, and this config says {show(new)}."
        for key, (old, new) in changes.items()
    )


def training_changes(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The changes that make a different model."""
    changes = differences(old, new)
    if not new.init.source and not new.init.vectors:  # It has done its work.
        changes = {key: pair for key, pair in changes.items() if not key.startswith("init.")}
    return {key: pair for key, pair in changes.items() if key.startswith(_FIXED + _GUARDED) and key not in _FREE}


def require_resumable(run: RunFolder, old: Config, new: Config, allow_change: bool) -> None:
    changes = training_changes(old, new)
    if fixed := {key: pair for key, pair in changes.items() if not key.startswith(_GUARDED)}:
        keeps = f" A new run can start from its weights, with init.source={run}." * (
            not any(key.startswith("init.") for key in fixed)
        )
        raise InputError(f"{describe(run, fixed)} {NEW_RUN}{keeps}")
    if changes and not allow_change:
        raise InputError(
            f"{describe(run, changes)} To compare settings, give each a run.dir of its own. "
            "To go on with this run under the new ones, pass --allow-change."
        )
