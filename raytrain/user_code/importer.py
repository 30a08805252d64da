"""Imports the user's code from a snapshot, so that a file edited during a run changes no restarted worker."""

import contextlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from importlib.abc import ExecutionLoader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

from raytrain.errors import InputError, RaytrainError
from raytrain.user_code.code import Code
from raytrain.user_code.originals import is_unchanged


@contextlib.contextmanager
def importable(code: Code, folders: Iterable[str]) -> Iterator[None]:
    """Within the block, imports of these modules read the snapshot.

    Afterwards the names mean what they did before, since one process may open runs with different versions of a module.
    """
    roots = [os.path.abspath(folder) for folder in folders]
    sys.path.extend(root for root in dict.fromkeys(roots) if root not in sys.path)
    importer = _SnapshotImporter(code, roots)
    replaced = {name for name in code.top_names if not importer.is_loaded(name)}
    displaced = unload(replaced)
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        unload(replaced)
        sys.modules.update(displaced)


def unload(top_names: set[str]) -> dict[str, ModuleType]:
    """Takes these modules and their submodules out of `sys.modules`, and returns them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in top_names}


class _SnapshotImporter(MetaPathFinder, ExecutionLoader):
    """The finder and loader that serves a snapshot's modules from memory."""

    def __init__(self, code: Code, roots: list[str]) -> None:
        self._roots = roots
        self._paths = {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path for path in code.sources
        }
        self._sources = code.sources
        self._packages = {".".join(parent.parts) for path in code.sources for parent in Path(path).parents[:-1]}

    def is_loaded(self, top_name: str) -> bool:
        """Whether the caller has imported this very code, as a script does that passes its classes."""
        loaded = [name for name in self._paths if name.partition(".")[0] == top_name and name in sys.modules]
        try:
            files = [str(sys.modules[name].__file__) for name in loaded]
            texts = [importlib.util.decode_source(Path(file).read_bytes()) for file in files]
        except (OSError, AttributeError, ValueError, SyntaxError):
            return False
        # A file that is newer than this process may have been imported as it was before.
        is_current = all(map(is_unchanged, files))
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
        """Returns the original file where this node has it, since code often looks for its data beside `__file__`."""
        path = self._paths.get(name) or f"{name.replace('.', '/')}/__init__.py"
        files = (os.path.join(root, path) for root in self._roots)
        return next(filter(os.path.exists, files), path)


_PACKAGE_FOLDER = str(Path(__file__).parents[1]) + "/"


@contextlib.contextmanager
def user_code_errors(what: str) -> Iterator[None]:
    """Turns an exception from the user's code into an InputError that shows only the frames below raytrain's."""
    try:
        yield
    except RaytrainError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last_of_ours = max(index for index, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE_FOLDER))
        user_frames = frames[last_of_ours + 1 :]
        if not user_frames:
            raise
        lines = [*traceback.format_list(user_frames), *traceback.format_exception_only(error)]
        raise InputError(f"{what} failed:\n{''.join(lines).rstrip()}") from error
