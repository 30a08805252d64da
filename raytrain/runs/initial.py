"""What `init` has chosen, kept in the run folder until the first checkpoint, so that workers need no source."""

from raytrain.runs.checkpoints import StoredFile
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError

_FOLDER = "initial"


def write_initial(run: Location, files: dict[str, bytes]) -> dict[str, StoredFile]:
    for name, content in files.items():
        (run / _FOLDER / name).write(content)
    return {name: StoredFile.of(content) for name, content in files.items()}


def read_initial(run: Location, expected: dict[str, StoredFile]) -> dict[str, bytes]:
    files = {name: (run / _FOLDER / name).read() or b"" for name in expected}
    for name in (name for name in files if StoredFile.of(files[name]) != expected[name]):
        raise DamagedError(
            f"{run / _FOLDER / name} is missing or damaged. Run the same command, which writes it again."
        )
    return files


def remove_initial(run: Location) -> None:
    (run / _FOLDER).remove()
