"""Finds the source files behind a config's `module:name` kinds."""

import ast
import hashlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path

from pydantic import BaseModel, ConfigDict

import raytrain
from raytrain.errors import InputError
from raytrain.user_code.credentials import credentials_in
from raytrain.user_code.originals import parse

MAX_BYTES = 8 << 20
LIFTED_MODULE = "raytrain_main"
"""The module that is written from the definitions in a script or notebook."""

_CODING = re.compile(r"\A((?:#.*\n|\n)??[ \t]*#.*?coding[:=][ \t]*)[-\w.]+")


class Code(BaseModel):
    """A snapshot of the user's modules, which a run stores and its workers import."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    sources: dict[str, str] = {}
    """The text of each file, by its path below the folder that it is imported from."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.sources, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def top_names(self) -> set[str]:
        return {path.partition("/")[0].removesuffix(".py") for path in self.sources}

    @property
    def imported_names(self) -> list[str]:
        """The top-level modules that this code imports and does not hold."""
        return sorted({name for text in self.sources.values() for name in _imports(text)} - self.top_names)

    def changed_since(self, before: "Code") -> list[str]:
        """Lists the files that differ in more than their comments and layout."""
        paths = self.sources.keys() | before.sources.keys()
        return sorted(path for path in paths if self._syntax(path) != before._syntax(path))

    def _syntax(self, path: str) -> list[str]:
        """The file's statements, in a form that can be compared."""
        text = self.sources.get(path, "")
        try:
            statements = ast.parse(text).body
        except (SyntaxError, ValueError):
            return [text]
        imports = []
        others = []
        for statement in statements:
            # Older runs import a public name from the module that defines it, which also sorts their imports otherwise.
            if path == f"{LIFTED_MODULE}.py" and isinstance(statement, ast.ImportFrom):
                if is_public(statement.module or "", statement.names[0].name):
                    statement.module = "raytrain"
                imports.append(ast.dump(statement))
            else:
                others.append(ast.dump(statement))
        return sorted(imports) + others


def is_public(module: str, name: str) -> bool:
    """Whether this is one of raytrain's own modules, and the name can be imported from `raytrain` itself."""
    return module.startswith("raytrain.") and name in raytrain.__all__


def collect(names: Iterable[str], folders: Iterable[str], lifted: Mapping[str, str]) -> Code:
    """Reads the named modules and all that they import, as far as those lie in `folders` or are `lifted`.

    `lifted` has the text of some files by their paths, and is looked at first.
    """
    roots = [Path(folder) for folder in folders]
    names = list(names)
    pending = sorted({name.partition(".")[0] for name in names})
    for name in pending:
        if name in sys.stdlib_module_names and _files(name, roots):
            raise InputError(f"{name}.py has the name of one of Python's own modules. Rename it.")
    sources: dict[str, str] = {}
    seen = {"raytrain", *sys.stdlib_module_names}
    size = 0
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        files = _files(name, roots)
        size += sum(file.stat().st_size for file in files.values())
        if size > MAX_BYTES:
            raise InputError(
                f"With {name}, the modules that the config uses take over {MAX_BYTES >> 20} MiB, which is too much to "
                "keep in a run. Install it as a package on every node, and run from another folder."
            )
        found = {path: text for path, text in lifted.items() if path.partition("/")[0].removesuffix(".py") == name}
        if not found:
            found = {path: _read(file) for path, file in files.items()}
        sources |= found
        pending += [imported for text in found.values() for imported in _imports(text)]
    needed = [path for path in sorted(sources) if not _is_unused_key_file(path, sources, names)]
    return Code(sources={path: sources[path] for path in needed})


def _is_unused_key_file(path: str, sources: Mapping[str, str], names: list[str]) -> bool:
    """Whether this is a package's file that holds a credential, and that no other module even mentions."""
    if "/" not in path or path.endswith("/__init__.py") or not credentials_in(sources[path]):
        return False
    others = [*names, *(text for other, text in sources.items() if other != path)]
    return not any(re.search(rf"\b{Path(path).stem}\b", text) for text in others)


def _files(name: str, roots: list[Path]) -> dict[str, Path]:
    """Finds a top-level module's files. A package is taken whole, since it may choose among its modules as it runs."""
    if not name.isidentifier():
        return {}
    for root in roots:
        package = root / name
        module = root / f"{name}.py"
        has_init = (package / "__init__.py").is_file()
        if module.is_file() and not has_init:
            return {module.name: module}
        if has_init or (package.is_dir() and not _is_installed(name)):
            paths = (file.relative_to(root) for file in package.rglob("*.py") if file.is_file())
            importable = [path for path in paths if all(map(str.isidentifier, path.with_suffix("").parts))]
            if importable:
                return {path.as_posix(): root / path for path in importable}
    return {}


def _is_installed(name: str) -> bool:
    """Whether Python finds a real module of this name, which it prefers to a folder without an __init__.py."""
    spec = PathFinder.find_spec(name)
    return spec is not None and spec.origin is not None


def _read(file: Path) -> str:
    try:
        # Every copy is written as UTF-8, and must not declare anything else.
        return _CODING.sub(r"\1utf-8", importlib.util.decode_source(file.read_bytes()))
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {file}: {error}. Save it as UTF-8, where you may read it.") from None


def _imports(text: str) -> Iterator[str]:
    """Yields the top-level modules that the text imports, by a statement or by a call such as `import_module`."""
    for node in ast.walk(parse(text)):
        match node:
            case ast.Import():
                yield from (alias.name.partition(".")[0] for alias in node.names)
            case ast.ImportFrom(module=str(module), level=0):
                yield module.partition(".")[0]
            case ast.Call(args=[ast.Constant(value=str(module)), *_]) if "import" in ast.unparse(node.func):
                yield module.partition(".")[0]
