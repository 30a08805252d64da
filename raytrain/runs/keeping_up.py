"""The thread that keeps a driver's sign of life in the run folder."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def running_beside(keep_up: Callable[[threading.Event], None], name: str) -> Iterator[None]:
    """`keep_up` is given an event that is set when the block ends. A silent store must not hold up that end."""
    closing = threading.Event()
    thread = threading.Thread(target=keep_up, args=(closing,), name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join(10)
