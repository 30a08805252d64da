"""Imports a class or function afresh, as a worker will, to hold it against the live one."""

import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raytrain.user_code.code import Code
from raytrain.user_code.differences import ABSENT, Comparison, Difference
from raytrain.user_code.importer import importable
from raytrain.user_code.originals import is_unchanged
from raytrain.user_code.values import LiftError


@dataclass(frozen=True)
class Named:
    """A live class or function, and where a worker will look for it."""

    module: str
    name: str
    live: Any


def compare_with_copies(named: Named, code: Code, folders: list[str], lifted: str) -> list[Difference]:
    """`lifted` is the module that was written from live values, and so can hold any of them."""
    try:
        copy = _imported(named, code, folders)
    except Exception as error:  # Importing runs the module, which may raise anything.
        files = (os.path.join(folder, path) for folder in folders for path in code.sources)
        if edited := next((file for file in files if os.path.isfile(file) and not is_unchanged(file)), None):
            raise LiftError(
                f"cannot be imported again, and {edited} may have been edited since the first time: {error}. "
                "Mend it, and start Python again."
            ) from None
        return []  # Some modules can be imported only once. Any other fault is reported when the run imports it.
    comparison = _compared(named, named.live, copy)
    found = [
        each
        for each in dict.fromkeys(comparison.differences)
        if (each.module == lifted and isinstance(each.live, int | float | str)) or not comparison.is_working_state(each)
    ]
    if any(each.module != lifted for each in found):
        # A clock or a random draw differs between any two imports, so nobody has changed it.
        unsteady = _compared(named, _imported(named, code, folders), copy).differences
        found = [each for each in found if each.module == lifted or each not in unsteady]
    return found


def _compared(named: Named, live: Any, copy: Any) -> Comparison:
    comparison = Comparison()
    comparison.compare(named.module, named.name, live, copy)
    return comparison


def _imported(named: Named, code: Code, folders: list[str]) -> Any:
    quietly = contextlib.redirect_stdout(io.StringIO())
    with _set_aside(code.top_names), importable(code, folders), quietly, warnings.catch_warnings(action="ignore"):
        return getattr(importlib.import_module(named.module), named.name, ABSENT)


@contextlib.contextmanager
def _set_aside(top_names: set[str]) -> Iterator[None]:
    live = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in top_names}
    try:
        yield
    finally:
        sys.modules.update(live)
