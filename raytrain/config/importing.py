"""Imports and calls the class or function that a `kind` stands for."""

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
    """Lists the top-level modules of the user's that a config names."""
    return sorted({name.partition(":")[0].partition(".")[0] for name in config.references()})


def code_of(config: Config) -> Code:
    """Takes a snapshot of the user's modules that a config needs."""
    return collect([name.partition(":")[0] for name in config.references()], config.folders, config.lifted_sources)


def resolve(target: str) -> Any:
    """Imports a `module:name`."""
    module, _, name = target.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def resolve_custom(reference: str, key: str = "kind") -> Any:
    """Imports a user's class or function, and reports a failure as a mistake in `key`."""
    try:
        found = resolve(reference)
    except Exception as error:  # Importing runs the module, which may raise anything.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames and frames[-1].filename[0] != "<" else ""
        if isinstance(error, SyntaxError) or (place and not isinstance(error, ImportError)):
            advice = "Mend it."
        else:
            advice = "Put the module beside the config or in the current folder, or install it."
        raise SettingError(key, f"cannot be imported: {error}{place}. {advice}") from None
    if not callable(found):
        raise SettingError(key, f"names a {type(found).__name__}. Name a class or function that makes it.")
    return found


def implementation(settings: Choice) -> Any:
    return resolve_custom(settings.kind) if isinstance(settings, Custom) else resolve(settings.target)


def instantiate(settings: Choice, *positional: Any, optional: Mapping[str, Any]) -> Any:
    """Calls a kind's code with its settings or `args`, and with whichever `optional` values its signature names."""
    factory = implementation(settings)
    if not isinstance(settings, Custom):
        return factory(*positional, settings, **accepted_arguments(factory, optional))
    return call(factory, settings.kind, positional, {**accepted_arguments(factory, optional), **settings.arguments()})


def bound(settings: Choice, optional: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Builds the user's class, or binds the arguments of the user's function, so that it takes one value."""
    assert isinstance(settings, Custom)
    target = implementation(settings)
    if isinstance(target, type):
        instance: Callable[[Any], Any] = instantiate(settings, optional=optional)
        return instance
    arguments = {**accepted_arguments(target, optional), **settings.arguments()}
    check_arguments(target, settings.kind, (None,), arguments)
    return functools.partial(target, **arguments)


def accepted_arguments(function: Callable[..., Any], optional: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps those of the keyword arguments that the function's signature names."""
    return {name: value for name, value in optional.items() if name in inspect.signature(function).parameters}


def call(function: Callable[..., Any], name: str, positional: tuple[Any, ...], arguments: Mapping[str, Any]) -> Any:
    check_arguments(function, name, positional, arguments)
    return function(*positional, **arguments)


def check_arguments(
    function: Callable[..., Any], name: str, positional: tuple[Any, ...], arguments: Mapping[str, Any]
) -> None:
    """Refuses arguments that the function's signature does not take, as a mistake in `args`."""
    signature = inspect.signature(function)
    try:
        signature.bind(*positional, **arguments)
    except TypeError as error:
        raise SettingError(
            "args", f"do not fit {name}({', '.join(signature.parameters)}): {error}. Correct them."
        ) from None
