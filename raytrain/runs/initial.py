"""Keeps the weights that `init` chose in the run folder until the first checkpoint, so workers need no source."""

from raytrain.runs.checkpoints import StoredFile
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError

_INITIAL_FOLDER = "initial"


def write_initial(run: Location, files: dict[str, bytes]) -> dict[str, StoredFile]:
    """Keeps the state that `init` chose in the run folder until the first checkpoint, so workers need no source."""
    for name, content in files.items():
        (run / _INITIAL_FOLDER / name).write(content)
    return {name: StoredFile.of(content) for name, content in files.items()}


def read_initial(run: Location, expected: dict[str, StoredFile]) -> dict[str, bytes]:
    files = {}
    for name, stored in expected.items():
        file = run / _INITIAL_FOLDER / name
        files[name] = file.read() or b""
        if StoredFile.of(files[name]) != stored:
            raise DamagedError(f"{file} is missing or damaged. Run the same command, which writes it again.")
    return files


def remove_initial(run: Location) -> None:
    (run / _INITIAL_FOLDER).remove()
