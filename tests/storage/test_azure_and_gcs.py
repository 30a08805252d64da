"""Runs on Azure and on GCS, through adlfs and gcsfs. Azurite stands in for Azure, and a mock for GCS."""

import random
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import fsspec
import pytest

import raytrain
from raytrain.errors import StorageError
from raytrain.storage import retries
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from tests.support import gcs as mock
from tests.support.proxy import HANG_UP, Proxy, refusal
from tests.support.ranks import KillAfter, train_on
from tests.support.runs import LSTM, curve, train
from tests.support.servers import Azurite


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_MAX_DELAY_SECONDS", 0.01)


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    with Azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture
def azure(azurite, monkeypatch):
    """A proxy in front of the store. Its `top` is an empty container."""
    from azure.storage.blob import BlobServiceClient

    name = f"test-{uuid.uuid4().hex[:12]}"
    BlobServiceClient.from_connection_string(azurite.connection_string(azurite.url)).create_container(name)
    with Proxy(azurite.url) as proxy:
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string(proxy.url))
        proxy.top = Location(f"az://{name}")
        proxy.refusal = lambda status: refusal(status, "ServerBusy", "The server is busy.")
        yield proxy


@pytest.fixture
def gcs(monkeypatch):
    with Proxy() as server, Proxy(server.url) as proxy:
        server.rule = mock.Gcs("tests")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url)
        # Without a token, gcsfs would ask Google's metadata server for one. fsspec reads the variable on import.
        monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        proxy.top = Location("gcs://tests")
        proxy.refusal = lambda status: mock.error(status, "The server is busy.")
        yield proxy


@pytest.fixture(params=["azure", "gcs"])
def store(request):
    return request.getfixturevalue(request.param)


def test_a_killed_run_resumes_to_the_same_bits_and_is_pruned_and_set_aside(store, corpus):
    text = store.top / "text/train.txt"
    text.copy_from(Location.of("train.txt"))
    run = (store.top / "run").url
    data = {"data": {**LSTM["data"], "train": text.url}}
    settings = (f"run.dir={run}", data, "checkpoint.keep=1")
    assert train_on(1, *settings, "checkpoint.every_steps=10", setup=KillAfter(14)) == [None]
    assert raytrain.status(run).checkpoint_step == 10
    resumed = train(*settings)
    assert (resumed.attempts, resumed.weights_sha256) == (2, train().weights_sha256)
    assert curve("train/loss", run) == curve("train/loss")
    report = raytrain.verify(run)
    assert report["sound"]
    assert 10 not in [checkpoint["step"] for checkpoint in report["checkpoints"]]
    assert train(*settings, "train.steps=1", fresh=True).attempts == 1
    (earlier,) = (store.top / "run/earlier").names()
    assert raytrain.status(f"{run}/earlier/{earlier}").weights_sha256 == resumed.weights_sha256


def test_one_of_many_racing_creators_wins(store):
    for round_number in range(3):
        target = store.top / str(round_number)
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(target.create, [b"%d" % index for index in range(8)]))
        assert sum(won) == 1
        assert target.read() == b"%d" % won.index(True)


def test_files_are_listed_under_the_address_that_was_given_whatever_their_names(store):
    folder = store.top / "a"
    assert (folder.names(), folder.files(), folder.info(), (folder / "absent").read()) == ([], [], None, None)
    for name in ("é [1]*#?/x", "é [1]*#?/deep/y", "b/c.txt", "b2"):
        (folder / name).write(bytearray(name.encode()))
    assert folder.names() == ["b", "b2", "é [1]*#?"]
    assert (folder / "b").files() == (folder / "b/c.txt").files() == (folder / "*/*.txt").matches()
    assert (folder / "b").files() == [folder / "b/c.txt"]
    (folder / "é [1]*#?").move(folder / "moved")
    assert (folder / "moved/deep/y").read_range(3, 6) == b"[1]"
    for name in ("moved", "b/c.txt", "absent"):
        (folder / name).remove()
    assert folder.files() == [folder / "b2"]


def test_a_file_that_is_sent_in_parts_round_trips(store):
    """gcsfs turns to parts at 50 MiB, and Azure's client at 64."""
    content = bytearray(random.Random(0).randbytes(1021) * 66_000)
    target = store.top / "large"
    target.write(content)
    target.download(Path("copy"))
    assert Path("copy").read_bytes() == content
    target.remove()


@pytest.mark.parametrize("fault", [429, 503, HANG_UP])
def test_an_outage_that_outlasts_the_librarys_own_tries_is_waited_out(store, fault):
    faults = [HANG_UP] * 4 if fault is HANG_UP else [store.refusal(fault)] * 2
    waited = []

    def refuse(request):
        waited.append(RETRY_POLICY.is_waiting)
        return faults.pop() if faults else None

    store.rule = refuse
    assert (store.top / "claim").create(b"mine")
    assert (faults, waited[-1]) == ([], True)


@pytest.mark.parametrize(
    "action", [Location.read, Location.info, Location.names, Location.remove, lambda file: file.download(Path("copy"))]
)
def test_throttling_is_never_taken_for_a_missing_file(store, monkeypatch, action):
    (store.top / "file").write(b"x")
    store.rule = lambda request: store.refusal(429)
    monkeypatch.setattr(retries, "_MIN_TRIES", 1)
    with RETRY_POLICY.retrying_for(0.001), pytest.raises(StorageError, match="cluster.outage_seconds"):
        action(store.top / "file")


def test_a_missing_bucket_is_named(store):
    absent = Location(f"{store.top}-absent/run")
    for action in (lambda: absent.write(b"x"), lambda: absent.create(b"x")):
        with pytest.raises(StorageError, match="no such (bucket|container). Create it"):
            action()


def test_a_wrong_azure_key_is_named_at_once_and_no_key_is_shown(azure, azurite, monkeypatch):
    requests = []
    azure.rule = requests.append
    wrong = azurite.key[::-1].lstrip("=") + "="
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string(azure.url).replace(azurite.key, wrong)
    )
    with RETRY_POLICY.retrying_for(600), pytest.raises(StorageError, match="AZURE_STORAGE_ACCOUNT_KEY") as caught:
        (azure.top / "file").read()
    assert len(requests) == 1
    assert wrong not in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_google_token_that_fails_to_refresh_for_a_moment_is_waited_for(gcs, monkeypatch):
    from google.auth import credentials, exceptions

    failures = []

    class Expiring(credentials.Credentials):
        def refresh(self, request):
            if failures:
                raise failures.pop()
            self.token = "token"
            self.expiry = datetime.now(UTC).replace(tzinfo=None) + timedelta(seconds=1)

    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": Expiring()})
    (gcs.top / "file").write(b"x")
    failures += [exceptions.RefreshError("The token server is busy.")] * 3
    assert ((gcs.top / "file").read(), failures) == (b"x", [])


def test_a_move_on_azure_deletes_nothing_while_its_copy_is_pending(azure):
    (azure.top / "old/file").write(b"x")
    pending = [("x-ms-copy-status", "pending")] * 2
    pending_at_deletion = []

    def copy_slowly(request):
        if request.command == "DELETE":
            pending_at_deletion.append(len(pending))
        if request.command == "HEAD" and "/new/" in request.path and pending:
            status, body, *headers = request.forward()
            return status, body, *(each for each in headers if each[0] != "x-ms-copy-status"), pending.pop()
        return None

    azure.rule = copy_slowly
    (azure.top / "old").move(azure.top / "new")
    assert pending_at_deletion == [0]


def test_an_account_in_an_azure_address_is_refused_rather_than_ignored(azure):
    with pytest.raises(raytrain.InputError, match="az://CONTAINER/PATH.*AZURE_STORAGE_ACCOUNT_NAME"):
        Location(f"abfss://{azure.top.name}@other.dfs.core.windows.net/file").write(b"x")
    assert azure.top.names() == []


@pytest.mark.parametrize(("kind", "package"), [("azure", "adlfs"), ("gcs", "gcsfs")])
def test_a_missing_library_is_named_with_the_command_that_installs_it(request, monkeypatch, kind, package):
    top = request.getfixturevalue(kind).top
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"raytrain.storage.{kind}", raising=False)
    with pytest.raises(raytrain.InputError, match=f"Run: pip install '{package}"):
        (top / "run.json").read()
