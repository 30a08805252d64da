"""Reading prepared shards, from a disk or through the node's cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import raytrain
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.manifest import Shard
from raytrain.data.prepared.split import Split, map_shard
from raytrain.storage.location import Location
from tests.support.runs import LSTM

pytestmark = pytest.mark.usefixtures("corpus")


def prepared(folder, cache_gb=1):
    summary = raytrain.prepare(LSTM, {"data.dir": folder, "data.shard_mb": 1e-4})
    return Dataset.open(Location.of(summary["dir"]), cache_gb)


def tokens(dataset):
    return dataset.splits["train"].take(np.arange(len(dataset.splits["train"])))["tokens"].tolist()


def test_shards_are_mapped_and_not_copied():
    dataset = prepared("prepared")
    path = Path(dataset.location.url, dataset.manifest.splits["train"].shards[0].file)
    mapped = map_shard(path)["tokens"]
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(mapped.tobytes()))
        file.write(b"\xff\xff")
    assert mapped[0] == 0xFF


def test_remote_shards_read_like_local_ones_through_a_cache_smaller_than_the_data(bucket):
    assert tokens(prepared(bucket, cache_gb=2000 / 2**30)) == tokens(prepared("prepared"))
    cached = list(Path(os.environ["RAYTRAIN_CACHE_DIR"]).rglob("*.arrow"))
    assert 0 < sum(path.stat().st_size for path in cached) <= 2000


def test_a_damaged_copy_in_the_cache_is_fetched_again(bucket):
    expected = tokens(prepared(bucket))
    for path in Path(os.environ["RAYTRAIN_CACHE_DIR"]).rglob("*.arrow"):
        path.write_bytes(b"damaged")
    assert tokens(prepared(bucket)) == expected


def test_a_damaged_shard_is_named(anywhere):
    dataset = prepared(anywhere)
    shard = dataset.location / dataset.manifest.splits["train"].shards[3].file
    shard.write(shard.read()[:-1] + b"x")
    with pytest.raises(raytrain.InputError, match=f"{shard.name} is missing or damaged"):
        tokens(dataset)


def test_positions_past_two_to_the_31_find_their_shard():
    def numbered(shard):
        return {"shard": np.broadcast_to(int(shard.file), shard.count)}

    split = Split(numbered, [Shard(file=str(index), count=2**30, size=0, sha256="") for index in range(5)])
    assert split.take(np.array([2**31 - 1, 2**31, 2**32 + 5]))["shard"].tolist() == [1, 2, 4]


def test_workers_share_the_cache_fetch_only_what_they_read_and_clear_what_a_killed_one_left(bucket, monkeypatch):
    download = Location.download
    fetched = []

    def recorded(location, *arguments):
        fetched.append(location)
        download(location, *arguments)

    def first_tokens(dataset):
        return dataset.splits["train"].take(np.arange(150))["tokens"].tolist()

    monkeypatch.setattr(Location, "download", recorded)
    first, second = (prepared(bucket, cache_gb=4000 / 2**30) for _ in range(2))
    cache = Path(os.environ["RAYTRAIN_CACHE_DIR"], "shards")
    cache.mkdir(parents=True)
    for name in (first.manifest.splits["train"].shards[0].sha256, "0" * 64):
        (cache / f"{name}.partial").write_bytes(bytes(3900))
    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(first_tokens, (first, second)))
    assert rows == [tokens(prepared("prepared"))[:150]] * 2
    assert len(fetched) == len(set(fetched)) == 2
    assert not list(cache.glob("*.partial"))
