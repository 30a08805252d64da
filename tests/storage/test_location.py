from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raytrain.errors import StorageError
from raytrain.storage.disk import replacing
from raytrain.storage.location import Location
from tests.support.servers import free_port


def test_files_round_trip_under_names_that_look_like_patterns(anywhere):
    folder = Location.of(anywhere)
    assert (folder.names(), (folder / "absent").read()) == ([], None)
    for name in ("é [1]*/a", "é [1]*/deep/b", "é 1/c"):
        (folder / name).write(name.encode())
    (folder / "é [1]*").move(folder / "moved[0]")
    assert (folder / "moved[0]/deep/b").read() == "é [1]*/deep/b".encode()
    (folder / "moved[0]").remove()
    assert folder.files() == [folder / "é 1/c"]


def test_one_of_many_racing_creators_wins(anywhere):
    for round_number in range(5):
        target = Location.of(anywhere) / str(round_number)
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(target.create, [b"%d" % index for index in range(8)]))
        assert sum(won) == 1
        assert target.read() == b"%d" % won.index(True)


def test_a_failed_write_leaves_the_old_file():
    Path("file").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(Path("file").absolute()) as file:
        file.write(b"half of %d" % (1 / 0))
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("file", "old")]


def test_a_listing_follows_links_but_not_in_a_circle():
    for name in ("top/a", "elsewhere/b"):
        Location.of(name).write(b"")
    Path("top/linked").symlink_to("../elsewhere")
    Path("top/again").symlink_to(".")
    assert list(map(str, Location.of("top").files())) == ["top/a", "top/linked/b"]


def test_a_listing_shows_what_another_client_wrote(bucket):
    import s3fs

    folder = Location.of(bucket) / "run"
    (folder / "a").write(b"1")
    assert folder.names() == ["a"]
    s3fs.S3FileSystem(skip_instance_cache=True).pipe({f"{folder.url}/a": b"longer", f"{folder.url}/b": b"2"})
    assert (folder.names(), (folder / "a").read()) == (["a", "b"], b"longer")


@pytest.mark.parametrize("action", [Location.read, Location.names, Location.files, lambda place: place.write(b"x")])
def test_a_missing_bucket_or_a_wrong_key_is_never_taken_for_a_missing_file(bucket, monkeypatch, action):
    with pytest.raises(StorageError, match="no such bucket"):
        action(Location.of(f"{bucket}-absent/run"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY"):
        action(Location.of(f"{bucket}/run"))


def test_a_dead_server_is_never_taken_for_a_missing_file(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(StorageError, match="AWS_ENDPOINT_URL"):
        Location.of(f"{bucket}/run.json").read()
