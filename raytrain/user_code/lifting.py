"""Gives a class or function that was passed as a setting a `module:name` that workers can import.

One that is defined in a script or notebook is "lifted": its source, and all that it uses, is written into a module.
Workers cannot import a notebook, importing a script would run it, and a pickle could not be kept in a run.
"""

import contextlib
import inspect
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

import raytrain
from raytrain.user_code.code import LIFTED_MODULE, collect, is_public
from raytrain.user_code.copies import compare_with_copy
from raytrain.user_code.definitions import Definition
from raytrain.user_code.differences import ABSENT, Difference
from raytrain.user_code.originals import candidate_texts
from raytrain.user_code.values import LiftError, LiteralWriter

_HEADER = '"""Definitions from the script or notebook that started this run."""\n\nfrom __future__ import annotations'


class Lifter:
    """Names the classes and functions that one config was given, and builds its lifted module."""

    def __init__(self) -> None:
        self.folders: list[str] = []
        """Where the modules lie that are neither installed nor lifted."""
        self._bound: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._statements: list[str] = []
        self._patched: set[str] = set()
        self._scripts: set[str] = set()

    @property
    def sources(self) -> dict[str, str]:
        """The lifted module's text by its path, or nothing if no definition had to be lifted."""
        if not self._statements:
            return {}
        parts = [_HEADER, "\n".join(sorted(self._imports)), *self._statements]
        return {f"{LIFTED_MODULE}.py": "\n\n\n".join(filter(None, parts)) + "\n"}

    def reference(self, value: Any) -> str:
        """Returns the `module:name` of a class or function, and lifts it if workers could not import it."""
        if not isinstance(value, type) and not inspect.isroutine(value):
            raise LiftError(f"is a {type(value).__name__} object. Pass the class itself, and its arguments as args.")
        name = value.__name__
        module = self._importable_module(value)
        if module is None:
            module = LIFTED_MODULE
            self._bind(name, value, name)
        while differences := self._differences(value, module):
            for difference in differences:
                self._patch(difference, name)
        return f"{module}:{name}"

    def _differences(self, value: Any, module: str) -> list[Difference]:
        folders = [*self.folders, os.getcwd()]
        code = collect([module], folders, self.sources)
        return compare_with_copy(value, module, code, folders) if code.sources else []

    def _patch(self, difference: Difference, user: str) -> None:
        """Repeats what was done to a lifted class after its definition. Anything else is refused."""
        label = difference.label
        if difference.module != LIFTED_MODULE:
            raise LiftError(
                f"uses {difference.module}.{label}, which is not what that module's file says: the file was edited "
                "after its import, or this was set from outside. Workers import the file. Restart, or import it again "
                "with importlib.reload; pass a value of your own in args."
            )
        owner = difference.owner
        if owner is None or self._bound.get(owner.__name__) is not owner or label in self._patched:
            raise LiftError(
                f"uses {label}, which is not what its source now gives: something that it was made from has changed "
                f"since. Run the definition of {label} again, in a plain cell or a file."
            )
        self._patched.add(label)
        if difference.live is ABSENT:
            self._statements.append(f"del {label}")
        else:
            self._statements.append(f"{label} = {self._attribute_source(label, difference.live, user)}")

    def _attribute_source(self, label: str, value: Any, user: str) -> str:
        if isinstance(value, staticmethod | classmethod):
            return f"{type(value).__name__}({self._attribute_source(label, value.__func__, user)})"
        if isinstance(value, type) or inspect.isroutine(value):
            self._bind(value.__name__, value, user)
            return str(value.__name__)
        return self._variable_source(label, value, user)

    def _importable_module(self, value: Any) -> str | None:
        """Returns the module that a worker can import this class or function from, if there is one."""
        module: str | None = getattr(value, "__module__", None)
        if module is None or module in ("__main__", "__mp_main__"):
            return None
        if getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is not value:
            return None
        self._add_folder(module)
        return module

    def _add_folder(self, module: str) -> None:
        """Remembers the folder that the module is imported from, unless it is installed."""
        file = getattr(sys.modules[module], "__file__", None) or ""
        installed = file.startswith(sysconfig.get_path("stdlib")) or re.search(r"(site|dist)-packages", file)
        if file.endswith(".py") and not installed and module.partition(".")[0] != "raytrain":
            depth = module.count(".")
            if file.endswith("__init__.py"):
                depth += 1
            with contextlib.suppress(IndexError):  # Its name has more parts than its path.
                self.folders.append(str(Path(file).absolute().parents[depth]))

    def _bind(self, name: str, value: Any, user: str) -> None:
        """Makes `name` mean `value` in the lifted module. `user` is the definition that needs it, for messages."""
        if name in self._bound:
            if self._bound[name] is not value:
                raise LiftError(f"uses two things named {name}. Rename one, or run the cells that use it again.")
            return
        self._bound[name] = value
        if inspect.ismodule(value):
            self._add_folder(value.__name__)
            self._imports.add(f"import {_aliased(value.__name__, name)}")
        elif module := self._importable_module(value):
            if is_public(module, value.__name__) and getattr(raytrain, value.__name__) is value:
                module = "raytrain"  # A run keeps this line for good, and only the public path is sure to stay.
            self._imports.add(f"from {module} import {_aliased(value.__name__, name)}")
        elif isinstance(value, type) or inspect.isfunction(value):
            self._define(name, value)
        elif not name.startswith("__"):
            try:
                self._statements.append(f"{name} = {self._variable_source(name, value, user)}")
            except LiftError:
                module = _module_holding(name, value)
                if module is None:
                    raise
                self._add_folder(module)
                self._imports.add(f"from {module} import {name}")

    def _define(self, name: str, value: Any) -> None:
        """Adds the source of a class or function, after the names that its definition needs."""
        if value.__name__ == "<lambda>":
            raise LiftError("uses a lambda, which cannot be sent to workers. Write it with def.")
        if name != value.__name__:
            self._bind(value.__name__, value, name)
            self._statements.append(f"{name} = {value.__name__}")
            return
        definition = Definition.of(value)
        if definition is None:
            raise LiftError(
                f"uses {name}, whose source Python has not kept, or has been edited since it ran. Define it again, "
                "in a file or in a plain cell of a notebook."
            )
        self._scripts.update(candidate_texts(definition.scope))
        self._imports.update(f"__import__({module!r})" for module in definition.submodules())
        for used in definition.names(when_called=False):
            self._bind(used, definition.scope[used], name)
        self._statements.append(definition.text)
        for used in definition.names(when_called=True):
            self._bind(used, definition.scope[used], name)

    def _variable_source(self, name: str, value: Any, user: str) -> str:
        return LiteralWriter(name, user, "\n".join(self._scripts), self._imports.add).write(value)


def _aliased(name: str, alias: str) -> str:
    return name if alias == name else f"{name} as {alias}"


def _module_holding(name: str, value: Any) -> str | None:
    """Finds the module that a script has imported this variable from."""
    holders = [
        module_name
        for module_name, module in list(sys.modules.items())
        if module is not sys.modules.get("__main__") and getattr(module, "__dict__", {}).get(name) is value
    ]
    return min(holders, key=len, default=None)
