"""Finds the code that a `kind` stands for."""

import importlib
import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from raytrain.config.section import Choice, Custom, Section, SettingError


def extend_search_path(folders: Iterable[str]) -> None:
    sys.path.extend(folder for folder in map(os.path.abspath, folders) if folder not in sys.path)


def custom_modules(section: Section) -> list[str]:
    """The top-level modules that a config's `module:name` kinds import."""
    own = (
        [section.kind.partition(":")[0].partition(".")[0]]
        if isinstance(section, Choice) and ":" in section.kind
        else []
    )
    below = [name for _, value in section if isinstance(value, Section) for name in custom_modules(value)]
    return sorted({*own, *below})


def resolve(target: str) -> Any:
    module, _, name = target.partition(":")
    return getattr(importlib.import_module(module), name)


def implementation(settings: Choice) -> Any:
    if not isinstance(settings, Custom):
        return resolve(settings.target)
    try:
        return resolve(settings.kind)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        advice = "Put the module beside the config or in the current folder, or install it."
        raise SettingError("kind", f"cannot be imported: {error}. {advice}") from None


def construct(settings: Choice, *leading: Any, offered: Mapping[str, Any]) -> Any:
    """Calls a kind's code with its settings or `args`, and with whichever `offered` values its signature names."""
    factory = implementation(settings)
    signature = inspect.signature(factory)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    if not isinstance(settings, Custom):
        return factory(*leading, settings, **arguments)
    arguments.update(settings.args)
    try:
        signature.bind(*leading, **arguments)
    except TypeError as error:
        raise SettingError("args", f"do not fit {settings.kind}{signature}: {error}.") from None
    return factory(*leading, **arguments)
