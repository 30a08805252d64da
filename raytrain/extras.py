"""Imports the optional packages that several layers use, and says how to install one that is missing."""

import contextlib
from collections.abc import Iterator
from typing import Any

from raytrain.errors import InputError

_TRANSFORMERS = "transformers>=5.24"
_PEFT = "peft>=0.20"


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Imports transformers, and silences its warnings and progress bars inside the block."""
    try:
        import transformers

        transformers.utils.versions.require_version(_TRANSFORMERS)
    except ImportError:
        raise InputError(
            f"Hugging Face's models need a recent transformers package. Run: pip install '{_TRANSFORMERS}'"
        ) from None
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def import_peft() -> Any:
    try:
        import peft
        import transformers

        transformers.utils.versions.require_version(_PEFT)
    except ImportError:
        raise InputError(f"model.lora needs a recent peft package. Run: pip install '{_PEFT}'") from None
    return peft
