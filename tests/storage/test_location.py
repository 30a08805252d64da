"""Files and folders behave alike on a disk and on S3."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import raytrain
from raytrain.errors import StorageError
from raytrain.storage.disk import atomic_write
from raytrain.storage.location import Location, without_markers
from tests.support.runs import train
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
    with pytest.raises(ZeroDivisionError), atomic_write(Path("file").absolute()) as file:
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


def put_empty(bucket, *keys):
    import s3fs

    store = s3fs.S3FileSystem(skip_instance_cache=True)
    for key in keys:
        store.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=key, Body=b"")
    return store


def test_folder_markers_are_never_listed_and_go_with_their_folder(bucket):
    top = Location.of(bucket)
    markers = ["a/", "a_$folder$", "a/deep/", "a/deep_$folder$", "a/deep/.keep", "a/bare", "a/hollow/"]
    store = put_empty(bucket, *markers, "a/empty.txt")
    (top / "a/deep/file").write(b"x")
    files = [top / "a/deep/file", top / "a/empty.txt"]
    assert (top / "a").files() == files
    assert (top.names(), (top / "a").names()) == (["a"], ["deep", "empty.txt", "hollow"])
    for pattern in ("a*", "a/*", "a/**", "**/*"):
        assert {file for match in (top / pattern).matches() for file in match.files()} == set(files)
    (top / "a").move(top / "b")
    assert (top.names(), (top / "b/deep/file").read(), (top / "b/deep/.keep").read()) == (["b"], b"x", b"")
    (top / "b").remove()
    assert store.find(bucket) == [f"{bucket.removeprefix('s3://')}/a_$folder$"]


def test_an_empty_object_named_as_a_folder_is_its_marker():
    """MinIO cannot list such a pair, though S3 and Azure can."""
    sizes = {"b/v1.0": 0, "b/v1.0/part/train.txt": 5, "b/v2.0": 0, "b/notes": 3, "b/notes/more": 3}
    listing = {path: {"type": "file", "size": size} for path, size in sizes.items()}
    assert without_markers(listing) == ["b/v1.0/part/train.txt", "b/v2.0", "b/notes", "b/notes/more"]


def test_a_run_among_folder_markers_resumes_and_is_set_aside(bucket, corpus):
    run = f"run.dir={bucket}/run"
    train(run, "train.steps=2")
    folders = ["run", "run/attempts", "run/attempts/0001", "run/checkpoints", "run/journal"]
    put_empty(bucket, *(folder + ending for folder in folders for ending in ("/", "_$folder$")))
    assert train(run, "train.steps=3").attempts == 2
    assert train(run, "train.steps=1", fresh=True).attempts == 1
    (earlier,) = Location.of(f"{bucket}/run/earlier").names()
    assert raytrain.status(f"{bucket}/run/earlier/{earlier}").checkpoint_step == 3


def test_removing_never_follows_a_link():
    Location.of("mine/notes").write(b"kept")
    Path("folder").mkdir()
    Path("folder/inner").symlink_to("../mine")
    Path("outer").symlink_to("mine")
    Path("broken").symlink_to("absent")
    for name in ("folder", "outer", "broken"):
        Location.of(name).remove()
    assert sorted(map(str, Path().rglob("*"))) == ["mine", "mine/notes"]
