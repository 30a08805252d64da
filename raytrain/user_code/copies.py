"""Imports a class or function afresh, as a worker will, and compares that copy with the live one."""

import contextlib
import importlib
import io
import os
import sys
import warnings
from typing import Any

from raytrain.user_code.code import LIFTED_MODULE, Code
from raytrain.user_code.differences import ABSENT, Comparison, Difference
from raytrain.user_code.importer import importable, unload
from raytrain.user_code.originals import is_unchanged
from raytrain.user_code.values import LiftError


def compare_with_copy(live: Any, module: str, code: Code, folders: list[str]) -> list[Difference]:
    """Lists where `live` differs from what a worker gets by importing its name from `module`."""
    name = live.__name__
    try:
        copy = _import_copy(module, name, code, folders)
    except Exception as error:  # Importing runs the module, which may raise anything.
        files = (os.path.join(folder, path) for folder in folders for path in code.sources)
        edited = [file for file in files if os.path.isfile(file) and not is_unchanged(file)]
        if edited:
            raise LiftError(
                f"cannot be imported again, and {edited[0]} may have been edited since the first time: {error}. "
                "Mend it, and start Python again."
            ) from None
        return []  # Some modules can be imported only once. Any other fault is reported when the run imports it.
    comparison = Comparison()
    comparison.compare(module, name, live, copy)
    found = []
    for difference in dict.fromkeys(comparison.differences):
        # The lifted module is written from live values, so it can repeat a number or a text that the code has set.
        can_be_written = difference.module == LIFTED_MODULE and isinstance(difference.live, int | float | str)
        if can_be_written or not comparison.is_working_state(difference):
            found.append(difference)
    if all(difference.module == LIFTED_MODULE for difference in found):
        return found
    # A clock or a random draw differs between any two imports, so nobody has changed it.
    noise = Comparison()
    noise.compare(module, name, _import_copy(module, name, code, folders), copy)
    return [
        difference for difference in found if difference.module == LIFTED_MODULE or difference not in noise.differences
    ]


def _import_copy(module: str, name: str, code: Code, folders: list[str]) -> Any:
    live_modules = unload(code.top_names)
    try:
        with (
            importable(code, folders),
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            return getattr(importlib.import_module(module), name, ABSENT)
    finally:
        sys.modules.update(live_modules)
