"""A node's cache, and the index that spares it from listing its folder."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.prepared.cache import ShardCache


def holding(letter, limit=250, size=100, fill=None):
    fill = fill or (lambda path: path.write_text(letter * size))
    return ShardCache(limit).holding(f"{letter * 64}.piece", size, fill, Path.exists)


def use(letters, **options):
    for letter in letters:
        with holding(letter, **options):
            pass


def cached():
    return "".join(sorted(path.name[0] for path in ShardCache(0).folder.glob("*.*")))


@given(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=15), st.integers(0, 5))
def test_it_keeps_the_most_recently_used_that_fit(uses, room):
    shutil.rmtree(ShardCache(0).folder, ignore_errors=True)
    use(uses, limit=100 * room + 50)
    assert cached() == "".join(sorted(list(dict.fromkeys(reversed(uses)))[:room]))


def test_a_copy_that_is_in_use_costs_the_newer_ones_nothing():
    with holding("a"):
        use("bc")
        assert cached() == "abc"
    assert cached() == "bc"


def test_a_copy_is_not_evicted_before_its_use_is_recorded(monkeypatch):
    def after_another_worker(cache, change):
        monkeypatch.setattr(ShardCache, "_update", update)
        use("c")
        update(cache, change)

    update = ShardCache._update
    use("ab")
    with holding("a"):
        monkeypatch.setattr(ShardCache, "_update", after_another_worker)
    assert cached() == "ac"


def test_the_folder_is_not_listed_once_there_is_an_index(monkeypatch):
    use("a")
    with monkeypatch.context() as patched:
        patched.delattr(os, "scandir")
        patched.delattr(os, "listdir")
        use("bcdb")
    assert cached() == "bd"


@pytest.mark.parametrize("content", [None, b"", b"damaged" * 1000])
def test_a_lost_or_damaged_index_is_rebuilt_with_the_copies_that_are_there(content):
    use("ab")
    index = ShardCache(0).folder / "locks" / "index.sqlite"
    os.utime(ShardCache(0).folder / f"{'a' * 64}.piece", (1, 1))
    index.unlink()
    if content is not None:
        index.write_bytes(content)
    use("c")
    assert cached() == "bc"


def test_what_a_killed_worker_left_half_written_is_evicted():
    def die(path):
        path.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    use("a")
    if (child := os.fork()) == 0:
        use("b", fill=die)
    os.waitpid(child, 0)
    assert cached() == "ab"
    use("cd")
    assert cached() == "cd"
