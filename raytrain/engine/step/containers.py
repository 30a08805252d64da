"""Copies a container of any class one level deep, without calling its constructor or its own accessors."""

import contextlib
import copy
import enum
import functools
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

_NEVER_COPIED = (str, bytes, int, float, type, enum.Enum, types.ModuleType, nn.Module)


def is_container(value: Any) -> bool:
    """Tells a collection or a record of attributes from a plain value, from code, and from what owns a resource."""
    if value is None or isinstance(value, _NEVER_COPIED) or hasattr(type(value), "__del__"):
        return False
    if isinstance(value, Mapping | list | tuple):
        return True
    is_code = callable(value) and not hasattr(type(value), "to")  # A graph library's batch may be callable.
    return not is_code and bool(attributes(value))


def attributes(value: Any) -> dict[str, Any]:
    """Returns what an object holds in its `__dict__` and its slots."""
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for name in _slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def rebuilt(value: Any, convert: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    """Returns a container of the same class, which holds `convert` of each item and attribute.

    `copies` has the containers that are already copied, by the original's id, so that a cycle ends.
    """
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, types.MappingProxyType):
        return types.MappingProxyType({key: convert(item) for key, item in value.items()})
    result = _blank(value, convert)
    copies[id(value)] = result
    if isinstance(value, list):
        list.extend(result, map(convert, list.__iter__(value)))
    items = {}
    if isinstance(value, dict):
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        items = dict(base.items(value))
        for key, item in items.items():
            base.__setitem__(result, key, convert(item))
    held = attributes(value)
    if held and items and getattr(value, "__dict__", None) is value:
        object.__setattr__(result, "__dict__", result)
        return result
    for name, item in held.items():
        mirrors_item = name in items and items[name] is item
        converted = dict.__getitem__(result, name) if mirrors_item else convert(item)
        if name in _slots(type(value)):  # type: ignore[arg-type]
            object.__setattr__(result, name, converted)
        else:
            vars(result)[name] = converted
    return result


def _blank(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Makes an empty object of the value's class. A tuple cannot be filled later, so it gets its items now."""
    kind = type(value)
    if isinstance(value, tuple):
        items = [convert(item) for item in tuple.__iter__(value)]
        with contextlib.suppress(TypeError):  # Python refuses this for a class that is written in C.
            return tuple.__new__(kind, items)
        return kind(items)
    base: Any = next(base for base in (dict, list, object) if isinstance(value, base))
    with contextlib.suppress(TypeError):
        return base.__new__(kind)
    return copy.copy(value)


@functools.cache
def _slots(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base) or base is defaultdict
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
