"""Finds the source text that a live function was compiled from.

A file name and a line number prove nothing: cells are run again, magics and `exec` keep no text, and files are edited.
So a text counts only if it compiles to the function's own bytecode, or is a file that is older than this process.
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
    """The syntax node of a function or class, with the whole text of the file or cell that it stands in."""

    text: str
    node: ast.stmt

    @classmethod
    def of(cls, function: FunctionType) -> "Original | None":
        code = function.__code__
        cached = "".join(linecache.getlines(code.co_filename))
        if is_unchanged(code.co_filename) and (node := _node_at(cached, code)):
            return cls(cached, node)
        wanted = bytecode(code)
        for text in _with_quoted_code([cached, *candidate_texts(function.__globals__)]):
            for candidate in _compiled(text, code.co_flags & _DEFERRED_ANNOTATIONS):
                if bytecode(candidate) == wanted and (node := _node_at(text, candidate)):
                    return cls(text, node)
        return None

    @classmethod
    def classes_named(cls, name: str, texts: list[str]) -> Iterator["Original"]:
        """Yields the classes of this name in the texts. Within a text, the last comes first."""
        for text in _with_quoted_code(texts):
            nodes = [node for node in ast.walk(_parsed(text)) if isinstance(node, ast.ClassDef) and node.name == name]
            yield from (cls(text, node) for node in sorted(nodes, key=lambda node: -node.lineno))

    @property
    def source(self) -> str:
        if self.node.col_offset:
            return ast.unparse(self.node)
        return "\n".join(self.text.split("\n")[_first_line(self.node) - 1 : self.node.end_lineno])


def candidate_texts(scope: Mapping[str, Any]) -> list[str]:
    """Lists the texts that a module's definitions may have come from.

    Those are a notebook's cells (newest first), the module's own text, and variables that `exec` may have been given.
    """
    cells = scope["In"] if isinstance(scope.get("In"), list) else []
    texts = [*reversed(cells), "".join(linecache.getlines(scope.get("__file__") or ""))]
    with contextlib.suppress(AttributeError, KeyError, ImportError, SyntaxError, ValueError):
        texts.insert(0, scope["__loader__"].get_source(scope["__name__"]))
    return [text for text in (*texts, *filter(_may_define, scope.values())) if isinstance(text, str)]


def is_unchanged(file: str) -> bool:
    """Whether the file was last changed before this process started, so that any import read what it holds now."""
    return os.path.isfile(file) and os.stat(file).st_ctime < psutil.Process().create_time()


def bytecode(code: CodeType) -> tuple[Any, ...]:
    """Returns what the code does, without its file and line numbers, for comparing."""
    constants = [bytecode(const) if isinstance(const, CodeType) else (type(const), const) for const in code.co_consts]
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, code.co_exceptiontable, code.co_argcount, code.co_kwonlyargcount, names, constants


def code_within(code: CodeType) -> Iterator[CodeType]:
    """Yields the code object and all those nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def _may_define(value: Any) -> bool:
    return type(value) is str and ("def " in value or "class " in value)


def _with_quoted_code(texts: list[str]) -> Iterator[str]:
    """Yields each text and the code in its strings. IPython turns a cell under a magic into such a string."""
    for text in texts:
        yield text
        constants: list[Any] = [node.value for node in ast.walk(_parsed(text)) if isinstance(node, ast.Constant)]
        yield from _with_quoted_code(list(filter(_may_define, constants)))


def parse(text: str) -> ast.Module:
    """Parses a module. One with a syntax error counts as empty, since importing it will say where the error is."""
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(text)
    return ast.Module([], [])


@functools.lru_cache(1024)
def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return parse(text)


@functools.lru_cache(1024)
def _compiled(text: str, flags: int) -> list[CodeType]:
    """Compiles the text as a whole, and also by statement as IPython does, and returns all the code objects.

    The two differ: a method call compiles differently on a name that the same text imports.
    """
    whole = _parsed(text)
    found: list[CodeType] = []
    for tree in (whole, *(ast.Module([statement], []) for statement in whole.body)):
        with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            found += code_within(compile(tree, "", "exec", flags, dont_inherit=True))
    return found


def _node_at(text: str, code: CodeType) -> ast.stmt | None:
    """Finds the statement that defines this code. For a lambda it is the innermost statement around it."""
    statements = [node for node in ast.walk(_parsed(text)) if isinstance(node, ast.stmt)]
    line = code.co_firstlineno
    if code.co_name == "<lambda>":
        found = [node for node in statements if _first_line(node) <= line <= (node.end_lineno or 0)]
    else:
        found = [node for node in statements if getattr(node, "name", "") == code.co_name and _first_line(node) == line]
    return found[-1] if found else None


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
