"""Gives a class or function a `module:name`. One from a script or notebook is written into a module of its own.

Workers cannot import a notebook, importing a script would run it, and a pickle could not be kept in a run.
"""

import inspect
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

import raytrain
from raytrain.user_code.code import LIFTED_MODULE, collect, is_public
from raytrain.user_code.copies import Named, compare_with_copies
from raytrain.user_code.definitions import Definition
from raytrain.user_code.differences import ABSENT, Difference
from raytrain.user_code.originals import texts_behind
from raytrain.user_code.values import LiftError, Literal

_HEADER = '"""Definitions from the script or notebook that started this run."""\n\nfrom __future__ import annotations'


class Lifter:
    """Collects the definitions of one config."""

    def __init__(self) -> None:
        self.folders: list[str] = []
        """Where the modules lie that are neither installed nor lifted."""
        self._bound: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._statements: list[str] = []
        self._patched: set[str] = set()
        self._scripts: set[str] = set()

    @property
    def written(self) -> dict[str, str]:
        parts = [_HEADER, "\n".join(sorted(self._imports)), *self._statements]
        return {f"{LIFTED_MODULE}.py": "\n\n\n".join(filter(None, parts)) + "\n"} if self._statements else {}

    def reference(self, thing: Any) -> str:
        if not isinstance(thing, type) and not inspect.isroutine(thing):
            raise LiftError(f"is a {type(thing).__name__} object. Pass the class itself, and its arguments as args.")
        if (module := self._home(thing)) is None:
            self._bind(thing.__name__, thing, thing.__name__)
        named = Named(module or LIFTED_MODULE, thing.__name__, thing)
        while differences := self._unsettled(named):
            for difference in differences:
                self._patch(difference, named.name)
        return f"{named.module}:{named.name}"

    def _unsettled(self, named: Named) -> list[Difference]:
        """Where what a worker would import is not what the caller holds."""
        folders = [*self.folders, os.getcwd()]
        code = collect([named.module], folders, self.written)
        return compare_with_copies(named, code, folders, LIFTED_MODULE) if code.sources else []

    def _patch(self, difference: Difference, user: str) -> None:
        """Repeats what was done to a lifted class after its definition. Anything else is refused."""
        label, value = difference.label, difference.live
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
        self._statements.append(f"del {label}" if value is ABSENT else f"{label} = {self._member(label, value, user)}")

    def _member(self, label: str, value: Any, user: str) -> str:
        if isinstance(value, staticmethod | classmethod):
            return f"{type(value).__name__}({self._member(label, value.__func__, user)})"
        if isinstance(value, type) or inspect.isroutine(value):
            self._bind(value.__name__, value, user)
            return str(value.__name__)
        return self._literal(label, value, user)

    def _home(self, thing: Any) -> str | None:
        """The module to import it from."""
        module, name = getattr(thing, "__module__", None), getattr(thing, "__name__", "")
        if module in (None, "__main__", "__mp_main__") or getattr(sys.modules.get(module), name, None) is not thing:
            return None
        self._note_folder(str(module))
        return str(module)

    def _note_folder(self, module: str) -> None:
        file = getattr(sys.modules[module], "__file__", None) or ""
        installed = file.startswith(sysconfig.get_path("stdlib")) or re.search(r"(site|dist)-packages", file)
        if file.endswith(".py") and not installed and module.partition(".")[0] != "raytrain":
            depth = module.count(".") + file.endswith("__init__.py")
            self.folders += [str(folder) for folder in Path(file).absolute().parents[depth : depth + 1]]

    def _bind(self, name: str, value: Any, user: str) -> None:
        if name in self._bound:
            if self._bound[name] is not value:
                raise LiftError(f"uses two things named {name}. Rename one, or run the cells that use it again.")
            return
        self._bound[name] = value
        if inspect.ismodule(value):
            self._note_folder(value.__name__)
            self._imports.add(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif module := self._home(value):
            if is_public(module, value.__name__) and getattr(raytrain, value.__name__) is value:
                module = "raytrain"  # A run keeps this line for good, and only the public path is sure to stay.
            self._imports.add(f"from {module} import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif isinstance(value, type) or inspect.isfunction(value):
            self._define(name, value)
        elif not name.startswith("__"):
            try:
                self._statements.append(f"{name} = {self._literal(name, value, user)}")
            except LiftError:
                if (module := _importable_from(name, value)) is None:
                    raise
                self._note_folder(module)
                self._imports.add(f"from {module} import {name}")

    def _define(self, name: str, thing: Any) -> None:
        if thing.__name__ == "<lambda>":
            raise LiftError("uses a lambda, which cannot be sent to workers. Write it with def.")
        if name != thing.__name__:
            self._bind(thing.__name__, thing, name)
            self._statements.append(f"{name} = {thing.__name__}")
            return
        if (definition := Definition.of(thing)) is None:
            raise LiftError(
                f"uses {name}, whose source Python has not kept, or has been edited since it ran. Define it again, "
                "in a file or in a plain cell of a notebook."
            )
        self._scripts.update(texts_behind(definition.scope))
        self._imports.update(f"__import__({module!r})" for module in definition.submodules())
        for used in definition.names(when_called=False):
            self._bind(used, definition.scope[used], name)
        self._statements.append(definition.text)
        for used in definition.names(when_called=True):
            self._bind(used, definition.scope[used], name)

    def _literal(self, name: str, value: Any, user: str) -> str:
        return Literal(name, user, "\n".join(self._scripts), self._imports.add).of(value)


def _importable_from(name: str, value: Any) -> str | None:
    """The module that a script has imported this variable from."""
    others = ((key, module) for key, module in list(sys.modules.items()) if module is not sys.modules.get("__main__"))
    return min(
        (key for key, module in others if getattr(module, "__dict__", {}).get(name) is value), key=len, default=None
    )
