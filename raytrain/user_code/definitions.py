"""The source of a class or function in a script or notebook, and the outside names that it uses."""

import ast
import contextlib
import inspect
import symtable
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from raytrain.user_code.originals import Original, texts_behind


@dataclass(frozen=True)
class Definition:
    text: str
    scope: dict[str, Any]
    """What names mean where it was written."""

    @classmethod
    def of(cls, thing: Any) -> "Definition | None":
        """For a class it is the likeliest, since only functions can be traced to their text."""
        functions = list(_functions(thing))
        closures = {name: value for each in functions for name, value in closure_of(each).items()}
        closures.pop("__class__", None)
        for function in functions:
            original = Original.of(function)
            if original and isinstance(thing, type):
                original = _class_around(original, thing.__name__)
            if original and getattr(original.node, "name", None) == thing.__name__:
                return cls(original.source, {**function.__globals__, **closures})
        if not isinstance(thing, type):
            return None
        scope = dict(vars(sys.modules[thing.__module__])) if thing.__module__ in sys.modules else {}
        original = next(Original.classes_named(thing.__name__, texts_behind(scope)), None)
        return cls(original.source, scope) if original else None

    def names(self, when_called: bool) -> list[str]:
        """Those that it needs when it is called, or else those that it needs to be defined."""

        def below(table: symtable.SymbolTable, called: bool) -> Iterator[str]:
            for symbol in table.get_symbols() if called == when_called else ():
                if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "module"):
                    yield symbol.get_name()
            for child in table.get_children():
                yield from below(child, called or child.get_type() == "function")

        return sorted(set(below(symtable.symtable(self.text, "", "exec"), False)) & self.scope.keys())

    def submodules(self) -> Iterator[str]:
        """`PIL.Image.open` works only after `import PIL.Image`."""
        for node in ast.walk(ast.parse(self.text)):
            if isinstance(node, ast.Attribute):
                first, _, rest = ast.unparse(node).partition(".")
                if inspect.ismodule(root := self.scope.get(first)) and f"{root.__name__}.{rest}" in sys.modules:
                    yield f"{root.__name__}.{rest}"


def _functions(thing: Any) -> Iterator[FunctionType]:
    for member in vars(thing).values() if isinstance(thing, type) else [thing]:
        if isinstance(member, property):
            member = member.fget
        if isinstance(member, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(member if isinstance(member, FunctionType) else member.__func__)
            if isinstance(function, FunctionType):
                yield function


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def _class_around(method: Original, name: str) -> Original | None:
    for candidate in Original.classes_named(name, [method.text]):
        lines = range(candidate.node.lineno, (candidate.node.end_lineno or 0) + 1)
        if candidate.text == method.text and method.node.lineno in lines:
            return candidate
    return None
