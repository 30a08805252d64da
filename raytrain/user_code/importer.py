"""Imports from a snapshot of the code, so that a file edited during a run changes no restarted worker."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.abc import ExecutionLoader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

from raytrain.user_code.code import Code
from raytrain.user_code.originals import is_unchanged


@contextlib.contextmanager
def importable(code: Code, folders: Iterable[str]) -> Iterator[None]:
    """Afterwards the names mean what they did before: one process may open runs with different versions of a module."""
    homes = [os.path.abspath(folder) for folder in folders]
    sys.path.extend(home for home in dict.fromkeys(homes) if home not in sys.path)
    finder = _Finder(code, homes)
    ours = {name for name in code.top_names if not finder.is_loaded(name)}
    displaced = _unload(ours)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _unload(ours)
        sys.modules.update(displaced)


def _unload(top_names: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in top_names}


class _Finder(MetaPathFinder, ExecutionLoader):
    def __init__(self, code: Code, homes: list[str]) -> None:
        self._homes = homes
        self._paths = {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path for path in code.sources
        }
        self._sources = code.sources
        self._packages = {".".join(parent.parts) for path in code.sources for parent in Path(path).parents[:-1]}

    def is_loaded(self, top_name: str) -> bool:
        """Whether the caller has imported this very code, as a script does that passes its classes."""
        loaded = [name for name in self._paths if name.partition(".")[0] == top_name and name in sys.modules]
        try:
            texts = [
                importlib.util.decode_source(Path(str(sys.modules[name].__file__)).read_bytes()) for name in loaded
            ]
        except (OSError, AttributeError, ValueError, SyntaxError):
            return False
        # A file that is newer than this process may have been imported as it was before.
        is_current = all(is_unchanged(str(sys.modules[name].__file__)) for name in loaded)
        return bool(loaded) and is_current and texts == list(map(self.get_source, loaded))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._paths and name not in self._packages:
            return None
        return importlib.util.spec_from_file_location(name, self.get_filename(name), loader=self)

    def is_package(self, name: str) -> bool:
        return name in self._packages

    def get_source(self, name: str) -> str:
        return self._sources.get(self._paths.get(name, ""), "")

    def get_code(self, name: str) -> CodeType:
        return self.source_to_code(self.get_source(name), self.get_filename(name))

    def get_filename(self, name: str) -> str:
        """The original where this node has it, since code often finds its data beside its own file."""
        path = self._paths.get(name) or f"{name.replace('.', '/')}/__init__.py"
        places = (os.path.join(home, path) for home in self._homes)
        return next(filter(os.path.exists, places), path)
