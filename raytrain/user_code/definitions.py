"""Finds the source of a class or function in a script or notebook, and the outside names that it uses."""

import ast
import contextlib
import inspect
import symtable
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from raytrain.user_code.originals import Original, candidate_texts


@dataclass(frozen=True)
class Definition:
    """The source of one class or function, with the variables that were in scope where it was written."""

    text: str
    scope: dict[str, Any]

    @classmethod
    def of(cls, defined: Any) -> "Definition | None":
        """Finds the definition. Only functions can be traced to their text, so a class is found by its methods.

        For a class without any, this takes the newest definition of its name.
        """
        functions = list(_functions(defined))
        closures = {name: value for function in functions for name, value in closure_variables(function).items()}
        closures.pop("__class__", None)
        for function in functions:
            original = Original.of(function)
            if original and isinstance(defined, type):
                original = _class_around(original, defined.__name__)
            if original and getattr(original.node, "name", None) == defined.__name__:
                return cls(original.source, {**function.__globals__, **closures})
        if not isinstance(defined, type):
            return None
        scope = dict(vars(sys.modules[defined.__module__])) if defined.__module__ in sys.modules else {}
        original = next(Original.classes_named(defined.__name__, candidate_texts(scope)), None)
        return cls(original.source, scope) if original else None

    def names(self, when_called: bool) -> list[str]:
        """Lists the outside names that it needs when it is called, or else those that it needs to be defined."""

        def globals_in(table: symtable.SymbolTable, in_function: bool) -> Iterator[str]:
            if in_function == when_called:
                for symbol in table.get_symbols():
                    if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "module"):
                        yield symbol.get_name()
            for child in table.get_children():
                yield from globals_in(child, in_function or child.get_type() == "function")

        return sorted(self.scope.keys() & globals_in(symtable.symtable(self.text, "", "exec"), in_function=False))

    def submodules(self) -> Iterator[str]:
        """Yields the submodules that it reaches by attribute: `PIL.Image.open` works only after `import PIL.Image`."""
        for node in ast.walk(ast.parse(self.text)):
            if isinstance(node, ast.Attribute):
                first, _, rest = ast.unparse(node).partition(".")
                root = self.scope.get(first)
                if inspect.ismodule(root) and f"{root.__name__}.{rest}" in sys.modules:
                    yield f"{root.__name__}.{rest}"


def _functions(defined: Any) -> Iterator[FunctionType]:
    """Yields a class's methods, or the function itself, without their decorators."""
    members = vars(defined).values() if isinstance(defined, type) else [defined]
    for member in members:
        if isinstance(member, property):
            member = member.fget
        if isinstance(member, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(member if isinstance(member, FunctionType) else member.__func__)
            if isinstance(function, FunctionType):
                yield function


def closure_variables(function: FunctionType) -> dict[str, Any]:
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
