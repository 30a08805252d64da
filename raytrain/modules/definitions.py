"""The source of a class or function in a script or notebook, and the outside names that it uses."""

import ast
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any


@dataclass(frozen=True)
class Definition:
    text: str
    scope: dict[str, Any]
    """What names mean where it was written."""

    @classmethod
    def of(cls, thing: Any) -> "Definition | None":
        functions = list(_functions(thing))
        scope = dict(vars(sys.modules[thing.__module__])) if thing.__module__ in sys.modules else {}
        for function in functions:
            if text := _source(thing, "".join(linecache.getlines(function.__code__.co_filename)), function):
                closures = {name: value for each in functions for name, value in _closure(each)}
                return cls(text, {**function.__globals__, **closures})
        # A class without methods has no line number. `In` is IPython's list of cells.
        cells = scope["In"] if isinstance(scope.get("In"), list) else []
        texts = [*reversed(cells), "".join(linecache.getlines(scope.get("__file__") or ""))]
        text = next(filter(None, (_source(thing, each, None) for each in texts)), None)
        return cls(text, scope) if text else None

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


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__":
            yield name, cell.cell_contents


def _source(thing: Any, text: str, function: FunctionType | None) -> str | None:
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    except SyntaxError:
        return None
    for node in sorted(nodes, key=lambda node: -node.lineno):
        first, last = min(each.lineno for each in (node, *node.decorator_list)), node.end_lineno or node.lineno
        if node.name == thing.__name__ and (function is None or first <= function.__code__.co_firstlineno <= last):
            return ast.unparse(node) if node.col_offset else "\n".join(text.split("\n")[first - 1 : last])
    return None
