"""Gives a class or function a `module:name`. One from a script or notebook is written into a module of its own.

Workers cannot import a notebook, importing a script would run it, and a pickle could not be kept in a run.
"""

import argparse
import ast
import inspect
import os
import re
import sys
import sysconfig
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from raytrain.modules.definitions import Definition

MODULE = "raytrain_main"
_HEADER = '"""Definitions from the script or notebook that started this run."""\n\nfrom __future__ import annotations'
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD")
_LONGEST_VALUE = 1 << 16


class LiftError(Exception):
    """Its text continues a sentence that starts with a setting's key."""


class Lifter:
    def __init__(self) -> None:
        self.folders: list[str] = []
        """Where the modules lie that are neither installed nor lifted."""
        self._bound: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._statements: list[str] = []

    @property
    def written(self) -> dict[str, str]:
        parts = [_HEADER, "\n".join(sorted(self._imports)), *self._statements]
        return {f"{MODULE}.py": "\n\n\n".join(filter(None, parts)) + "\n"} if self._statements else {}

    def reference(self, thing: Any) -> str:
        if not isinstance(thing, type) and not inspect.isroutine(thing):
            raise LiftError(f"is a {type(thing).__name__} object. Pass the class itself, and its arguments as args.")
        if module := self._home(thing):
            return f"{module}:{thing.__name__}"
        self._bind(thing.__name__, thing, thing.__name__)
        return f"{MODULE}:{thing.__name__}"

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
                f"uses {name}, whose source Python has not kept. Put it in a file, or in a notebook's cell."
            )
        self._imports.update(f"__import__({module!r})" for module in definition.submodules())
        for used in definition.names(when_called=False):
            self._bind(used, definition.scope[used], name)
        self._statements.append(definition.text)
        for used in definition.names(when_called=True):
            self._bind(used, definition.scope[used], name)

    def _literal(self, name: str, value: Any, user: str) -> str:
        if isinstance(value, PurePath):
            self._imports.add("import pathlib")
            return f"pathlib.Path({str(value)!r})"
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            self._imports.add("import types")
            fields = (f"{key!r}: {self._literal(f'{name}.{key}', item, user)}" for key, item in vars(value).items())
            return f"types.SimpleNamespace(**{{{', '.join(fields)}}})"
        text = f"{{{', '.join(sorted(map(repr, value)))}}}" if isinstance(value, set) and value else repr(value)
        if any(_SECRET_NAME.search(key) and len(secret) >= 8 and secret in text for key, secret in os.environ.items()):
            raise LiftError(f"uses {name}, which holds a credential. Read it from os.environ inside {user}.")
        try:
            if len(text) <= _LONGEST_VALUE and type(ast.literal_eval(text)) is type(value):
                return text
        except (ValueError, SyntaxError):
            pass
        raise LiftError(
            f"cannot be sent to workers: {user} uses the variable {name}, a {type(value).__name__}, and only code and "
            f"small plain values travel. Make or load it inside {user}."
        )


def _importable_from(name: str, value: Any) -> str | None:
    """The module that a script has imported this variable from."""
    others = ((key, module) for key, module in list(sys.modules.items()) if module is not sys.modules.get("__main__"))
    return min(
        (key for key, module in others if getattr(module, "__dict__", {}).get(name) is value), key=len, default=None
    )
