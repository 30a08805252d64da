"""Finds the settings in which two configs differ."""

from typing import Any

from raytrain.config.settings import Config, flatten
from raytrain.redaction import is_same_setting

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value, by dotted key."""

_SCORING_KEYS = ("eval.max_batches", "eval.weights", "eval.attack", "task.")


def differences(old: Config, new: Config) -> Changes:
    """Returns the changed settings, without credentials. A rotated key or a fresh URL signature is no change."""
    before = flatten(old.values())
    after = flatten(new.values())
    changed = [key for key in before | after if not is_same_setting(key, before.get(key), after.get(key))]
    # Where a kind has changed, the keys that came and went with it say nothing more.
    sections = tuple(key.removesuffix("kind") for key in changed if key.endswith(".kind"))
    shown_before = flatten(old.stored_values())
    shown_after = flatten(new.stored_values())
    return {
        key: (shown_before.get(key), shown_after.get(key))
        for key in changed
        if (key in before and key in after) or not key.startswith(sections)
    }


def scoring_changes(old: Config, new: Config) -> Changes:
    """Returns the changes under which the same weights would get other evaluation figures."""
    changes = differences(old, new)
    return {key: pair for key, pair in changes.items() if key.startswith(_SCORING_KEYS) and key != "task.sample_tokens"}
