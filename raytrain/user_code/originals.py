"""The text that a live function was compiled from.

A name and a line prove nothing: cells are run again, magics and `exec` keep no text, and files are edited. So a text
counts only if it compiles to the function's own bytecode, or is a file that is older than this process.
"""

import ast
import contextlib
import functools
import linecache
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import psutil

_DEFERRED_ANNOTATIONS = compile("from __future__ import annotations", "", "exec", dont_inherit=True).co_flags


@dataclass(frozen=True)
class Original:
    """A definition, within the text of its file or cell."""

    text: str
    node: ast.stmt

    @classmethod
    def of(cls, function: FunctionType) -> "Original | None":
        code = function.__code__
        kept = "".join(linecache.getlines(code.co_filename))
        if is_unchanged(code.co_filename) and (node := _node_at(kept, code)):
            return cls(kept, node)
        wanted = bytecode(code)
        for text in _with_quoted_code([kept, *texts_behind(function.__globals__)]):
            for candidate in _compiled(text, code.co_flags & _DEFERRED_ANNOTATIONS):
                if bytecode(candidate) == wanted and (node := _node_at(text, candidate)):
                    return cls(text, node)
        return None

    @classmethod
    def classes_named(cls, name: str, texts: list[str]) -> Iterator["Original"]:
        """The last of each text comes first."""
        for text in _with_quoted_code(texts):
            nodes = [node for node in ast.walk(_parsed(text)) if isinstance(node, ast.ClassDef) and node.name == name]
            yield from (cls(text, node) for node in sorted(nodes, key=lambda node: -node.lineno))

    @property
    def source(self) -> str:
        if self.node.col_offset:
            return ast.unparse(self.node)
        return "\n".join(self.text.split("\n")[_first_line(self.node) - 1 : self.node.end_lineno])


def texts_behind(scope: Mapping[str, Any]) -> list[str]:
    """A notebook's cells from the newest, a module's own text, and the variables that `exec` may have been given."""
    cells = scope["In"] if isinstance(scope.get("In"), list) else []
    texts = [*reversed(cells), "".join(linecache.getlines(scope.get("__file__") or ""))]
    with contextlib.suppress(AttributeError, KeyError, ImportError, SyntaxError, ValueError):
        texts.insert(0, scope["__loader__"].get_source(scope["__name__"]))
    return [text for text in (*texts, *filter(_may_define, scope.values())) if isinstance(text, str)]


def is_unchanged(file: str) -> bool:
    """Whether it has been as it is since before this process could import it."""
    return os.path.isfile(file) and os.stat(file).st_ctime < psutil.Process().create_time()


def bytecode(code: CodeType) -> tuple[Any, ...]:
    """What it does, without where it stands."""
    constants = [bytecode(each) if isinstance(each, CodeType) else (type(each), each) for each in code.co_consts]
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, code.co_exceptiontable, code.co_argcount, code.co_kwonlyargcount, names, constants


def code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def _may_define(value: Any) -> bool:
    return type(value) is str and ("def " in value or "class " in value)


def _with_quoted_code(texts: list[str]) -> Iterator[str]:
    """IPython turns a cell under a magic into a call with the cell as a string."""
    for text in texts:
        yield text
        constants: list[Any] = [node.value for node in ast.walk(_parsed(text)) if isinstance(node, ast.Constant)]
        yield from _with_quoted_code(list(filter(_may_define, constants)))


@functools.lru_cache(1024)
def _parsed(text: str) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return ast.Module([], [])


@functools.lru_cache(1024)
def _compiled(text: str, flags: int) -> list[CodeType]:
    """As a whole and by statement, as IPython does: a method call compiles differently on a name that is imported."""
    whole = _parsed(text)
    found: list[CodeType] = []
    for tree in (whole, *(ast.Module([statement], []) for statement in whole.body)):
        with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            found += code_within(compile(tree, "", "exec", flags, dont_inherit=True))
    return found


def _node_at(text: str, code: CodeType) -> ast.stmt | None:
    """For a lambda, the innermost statement around it."""
    statements = [node for node in ast.walk(_parsed(text)) if isinstance(node, ast.stmt)]
    line = code.co_firstlineno
    if code.co_name == "<lambda>":
        found = [node for node in statements if _first_line(node) <= line <= (node.end_lineno or 0)]
    else:
        found = [node for node in statements if getattr(node, "name", "") == code.co_name and _first_line(node) == line]
    return found[-1] if found else None


def _first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
