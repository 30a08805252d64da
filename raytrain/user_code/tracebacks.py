"""Reports an error in the user's code with that code's frames, and none of raytrain's."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from raytrain.errors import InputError, RaytrainError

_PACKAGE_FOLDER = str(Path(__file__).parents[1]) + "/"


@contextlib.contextmanager
def own_faults_explained(what: str) -> Iterator[None]:
    """Turns an exception from the user's code into an InputError that shows only the frames below raytrain's."""
    try:
        yield
    except RaytrainError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last_of_ours = max(index for index, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE_FOLDER))
        user_frames = frames[last_of_ours + 1 :]
        if not user_frames:
            raise
        lines = [*traceback.format_list(user_frames), *traceback.format_exception_only(error)]
        raise InputError(f"{what} failed:\n{''.join(lines).rstrip()}") from error
