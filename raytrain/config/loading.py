"""Loads a Config from a path, a shipped config's name or a mapping, with its `extends` and overrides."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from raytrain.config.attacks import AttackSettings
from raytrain.config.checking import check
from raytrain.config.parsing import Origins, Override, parse_file, parse_overrides
from raytrain.config.section import merge, suggestion
from raytrain.config.settings import Config, flatten, show
from raytrain.errors import InputError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Values = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}


def load_config(source: ConfigSource, overrides: Iterable[Override] = ()) -> Config:
    origins = Origins()
    name, values = read_source(source, origins)
    return _overridden(merge(Config, {"run": {"dir": f"runs/{name}"}}, values), overrides, origins)


def load_stored_config(values: Values, run: str, sources: dict[str, str], overrides: Iterable[Override]) -> Config:
    """Loads the settings and the code that a run holds, for the folder where that run is now."""
    origins = Origins({(): run, ("run", "dir"): run}, sources=sources)
    return _overridden(merge(Config, values, {"run": {"dir": run}}), overrides, origins)


def read_source(source: ConfigSource, origins: Origins) -> tuple[str, Values]:
    """Returns a config's name, and its values with those that it extends."""
    if isinstance(source, Mapping):
        own = Origins(lifter=origins.lifter)
        return "run", _extended(parse_overrides([source], own), own, Path(), origins, ())
    path = _find(os.fspath(source), Path())
    origins.file = path.stem if path == shipped_configs().get(path.stem) else os.path.abspath(path)
    return path.stem, _read(path, origins, ())


def _overridden(values: Values, overrides: Iterable[Override], origins: Origins) -> Config:
    changes = parse_overrides(overrides, origins)
    if "sweep" in changes:
        raise InputError(origins.describe(("sweep",), "is for `raytrain sweep`. Use that command, or remove it."))
    values.pop("sweep", None)
    return completed(merge_layer(values, changes), origins)


def completed(values: Values, origins: Origins) -> Config:
    """Checks the values of all layers, and fills in the settings that `run.dir` names."""
    config = check(values, origins)
    # Not in `check`, as a run that holds such an attack must still open.
    attack = config.eval.attack
    if attack and attack.cannot_reach_epsilon():
        raise config.mistake(
            "eval.attack.step_size",
            f"is too small: {attack.step_count} × {attack.step_size:g} cannot reach epsilon={attack.epsilons[-1]:g}, "
            "so the model would seem more robust than it is. Remove it, and it is derived from epsilon.",
        )
    return config.model_copy(update={"run": config.run.model_copy(update={"dir": _run_dir(config)})})


def _find(name: str, beside: Path, chain: tuple[Path, ...] = ()) -> Path:
    """Finds a config's file: beside the one that names it, in the current folder, or among the shipped ones."""
    shipped = shipped_configs()
    given = Path(os.path.expanduser(name))
    candidates = [beside / given, beside / f"{given}.yaml", given, shipped.get(name.removesuffix(".yaml"))]
    found = [path for path in candidates if path and os.path.exists(path) and not os.path.isdir(path)]
    # A user's ptb-small.yaml may extend the shipped config of the same name.
    found.sort(key=lambda path: path.resolve() in chain)
    if not found:
        raise InputError(f"{name} is neither a config file nor a shipped config. {suggestion(name, shipped)}")
    return found[0]


def _read(path: Path, origins: Origins, chain: tuple[Path, ...]) -> dict[str, Any]:
    # Both, where it is a link: a ConfigMap's files link into a folder whose name differs from pod to pod.
    origins.folders += dict.fromkeys([os.path.dirname(os.path.abspath(path)), str(path.resolve().parent)])
    own = Origins()
    return _extended(parse_file(path, own), own, path.parent, origins, (*chain, path.resolve()))


def _extended(
    values: dict[str, Any], own: Origins, folder: Path, origins: Origins, chain: tuple[Path, ...]
) -> dict[str, Any]:
    """Merges `values` over the config that they extend. `origins` gains the parent's places, and then `own`.

    `chain` holds the files that are being read, so that a circle is noticed.
    """
    inherited: dict[str, Any] = {}
    parent = values.pop("extends", None)
    if parent is not None:
        try:
            path = _find(str(parent), folder, chain)
        except InputError as error:
            raise InputError(own.describe(("extends",), f"fails: {error}")) from None
        if path.resolve() in chain:
            raise InputError(own.describe(("extends",), f"leads back to {path}. Remove one link of the circle."))
        inherited = _read(path, origins, chain)
    origins.places.update(own.places)
    origins.spellings.update(own.spellings)
    return merge_layer(inherited, values)


def _run_dir(config: Config) -> str:
    """Returns `run.dir` with each `{key}` replaced by that setting's value."""
    settings = flatten(config.stored_values())

    def fill(match: re.Match[str]) -> str:
        if match[1] not in settings:
            raise config.mistake("run.dir", f"names {match[0]}, which is no setting. {suggestion(match[1], settings)}")
        return re.sub(r"[^\w.+-]+", "-", show(settings[match[1]])).strip("-")

    return re.sub(r"\{([\w.]+)\}", fill, config.run.dir)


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


def reset_eval_attack(stored: Values) -> Values:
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
