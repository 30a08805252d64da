"""Datasets at hf:// addresses, from a mock of the hub that the `datasets` library also accepts."""

import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

import raytrain
from raytrain.storage import filesystems
from tests.support.proxy import Proxy
from tests.support.runs import LSTM, refusal, train, write_corpus
from tests.support.shards import SHARDS, number_of, samples_of, write_parquet, write_tars

ADDRESS = "hf://datasets/someone/things"
CARD = {
    "configs": [
        {
            "config_name": "default",
            "data_files": [
                {"split": "train", "path": "data/train-*"},
                {"split": "validation", "path": ["data/valid-0.parquet"]},
            ],
        },
        {"config_name": "small", "data_files": [{"split": "train_sft", "path": "data/train-2.parquet"}]},
    ]
}
ON_THE_HUB = {"data": {"kind": "parquet", "train": ADDRESS, "valid": ADDRESS}}


class Hub:
    """One repository, with its commits."""

    def __init__(self):
        self.commits = {}
        self.head = None
        self.ranges = []
        self.faults = []

    def commit(self, folder, card=None, prefix=""):
        files = {prefix + path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        readme = f"---\n{json.dumps(card or {})}\n---\nCommit {len(self.commits)} of unheardof things."
        self.head = f"{len(self.commits):040x}"
        self.commits[self.head] = card, {"README.md": readme.encode(), ".gitattributes": b"*.tar lfs", **files}

    def __call__(self, request):
        url = urlsplit(request.path)
        found = re.fullmatch(r"(?:/api)?/datasets/someone/things(?:/([\w-]+)/([^/]+)/?(.*))?", url.path)
        if not found:
            return 401, b"", ("X-Error-Code", "RepoNotFound")
        verb, revision, path = found[1], found[2] or "main", unquote(found[3] or "")
        sha = self.head if revision == "main" else revision
        if sha not in self.commits:
            return 404, b"", ("X-Error-Code", "RevisionNotFound")
        card, files = self.commits[sha]
        if verb == "resolve":
            return self.content(request, files.get(path), sha)
        if verb == "tree":
            return self.listing(files, path, parse_qs(url.query).get("recursive", [""])[0].lower() == "true")
        if verb == "paths-info":
            wanted = parse_qs(request.body.decode())["paths"]
            return 200, json.dumps([each for each in entries(files) if each["path"] in wanted]).encode()
        siblings = [{"rfilename": name} for name in files]
        return 200, json.dumps({"id": "someone/things", "sha": sha, "cardData": card, "siblings": siblings}).encode()

    def listing(self, files, folder, is_recursive):
        prefix = f"{folder}/" if folder else ""
        below = [each for each in entries(files) if each["path"].startswith(prefix)]
        if not below:
            return 404, b"", ("X-Error-Code", "EntryNotFound")
        return 200, json.dumps(
            [each for each in below if is_recursive or "/" not in each["path"][len(prefix) :]]
        ).encode()

    def content(self, request, content, sha):
        if content is None:
            return 404, b"", ("X-Error-Code", "EntryNotFound")
        headers = ("X-Repo-Commit", sha), ("ETag", hashlib.sha1(content).hexdigest()), ("Content-Length", len(content))
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
            return 200, content, *headers
        self.ranges.append(request.path)
        return self.faults.pop() if self.faults else (206, content[int(asked[1]) : int(asked[2]) + 1], *headers)


def entries(files):
    folders = {name.rpartition("/")[0] for name in files} - {""}
    return [{"type": "directory", "path": name, "oid": "0"} for name in folders] + [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]


@pytest.fixture
def hub(monkeypatch):
    with Proxy() as server:
        server.rule = Hub()
        server.rule.url = server.url
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        filesystems._filesystem.cache_clear()
        yield server.rule
        filesystems._filesystem.cache_clear()


@pytest.fixture
def things(hub):
    write_parquet()
    hub.commit("shards", CARD, "data/")
    return hub


@pytest.mark.usefixtures("cold_start")
def test_a_cards_splits_and_configs_have_the_rows_that_datasets_reads(things, workspace):
    script = """import datasets, json
choices = [(None, "train"), (None, "validation"), ("small", "train_sft")]
streams = [datasets.load_dataset("someone/things", name, split=split, streaming=True) for name, split in choices]
print(json.dumps([[row["number"] for row in stream] for stream in streams]))"""
    variables = {**os.environ, "HF_ENDPOINT": things.url, "HF_HOME": str(workspace / "hf")}
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    small = {"data": {"kind": "parquet", "train": "hf://someone/things#config=small&split=train_sft"}}
    found = samples_of(ON_THE_HUB), samples_of(ON_THE_HUB, split="valid"), samples_of(small)
    assert [list(map(number_of, samples)) for samples in found] == json.loads(result.stdout)


def test_a_run_has_the_bits_of_one_on_local_files_and_outlasts_throttling(things):
    local = train({"data": {"kind": "parquet", "train": "shards", "valid": "shards"}}, "run.dir=local", config=SHARDS)
    things.faults += [(429, b""), (0, b"")]
    assert train(ON_THE_HUB, config=SHARDS).weights_sha256 == local.weights_sha256
    assert not things.faults


def test_a_new_commit_is_counted_only_where_it_differs_and_a_changed_shard_is_refused(things):
    settings = ON_THE_HUB, "data.workers=1"
    train(*settings, "train.steps=7", config=SHARDS)
    first = things.head
    things.commit("shards", CARD, "data/")
    things.ranges.clear()
    train(*settings, "train.steps=8", config=SHARDS)
    assert things.ranges == []
    Path("shards/train-1.parquet").write_bytes(Path("shards/train-0.parquet").read_bytes())
    things.commit("shards", CARD, "data/")
    with pytest.raises(raytrain.InputError, match="train-1.parquet has changed.*NAME@COMMIT"):
        train(*settings, config=SHARDS)
    pinned = {"data.train": f"{ADDRESS}@{first}", "data.valid": f"{ADDRESS}@{first}"}
    assert train(*settings, pinned, config=SHARDS).step == 14


def test_tar_shards_are_named_by_braces_or_found_by_their_split(hub):
    write_tars()
    hub.commit("shards")
    for address in (f"{ADDRESS}/train-{{0..2}}.tar", f"{ADDRESS}/train-*", ADDRESS):
        assert list(map(number_of, samples_of({"data.train": address}))) == list(range(63))


def test_text_from_the_hub_is_prepared_as_from_a_disk_and_without_the_readme(hub):
    Path("text").mkdir()
    write_corpus("text")
    hub.commit("text")
    local = raytrain.prepare(LSTM, {"data": {"train": "text", "valid": "text"}})
    assert raytrain.prepare(LSTM, {"data": {"train": ADDRESS, "valid": ADDRESS}}) == local


@pytest.mark.usefixtures("things")
@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/someone/absent", "needs HF_TOKEN"),
        (f"{ADDRESS}@absent", "Revision Not Found|404"),
        (f"{ADDRESS}/absent", "finds no file"),
        (f"{ADDRESS}#config=smal", "Did you mean small"),
        (f"{ADDRESS}#config=small", "whose splits are train_sft. Choose one with #split="),
        ("hf://datasets/things", "Write hf://datasets/OWNER/NAME"),
    ],
)
def test_a_mistake_is_explained(address, message):
    found = refusal({"data": {"kind": "parquet", "train": address}}, config=SHARDS)
    assert re.search(message, found), found
