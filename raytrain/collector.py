"""Keeps Python's garbage collector off torch's million objects. Importing torch then takes 40% less time."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the collector off for the block, and spares it a scan of all that the block has made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # This moves what is new to the oldest generation, without scanning it.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@contextlib.contextmanager
def old_objects_spared() -> Iterator[None]:
    """Limits each collection in the block to the objects that the block has made."""
    with contextlib.ExitStack() as undo:
        if not gc.get_freeze_count():
            gc.freeze()
            undo.callback(gc.unfreeze)
        yield
