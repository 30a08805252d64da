"""Checks a tree of values, and reports every mistake with its file, line and key."""

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raytrain.config.data import DataSettings
from raytrain.config.optimizers import OptimizerSettings
from raytrain.config.parsing import Key, Origins, shortened
from raytrain.config.section import Choice, Section, SettingError, merge, suggestion
from raytrain.config.settings import VARIED_PREFIXES, Config, show
from raytrain.config.tasks import TaskSettings
from raytrain.errors import InputError

_MAX_PROBLEMS = 10

_Section = TypeVar("_Section", bound=Section)

# What other trainers call our settings.
_SYNONYMS = {
    "learning_rate": "lr",
    "num_workers": "workers",
    "max_steps": "steps",
    "max_epochs": "epochs",
    "num_epochs": "epochs",
    "hidden_size": "hidden",
    "num_layers": "layers",
    "grad_clip": "clip",
    "max_grad_norm": "clip",
    "seq_len": "window",
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "target_modules": "include",
    "modules_to_save": "trainable",
    "packing": "pack",
    "type": "kind",
}


def check(values: dict[str, Any], origins: Origins) -> Config:
    """Fills in the defaults and returns the Config, or raises an InputError that lists the mistakes."""
    values = merge(Config, {}, values)
    values = merge(Config, _defaults(values), values)
    values = with_spellings(values, origins)
    _require_none(_all_problems(values), origins)
    config = Config.model_validate(values)
    config._origins = origins
    return config


def check_section(section: type[_Section], values: Any, key: Key, origins: Origins) -> _Section:
    """Checks a section that is no part of the Config, and stands under `key`."""
    _require_none(_problems(section, values, key), origins)
    return section.model_validate(values)


def with_spellings(values: dict[str, Any], origins: Origins) -> dict[str, Any]:
    """Returns the values with the text that was typed, wherever YAML read a number and the key takes text."""
    values = copy.deepcopy(values)
    for error in _errors(Config, values):
        if error["type"] == "string_type" and error["input"] is not None and "[key]" not in error["loc"]:
            _restore_spelling(values, error["loc"], origins)
    return values


def _require_none(found: Iterator[tuple[Key, str]], origins: Origins) -> None:
    # Wording a problem takes a search for what was meant, so only those that are shown are worded.
    problems = list(itertools.islice(found, _MAX_PROBLEMS + 1))
    if problems:
        lines = [origins.describe(key, problem) for key, problem in problems[:_MAX_PROBLEMS]]
        if len(problems) > _MAX_PROBLEMS:
            lines.append(f"These are the first {_MAX_PROBLEMS} mistakes, and there are more. Is this a config?")
        raise InputError("\n".join(map(shortened, lines)))


def _all_problems(values: dict[str, Any]) -> Iterator[tuple[Key, str]]:
    """Yields the config's problems, or if it has none, those of each phase's optimizer settings."""
    try:
        optimizer = Config.model_validate(values).optimizer
    except ValidationError:
        yield from _problems(Config, values, ())
        return
    shared = {**optimizer.values(), "phases": {}}
    for name, changes in optimizer.phases.items():
        own = merge(OptimizerSettings, shared, changes)
        yield from _problems(OptimizerSettings, own, ("optimizer", "phases", name))


def check_stored(values: dict[str, Any], run: object) -> Config:
    """Checks the settings that a run folder holds. A later release may have written keys that this one lacks."""
    try:
        return check(values, Origins({(): str(run)}))
    except InputError as error:
        raise InputError(f"{error}\nThis raytrain cannot read the settings that {run} holds. Upgrade it.") from None


def _defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the defaults that depend on other settings: the kind of data suggests a task, and the task the rest."""
    data = DataSettings.variant(values.get("data")) or DataSettings
    task_values = {"kind": data.default_task} if data.default_task else {}
    task = TaskSettings.variant(merge(None, task_values, values.get("task") or {})) or TaskSettings
    defaults = merge(None, {"data": {}, "task": task_values}, task.defaults)
    data = DataSettings.variant(merge(None, defaults["data"], values.get("data") or {})) or DataSettings
    return dict(merge(None, defaults, data.defaults))


def _errors(section: type[Section], values: dict[str, Any]) -> list[ErrorDetails]:
    try:
        section.model_validate(values)
    except ValidationError as failure:
        return failure.errors()
    return []


def _restore_spelling(values: Any, path: tuple[int | str, ...], origins: Origins) -> None:
    """Puts back the text that was typed, where YAML read a number such as 1.10 and the key takes text."""
    key: Key = ()
    for part in path:
        # pydantic's path also names the branch of a union, and item 0 where one value stands for a list.
        if part not in (values if isinstance(values, dict) else range(len(values))):
            continue
        key += (str(part),)
        if not isinstance(values[part], dict | list):
            values[part] = origins.spellings.get(key, values[part])
            return
        values = values[part]


def _problems(section: type[Section], values: dict[str, Any], prefix: Key) -> Iterator[tuple[Key, str]]:
    for error in _errors(section, values):
        key = tuple(map(str, error["loc"]))
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, SettingError):
            yield (*prefix, *key, *cause.key.split(".")), cause.problem
        elif error["type"] == "extra_forbidden":
            yield (*prefix, *key), _unknown_key(section, values, key, prefix)
        else:
            yield (*prefix, *key), str(cause) if cause else _wrong_value(error)


def _wrong_value(error: ErrorDetails) -> str:
    """Turns one of pydantic's complaints into the rest of a sentence that starts with the key."""
    if error["type"] == "missing":
        return "is missing. Set it in the config, or as key=value on the command line."
    given = repr(error["input"]) if isinstance(error["input"], str) else show(error["input"])
    if error["type"] in ("model_type", "dict_type"):
        return f"should hold keys and values, not {given}."
    expected = re.sub(r"^\w+ (?=should)|, unable to .*|, got a .*| after validation.*", "", error["msg"])
    problem = f"{expected.replace('valid ', '').replace('a integer', 'an integer')}, not {given}."
    is_choices = isinstance(error["input"], list) and error["type"] in ("float_type", "int_type", "bool_type")
    if is_choices and f"{'.'.join(map(str, error['loc']))}.".startswith(VARIED_PREFIXES):
        problem += " To try each, use `raytrain sweep`, or --sweep with `submit` and `k8s`."
    return problem


def _unknown_key(root: type[Section], values: Any, key: Key, prefix: Key) -> str:
    """Says what was probably meant: a key of another kind, a key of another section, or a similar name."""
    section = root
    for part in key[:-1]:
        variant = section.variant(values) or section
        if part in variant.model_fields:
            section = variant.subsection(part) or variant.item_section(part) or section
        values = values.get(part, values) if isinstance(values, dict) else values[int(part)]
    known = (section.variant(values) or section).model_fields
    name = _SYNONYMS.get(key[-1], key[-1])
    parent = "".join(f"{part}." for part in (*prefix, *key[:-1]))
    if name not in known and issubclass(section, Choice):
        kinds = [kind for kind, variant in section.kinds().items() if name in variant.model_fields]
        if kinds:
            return f"is a setting only where {parent}kind is {' or '.join(kinds)}. Remove it, or change the kind."
    elsewhere = [f"{other}.{name}" for other in Config.model_fields if name in _keys_of(other)]
    if name not in known and elsewhere:
        return f"is not a setting. Did you mean {' or '.join(elsewhere)}?"
    return f"is not a setting. {suggestion(name, known, parent)}"


def _keys_of(name: str) -> set[str]:
    section = Config.subsection(name) or Section
    variants = section.kinds().values() if issubclass(section, Choice) else [section]
    return {key for variant in variants for key in variant.model_fields}
