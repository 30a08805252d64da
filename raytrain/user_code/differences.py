"""Finds where a live class or function differs from the copy that a worker gets by importing its source."""

import argparse
import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from raytrain.user_code.definitions import closure_variables
from raytrain.user_code.originals import Original, bytecode, code_within

ABSENT = object()

_MUTATING_METHODS = {
    "add",
    "append",
    "clear",
    "discard",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "setdefault",
    "update",
}
_ADDRESS = re.compile(r" at 0x\w+")
_PLAIN = str | bytes | int | float | complex | None
_WRAPPED = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
}


@dataclass(frozen=True)
class Difference:
    """A name of a module or class that means something else in the copy."""

    module: str
    """The module of the copy."""
    label: str
    name: str = field(compare=False)
    live: Any = field(compare=False)
    copy: Any = field(compare=False)
    owner: type | None = field(compare=False)
    """The live class, if the name is one of its attributes."""


class Comparison:
    """Walks a live object and its copy side by side, and collects their differences.

    It follows only what the code names, so the rest of a module may differ.
    """

    def __init__(self) -> None:
        self.differences: list[Difference] = []
        self._results: dict[tuple[int, int], tuple[bool, object]] = {}
        self._rebound: set[str] = set()
        self._mutated: set[str] = set()

    def compare(self, module: str, name: str, live: Any, copy: Any, owner: type | None = None) -> None:
        if not self._same(live, copy):
            label = f"{owner.__name__}.{name}" if owner else name
            self.differences.append(Difference(module, label, name, live, copy, owner))

    def is_working_state(self, difference: Difference) -> bool:
        """Whether the value starts empty and the compared code itself writes it, as it does a cache or a counter."""
        if not isinstance(difference.copy, _PLAIN | list | dict | set) or difference.copy:
            return False
        is_container = isinstance(difference.live, list | dict | set)
        return difference.name in self._rebound or (is_container and difference.name in self._mutated)

    def _same(self, live: Any, copy: Any) -> bool:
        if live is copy:
            return True
        if isinstance(live, _PLAIN):
            return type(live).__name__ == type(copy).__name__ and repr(live) == repr(copy)
        pair = id(live), id(copy)
        if pair not in self._results:
            # Holding both keeps their ids from being reused. A cycle counts as equal if the rest of it is.
            self._results[pair] = True, (live, copy)
            self._results[pair] = self._same_objects(live, copy), (live, copy)
        return self._results[pair][0]

    def _all_same(self, live: Collection[Any], copy: Collection[Any]) -> bool:
        return len(live) == len(copy) and all(map(self._same, live, copy))

    def _same_objects(self, live: Any, copy: Any) -> bool:
        if isinstance(live, argparse.Namespace | SimpleNamespace) and isinstance(copy, SimpleNamespace):
            return self._same(vars(live), vars(copy))
        if not self._same(type(live), type(copy)):
            return False
        if isinstance(live, type):
            return self._same_classes(live, copy)
        if isinstance(live, FunctionType):
            return self._same_functions(live, copy)
        if isinstance(live, ModuleType):
            return bool(live.__name__ == copy.__name__)
        if isinstance(live, dict):
            return self._all_same([*live.items()], [*copy.items()])
        if isinstance(live, list | tuple):
            return self._all_same(live, copy)
        if isinstance(live, set | frozenset):
            return self._all_same(sorted(live, key=_stable_repr), sorted(copy, key=_stable_repr))
        return self._same(_state(live), _state(copy))

    def _same_classes(self, live: type, copy: type) -> bool:
        if live.__name__ != copy.__name__ or not self._all_same(live.__bases__, copy.__bases__):
            return False
        for name in {**vars(live), **vars(copy)}:
            live_value = vars(live).get(name, ABSENT)
            copy_value = vars(copy).get(name, ABSENT)
            if not _is_bookkeeping(name, live_value, copy_value):
                self.compare(copy.__module__, name, live_value, copy_value, live)
        return True

    def _same_functions(self, live: FunctionType, copy: FunctionType) -> bool:
        if bytecode(live.__code__) != bytecode(copy.__code__):
            # One text compiles differently in a cell, in a function and at the top of a module.
            live_source = Original.of(live)
            copy_source = Original.of(copy)
            if not live_source or not copy_source or ast.dump(live_source.node) != ast.dump(copy_source.node):
                return False
        enclosed = closure_variables(live)
        copied = {**copy.__globals__, **closure_variables(copy)}
        if live.__globals__ is not copy.__globals__:
            self._compare_outside_names(live, {**live.__globals__, **enclosed}, copied)
        return self._all_same(
            [live.__defaults__, live.__kwdefaults__, vars(live), *enclosed.values()],
            [copy.__defaults__, copy.__kwdefaults__, vars(copy), *(copied.get(name, ABSENT) for name in enclosed)],
        )

    def _compare_outside_names(self, function: FunctionType, live: dict[str, Any], copy: dict[str, Any]) -> None:
        codes = list(code_within(function.__code__))
        instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
        used = {load.argval for load in instructions if load.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        used |= set(function.__code__.co_freevars)
        attributes = {name for code in codes for name in code.co_names}
        self._compare_scopes(live, copy, used, attributes, seen=set())
        if original := Original.of(function):
            self._record_writes(original.node, used)

    def _compare_scopes(
        self, live: dict[str, Any], copy: dict[str, Any], names: set[str], attributes: set[str], seen: set[str]
    ) -> None:
        """Compares these names in two scopes. For a module, it compares the `attributes` that the code mentions."""
        for name in sorted(name for name in names if not name.startswith("__")):
            live_value = live.get(name, ABSENT)
            copy_value = copy.get(name, ABSENT)
            if not inspect.ismodule(live_value):
                self.compare(copy.get("__name__", ""), name, live_value, copy_value)
            elif inspect.ismodule(copy_value) and live_value is not copy_value and live_value.__name__ not in seen:
                self._compare_scopes(
                    vars(live_value), vars(copy_value), attributes, attributes, seen | {live_value.__name__}
                )

    def _record_writes(self, function: ast.stmt, outside: set[str]) -> None:
        """Records the names outside the function that it assigns, and the containers that it changes in place."""
        for node in ast.walk(function):
            container = None
            match node:
                case ast.Global():
                    self._rebound.update(node.names)
                case ast.Attribute(ctx=ast.Store()) if ast.unparse(node.value) in {"cls", "type(self)", *outside}:
                    self._rebound.add(node.attr)
                case ast.Subscript(ctx=ast.Store() | ast.Del()):
                    container = node.value
                case ast.Attribute() if node.attr in _MUTATING_METHODS:
                    container = node.value
            if isinstance(container, ast.Attribute):
                self._mutated.add(container.attr)
            elif isinstance(container, ast.Name) and container.id in outside:
                self._mutated.add(container.id)


def _is_bookkeeping(name: str, live: Any, copy: Any) -> bool:
    """Whether this is an attribute that Python or a library has left on a class."""
    if not name.startswith("_") or inspect.isfunction(live) or inspect.isfunction(copy):
        return False
    return name.startswith("__") or (copy is ABSENT and not isinstance(live, _PLAIN))


def _state(value: Any) -> Any:
    """Returns what an object is compared by. Private attributes are left out, since they are mostly caches."""
    if type(value) in _WRAPPED:
        return [getattr(value, name) for name in _WRAPPED[type(value)]]
    if hasattr(type(value), "__array__"):
        import numpy

        with contextlib.suppress(TypeError, RuntimeError):  # Sparse and meta tensors have no array.
            array = numpy.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
            return array.tolist() if array.dtype.hasobject else (array.shape, hashlib.sha256(array.tobytes()).digest())
    attributes = getattr(value, "__dict__", {})
    public = {name: item for name, item in attributes.items() if not name.startswith("_") or name == "__wrapped__"}
    return public or _stable_repr(value)


def _stable_repr(value: Any) -> str:
    return _ADDRESS.sub("", repr(value))
