"""transformers is optional, and talkative."""

import contextlib
from collections.abc import Iterator
from typing import Any

from raytrain.errors import InputError


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    try:
        import transformers
    except ImportError:
        raise InputError(
            "Hugging Face's models need the transformers package. Run: pip install 'transformers>=5'"
        ) from None
    logs = transformers.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()
