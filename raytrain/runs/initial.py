"""Keeps the state that `init` chose in the run folder until the first checkpoint, so workers need no source."""

from raytrain.runs.checkpoints import StoredFile
from raytrain.runs.pieces import TensorIndex
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, DamagedFileError

_FOLDER = "initial"


def write_initial(run: Location, files: dict[str, bytes]) -> dict[str, StoredFile]:
    """Stores the files. An index among them must be that of one plain file, which is copied."""
    stored = {}
    for name, content in files.items():
        file = run / _FOLDER / name
        if index := TensorIndex.unpack(content):
            (source,) = map(index.location, index.pieces)
            file.copy_from(source)
            found = StoredFile.at(source)
            assert found
            stored[name] = found
        else:
            file.write(content)
            stored[name] = StoredFile.of(content)
    return stored


def read_initial(run: Location, expected: dict[str, StoredFile], streams: bool = False) -> dict[str, bytes]:
    try:
        return {name: stored.content_of(run / _FOLDER / name, streams) for name, stored in expected.items()}
    except DamagedFileError as error:
        raise DamagedError(
            f"{error.location} is missing or damaged. Run the same command, which writes it again."
        ) from None


def remove_initial(run: Location) -> None:
    (run / _FOLDER).remove()
