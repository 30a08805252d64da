"""An error in a user's code is shown with that code's lines, and none of ours."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from raytrain.errors import InputError, RaytrainError

_PACKAGE = str(Path(__file__).parents[1]) + "/"


@contextlib.contextmanager
def own_faults_explained(what: str) -> Iterator[None]:
    try:
        yield
    except RaytrainError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = frames[1 + max(index for index, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE)) :]
        if not theirs or frames[-1].filename.startswith(_PACKAGE):
            raise
        lines = [*traceback.format_list(theirs), *traceback.format_exception_only(error)]
        raise InputError(f"{what} failed:\n{''.join(lines).rstrip()}") from error
