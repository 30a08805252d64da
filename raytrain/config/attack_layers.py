"""A step size is written for one attack. It is derived anew when a later layer of settings makes that another."""

import copy
from typing import Any

from pydantic import ValidationError

from raytrain.config.attacks import AttackSettings
from raytrain.config.merging import merge
from raytrain.config.settings import Config

Values = dict[str, Any]

_FOLLOWING_THE_TASK = ("epsilon", "norm")


def layered(inherited: Values, given: Values) -> Values:
    """`given` over `inherited`, without the inherited step sizes that no longer fit."""
    merged: Values = merge(Config, inherited, given)
    for section in ("task", "eval"):
        before = _attack(inherited, section)
        after = _attack(merged, section)
        if not before or not after or "step_size" in _written(given, section):
            continue
        # A training attack keeps its recipe's step while that works. An evaluation's must be as strong as it can be.
        is_changed = (before.epsilon, before.step_count) != (after.epsilon, after.step_count)
        if before.is_l2 != after.is_l2 or (is_changed and (section == "eval" or after.falls_short())):
            _written(merged, section).pop("step_size", None)
    return merged


def reopened(stored: Values) -> Values:
    """A checkpoint's settings, with `eval.attack` following `task.attack` again, and able to reach its ε."""
    values = copy.deepcopy(stored)
    own = _written(values, "eval")
    if (attack := _attack(values, "eval")) and attack.falls_short():
        del own["step_size"]
    for key in _FOLLOWING_THE_TASK:
        if own.get(key) == _written(values, "task").get(key):
            own.pop(key, None)
    return values


def _written(values: Values, section: str) -> Values:
    attack = values[section].get("attack") if isinstance(values.get(section), dict) else None
    return attack if isinstance(attack, dict) else {}


def _attack(values: Values, section: str) -> AttackSettings | None:
    """None if it has a mistake, which the check of the whole config words."""
    followed = {key: _written(values, "task").get(key) for key in _FOLLOWING_THE_TASK}
    own = {key: value for key, value in _written(values, section).items() if value is not None}
    try:
        return AttackSettings.model_validate(followed | own)
    except ValidationError:
        return None
