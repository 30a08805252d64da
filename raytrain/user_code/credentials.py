"""Finds the credentials that are written into a module."""

import ast
import re
from collections.abc import Iterator, Mapping

from raytrain.errors import InputError
from raytrain.redaction import holds_credential, issued_key_in
from raytrain.user_code.originals import parse

ALLOWED = "# pragma: allowlist secret"
"""Marks a line as holding no secret. detect-secrets reads the same comment."""
_LOOKUPS = ("get", "getenv", "setdefault", "putenv")
_MIN_LENGTH = 6


def require_no_credentials(sources: Mapping[str, str], place: str) -> None:
    """Refuses source texts, given by path, that hold a credential. `place` says where they would be copied to."""
    found = [f"{path}:{line} ({name})" for path, text in sources.items() for line, name in credentials_in(text)]
    if found:
        raise InputError(
            f"A credential is written in {', '.join(found[:5])}, and that code would be copied into {place}. Read it "
            f"from os.environ where it is used. If it is no secret, end its line with `{ALLOWED}`."
        )


def credentials_in(text: str) -> list[tuple[int, str]]:
    """Returns the line number of each credential in the source text, and the name that it has there."""
    lines = text.split("\n")
    found = {number: "a key" for number, line in enumerate(lines, 1) if issued_key_in(line)}
    for name, literal in _literals(text):
        value = literal.value.decode(errors="replace") if isinstance(literal.value, bytes) else str(literal.value)
        # As in API_KEY = "api_key", or password="Your password": these name a credential, and are none.
        is_label = name.lower() in (value.lower(), *value.lower().split())
        if len(value) < _MIN_LENGTH or is_label or not holds_credential(value, name):
            continue
        if any(ALLOWED in line for line in lines[literal.lineno - 1 : literal.end_lineno]):
            continue
        if name or literal.lineno not in found:
            found[literal.lineno] = name or "a password or key"
    return sorted((number, name) for number, name in found.items() if ALLOWED not in lines[number - 1])


def _literals(text: str) -> Iterator[tuple[str, ast.Constant]]:
    """Yields every string but the docstrings: once with no name, and again with each name that it is given."""
    nodes = list(ast.walk(parse(text)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        for name, value in _bindings(node):
            yield from ((name, literal) for literal in _strings(value) if literal not in docstrings)


def _bindings(node: ast.AST) -> list[tuple[str, ast.AST | None]]:
    """Pairs each name that this node assigns, passes or gives a default with the expression that it gets."""
    match node:
        case ast.Constant():
            return [("", node)]
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return list(zip(map(_name, targets), values, strict=False))
        case ast.Assign():
            return [(_name(target), node.value) for target in node.targets]
        case ast.AnnAssign() | ast.NamedExpr():
            return [(_name(node.target), node.value)]
        case ast.keyword(arg=str(name)):
            return [(name, node.value)]
        case ast.Dict():
            return list(zip(map(_name, node.keys), node.values, strict=True))
        case ast.arguments():
            positional = zip(reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False)
            named = zip(node.kwonlyargs, node.kw_defaults, strict=True)
            return [(parameter.arg, value) for parameter, value in (*positional, *named)]
        case ast.Call(args=[key, fallback]) if _name(node.func) in _LOOKUPS and isinstance(key, ast.Constant):
            return [(_name(key), fallback)]
        case ast.Call(args=[*_, ast.Constant(value=str(flag))]) if re.match(r"--\w", flag):
            return [(flag, keyword.value) for keyword in node.keywords if keyword.arg == "default"]
    return []


def _name(node: ast.AST | None) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript():
            return _name(node.slice)
    return ""


def _strings(node: ast.AST | None) -> Iterator[ast.Constant]:
    """Yields the string literals that an expression may evaluate to, or that it lists."""
    match node:
        case ast.Constant(value=str() | bytes()):
            yield node
        case ast.BoolOp(values=parts) | ast.Tuple(elts=parts) | ast.List(elts=parts):
            for part in parts:
                yield from _strings(part)
        case ast.IfExp():
            yield from (*_strings(node.body), *_strings(node.orelse))
        case ast.Call(args=[_, fallback]) if _name(node.func) in _LOOKUPS:
            yield from _strings(fallback)
