"""Writes a variable of a script or notebook as source code that gives an equal value."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from raytrain.redaction import holds_credential

_MAX_LENGTH = 1 << 16
_MIN_PRIVATE_LENGTH = 8


class LiftError(Exception):
    """A class or function cannot be sent to workers. The message continues a sentence that starts with its key."""


class LiteralWriter:
    """Writes the variable `name`, which the definition `user` reads. `script` is the text that may have set it."""

    def __init__(self, name: str, user: str, script: str, add_import: Callable[[str], None]) -> None:
        self._name = name
        self._user = user
        self._script = script
        self._add_import = add_import
        self._budget = _MAX_LENGTH

    def write(self, value: Any) -> str:
        try:
            return self._source(value, self._name)
        except (RecursionError, OverflowError, TypeError):
            raise LiftError(
                f"cannot be sent to workers: {self._user} uses the variable {self._name}, a {type(value).__name__}, "
                f"and only code and small plain values travel. Make or load it inside {self._user}."
            ) from None

    def _source(self, value: Any, name: str) -> str:
        kind = type(value)
        self._budget -= 1
        if kind in (str, bytes):
            self._budget -= len(value)
        if self._budget < 0:
            raise OverflowError
        if isinstance(value, PurePath):
            self._add_import("import pathlib")
            return f"pathlib.Path({self._source(str(value), name)})"
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            self._add_import("import types")
            return f"types.SimpleNamespace(**{self._source(vars(value), name)})"
        if kind is dict:
            pairs = (f"{self._source(key, '')}: {self._source(item, str(key))}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind in (list, tuple, set) and value:
            items = [self._source(item, name) for item in value]
            if kind is set:
                return f"{{{', '.join(sorted(items))}}}"
            if kind is list:
                return f"[{', '.join(items)}]"
            return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if kind in (str, bytes):
            self._require_public(value if kind is str else value.decode(errors="replace"), name)
        if value is None or kind in (bool, int, float, complex, str, bytes, list, tuple, set):
            return repr(value)
        raise TypeError

    def _require_public(self, text: str, name: str) -> None:
        """Refuses a credential or a value from the environment, since the source goes into runs, jobs and exports."""
        advice = f"Read it from os.environ inside {self._user}"
        contained = {
            key: value for key, value in os.environ.items() if len(value) >= _MIN_PRIVATE_LENGTH and value in text
        }
        if holds_credential(text, name) or any(holds_credential(value, key) for key, value in contained.items()):
            raise LiftError(f"uses {self._name}, which holds a credential. {advice}.")
        for variable, value in contained.items():
            is_read = re.search(rf"""["']{re.escape(variable)}["']""", self._script) and value not in self._script
            if is_read and not os.path.exists(value):
                raise LiftError(
                    f"uses {self._name}, which holds the environment's {variable}, and that is never stored. "
                    f"{advice}, or pass it in args."
                )
