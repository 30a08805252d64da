"""`--out` replaces only what raytrain wrote there."""

import tempfile
from pathlib import Path

import pytest

from raytrain.errors import InputError, StorageError
from raytrain.storage.destination import Destination, Receipt
from raytrain.storage.location import Location


def publish(folder, files, overwrite=False):
    destination = Destination(folder, overwrite, is_folder=True)
    with tempfile.TemporaryDirectory() as draft:
        for name, content in files.items():
            (Location.of(draft) / name).write(content)
        destination.publish(Path(draft))


def contents(folder):
    files = [file for file in folder.files() if file.name != ".raytrain"]
    return {file.url.removeprefix(f"{folder.url}/"): file.read() for file in files}


def test_a_file_is_replaced_only_if_raytrain_wrote_it_and_was_told_to(anywhere):
    file = Location.of(f"{anywhere}/story.txt")
    Destination(file, overwrite=False).write(b"first")
    with pytest.raises(InputError, match="pass --overwrite"):
        Destination(file, overwrite=False)
    Destination(file, overwrite=True).write(b"second")
    assert file.read() == b"second"
    file.write(b"edited")
    with pytest.raises(InputError, match="has changed since raytrain wrote it"):
        Destination(file, overwrite=True)


def test_a_folder_loses_only_the_earlier_outputs_files(anywhere):
    folder = Location.of(f"{anywhere}/out")
    publish(folder, {"weights": b"1", "old/part": b"1"})
    (folder / "README.md").write(b"mine")
    publish(folder, {"weights": b"2"}, overwrite=True)
    assert contents(folder) == {"weights": b"2", "README.md": b"mine"}
    assert "old" not in folder.names()
    with pytest.raises(InputError, match=r"README\.md exists"):
        publish(folder, {"weights": b"3", "README.md": b"3"}, overwrite=True)
    assert contents(folder) == {"weights": b"2", "README.md": b"mine"}


def test_a_file_that_appears_during_the_work_is_kept():
    destination = Destination(Location.of("story.txt"), overwrite=True)
    Path("story.txt").write_text("mine")
    with pytest.raises(InputError, match="is no earlier output"):
        destination.write(b"theirs")
    assert Path("story.txt").read_text() == "mine"


def test_a_receipt_cannot_name_a_file_outside_its_folder():
    folder = Location.of("out")
    publish(folder, {"weights": b"same"})
    Path("notes").write_bytes(b"same")
    ((_, digest),) = Receipt.read(folder / ".raytrain").files
    (folder / ".raytrain").write(Receipt(files=[("/weights", digest), ("/../notes", digest)]).to_bytes())
    publish(folder, {"weights": b"2"}, overwrite=True)
    assert Path("notes").exists()


def test_an_overwrite_that_failed_halfway_can_be_repeated():
    folder = Location.of("out")
    publish(folder, {"weights": b"first"})
    Path("out/code").write_text("in the way")
    with pytest.raises(StorageError):
        publish(folder, {"weights": b"second", "code/a": b"2"}, overwrite=True)
    Path("out/code").unlink()
    publish(folder, {"weights": b"third", "code/a": b"3"}, overwrite=True)
    assert contents(folder) == {"weights": b"third", "code/a": b"3"}
