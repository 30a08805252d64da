"""Pruning and eviction delete only what raytrain wrote."""

from pathlib import Path

from raytrain.data.prepared.cache import ShardCache
from raytrain.storage.disk import cache_folder
from tests.support.runs import snapshot, train


def test_eviction_spares_a_users_files_in_the_cache_folder():
    folder = cache_folder() / "shards"
    folder.mkdir(parents=True)
    (folder / "train-00000.arrow").write_bytes(b"mine")
    with ShardCache(0).holding(f"{'0' * 64}.arrow", 4, lambda path: path.write_bytes(b"rows"), Path.exists) as copy:
        assert copy.read_bytes() == b"rows"
    assert sorted(path.name for path in folder.iterdir()) == ["locks", "train-00000.arrow"]


def test_pruning_spares_a_users_file_in_a_checkpoint_and_a_checkpoint_that_is_linked(corpus):
    settings = ["checkpoint.every_steps=1", "checkpoint.keep=2", "eval.every_steps=1"]
    train(*settings, "train.steps=2")
    annotated, linked = sorted(Path("run/checkpoints").iterdir())
    (annotated / "notes.txt").write_text("mine")
    linked.rename("archive")
    linked.symlink_to("../../archive")
    archive = snapshot("archive")
    train(*settings, "train.steps=6")
    assert [path.name for path in annotated.iterdir()] == ["notes.txt"]
    assert snapshot("archive") == archive
