"""Finds the code that a `kind` stands for."""

import functools
import importlib
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from raytrain.config.section import Choice, Custom, SettingError
from raytrain.config.settings import Config
from raytrain.user_code.code import Code, collect


def custom_modules(config: Config) -> list[str]:
    """The top-level modules that a config names."""
    return sorted({name.partition(":")[0].partition(".")[0] for name in config.references()})


def code_of(config: Config) -> Code:
    return collect([name.partition(":")[0] for name in config.references()], config.folders, config.written_modules)


def resolve(target: str) -> Any:
    module, _, name = target.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def resolve_own(reference: str, key: str = "kind") -> Any:
    """A user's class or function."""
    try:
        found = resolve(reference)
    except Exception as error:  # Importing runs the module, which may raise anything.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames and frames[-1].filename[0] != "<" else ""
        advice = "Put the module beside the config or in the current folder, or install it."
        is_missing = isinstance(error, ImportError) or not (place or isinstance(error, SyntaxError))
        raise SettingError(key, f"cannot be imported: {error}{place}. {advice if is_missing else 'Mend it.'}") from None
    if not callable(found):
        raise SettingError(key, f"names a {type(found).__name__}. Name a class or function that makes it.")
    return found


def implementation(settings: Choice) -> Any:
    return resolve_own(settings.kind) if isinstance(settings, Custom) else resolve(settings.target)


def construct(settings: Choice, *leading: Any, offered: Mapping[str, Any]) -> Any:
    """Calls a kind's code with its settings or `args`, and with whichever `offered` values its signature names."""
    factory = implementation(settings)
    if not isinstance(settings, Custom):
        return factory(*leading, settings, **wanted_by(factory, offered))
    return call(factory, settings.kind, leading, {**wanted_by(factory, offered), **settings.arguments()})


def wanted_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in offered.items() if name in inspect.signature(function).parameters}


def call(function: Callable[..., Any], name: str, leading: tuple[Any, ...], arguments: Mapping[str, Any]) -> Any:
    require_fit(function, name, leading, arguments)
    return function(*leading, **arguments)


def require_fit(
    function: Callable[..., Any], name: str, leading: tuple[Any, ...], arguments: Mapping[str, Any]
) -> None:
    try:
        (signature := inspect.signature(function)).bind(*leading, **arguments)
    except TypeError as error:
        raise SettingError(
            "args", f"do not fit {name}({', '.join(signature.parameters)}): {error}. Correct them."
        ) from None
