"""Merges layers of settings so that an attack's step size is derived anew when a later layer changes the attack."""

import copy
from typing import Any

from pydantic import ValidationError

from raytrain.config.attacks import AttackSettings
from raytrain.config.merging import merge
from raytrain.config.settings import Config

Values = dict[str, Any]

_KEYS_FROM_TASK = ("epsilon", "norm")


def merge_layer(inherited: Values, given: Values) -> Values:
    """Merges `given` over `inherited`, and drops the inherited step size of an attack that it no longer suits."""
    merged: Values = merge(Config, inherited, given)
    for section in ("task", "eval"):
        before = _attack_settings(inherited, section)
        after = _attack_settings(merged, section)
        if not before or not after or "step_size" in _attack_values(given, section):
            continue
        # A training attack keeps its recipe's step while that works. An evaluation's must be as strong as it can be.
        is_changed = (before.epsilon, before.step_count) != (after.epsilon, after.step_count)
        if before.is_l2 != after.is_l2 or (is_changed and (section == "eval" or after.cannot_reach_epsilon())):
            _attack_values(merged, section).pop("step_size", None)
    return merged


def reopened(stored: Values) -> Values:
    """Prepares a checkpoint's settings for new overrides: `eval.attack` follows `task.attack` again, and reaches ε."""
    values = copy.deepcopy(stored)
    own = _attack_values(values, "eval")
    attack = _attack_settings(values, "eval")
    if attack and attack.cannot_reach_epsilon():
        del own["step_size"]
    for key in _KEYS_FROM_TASK:
        if own.get(key) == _attack_values(values, "task").get(key):
            own.pop(key, None)
    return values


def _attack_values(values: Values, section: str) -> Values:
    """Returns the mapping at `section.attack` itself, so that the caller can edit it."""
    attack = values[section].get("attack") if isinstance(values.get(section), dict) else None
    return attack if isinstance(attack, dict) else {}


def _attack_settings(values: Values, section: str) -> AttackSettings | None:
    """Returns the section's attack, or None if it has a mistake, which the check of the whole config reports."""
    from_task = {key: _attack_values(values, "task").get(key) for key in _KEYS_FROM_TASK}
    own = {key: value for key, value in _attack_values(values, section).items() if value is not None}
    try:
        return AttackSettings.model_validate(from_task | own)
    except ValidationError:
        return None
