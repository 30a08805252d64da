"""Which rows and tokens each batch and each evaluation lane gets."""

from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.batches.base import LaneSizes, Position
from raytrain.data.batches.mixing import MixedStreams, MixedWindows
from raytrain.data.batches.rows import ShuffledRows, row_lanes
from raytrain.data.batches.shuffle import GROUP_BLOCKS, Shuffle
from raytrain.data.batches.tokens import (
    ParallelStreams,
    ShuffledWindows,
    VariableStreams,
    WindowOrder,
    stream_lanes,
    window_lanes,
)
from raytrain.data.prepared.manifest import Shard
from raytrain.data.prepared.split import Split

END = -1
small = st.integers(1, 7)


class Rows:
    """Stands in for a split, with its rows in memory."""

    def __init__(self, tokens):
        self.tokens = np.asarray(tokens)

    def spans(self, starts, length):
        return self.take((starts[:, None] + np.arange(length)) % len(self))

    def __len__(self):
        return len(self.tokens)

    def take(self, indices):
        assert indices.min() >= 0
        return {"tokens": self.tokens[indices]}


def epoch_of(batches, epoch, column):
    positions = [Position(epoch, index) for index in range(batches.per_epoch)]
    return np.concatenate([batches.read(position, 0, batches.size(position))[column] for position in positions])


def test_streams_match_the_example_in_tensorflows_reader():
    batches = ParallelStreams(Rows([4, 3, 2, 1, 0, 5, 6, 1, 1, 1, 1, 0, 3, 4, 1]), 3, 2)
    assert epoch_of(batches, 0, "inputs").tolist() == [[4, 3], [5, 6], [1, 0], [2, 1], [1, 1], [3, 4]]
    assert epoch_of(batches, 0, "targets").tolist() == [[3, 2], [6, 1], [0, 3], [1, 0], [1, 1], [4, 1]]
    assert ParallelStreams(Rows(np.zeros(929_589)), 20, 20).per_epoch == 2323


@given(st.integers(60, 400), small, small, st.integers(0, 3))
def test_shuffled_windows_never_repeat_a_target_within_an_epoch(length, batch_size, window, epoch):
    batches = ShuffledWindows(Rows(range(length)), batch_size, window, seed=1)
    targets = epoch_of(batches, epoch, "targets")
    assert (targets == (epoch_of(batches, epoch, "inputs") + 1) % length).all()
    assert len(set(targets.flat)) == targets.size >= length - batch_size * window


@given(st.integers(1, 60), small)
def test_every_row_trains_once_an_epoch(count, batch_size):
    assert sorted(epoch_of(ShuffledRows(Rows(range(count)), batch_size, 0), 2, "tokens")) == list(range(count))


@given(st.integers(1, 500), small, st.data())
def test_any_range_of_an_epoch_is_found_directly(count, block, data):
    whole = Shuffle(count, block, 3).rows(1, 0, count)
    assert sorted(whole) == list(range(count))
    start = data.draw(st.integers(0, count - 1))
    stop = data.draw(st.integers(start + 1, count))
    assert Shuffle(count, block, 3).rows(1, start, stop).tolist() == whole[start:stop].tolist()


def test_the_order_depends_on_the_seed_and_the_epoch_and_never_changes():
    assert len({tuple(Shuffle(50, 4, seed).rows(epoch, 0, 50)) for seed in range(3) for epoch in range(3)}) == 9
    # Runs in progress depend on these values. A new order needs a new ORDER_VERSION.
    assert Shuffle(1000, 8, 0).rows(0, 0, 6).tolist() == [823, 625, 717, 390, 806, 386]


def test_a_range_of_a_huge_epoch_stays_within_few_blocks():
    rows = Shuffle(2**33, 2**16, 0).rows(0, 2**32, 2**32 + 1000)
    assert len(set(rows)) == 1000
    assert len(set(rows >> 16)) == GROUP_BLOCKS


@pytest.mark.parametrize("cut", [stream_lanes, window_lanes])
@given(length=st.integers(1, 200), batch_size=small, slice_size=small, window=small)
def test_evaluation_scores_every_token_once_without_padding(cut, length, batch_size, slice_size, window):
    lanes = cut(Rows(range(length)), LaneSizes(batch_size, slice_size), window, END)
    slices = [columns for lane in range(lanes.count) for columns in lanes.read(lane)]
    assert sorted(target for columns in slices for target in columns["targets"].flat) == list(range(length))
    assert all((columns["inputs"] == columns["targets"] - 1).all() for columns in slices)
    assert all(columns["inputs"].shape[0] <= slice_size and columns["inputs"].shape[1] <= window for columns in slices)


def test_a_limit_on_batches_holds_for_every_kind_of_lane():
    rows = Rows(range(1000))
    sizes = LaneSizes(4, 3, max_batches=2)
    for lanes, column, expected in (
        (stream_lanes(rows, sizes, 5, END), "targets", 40),
        (window_lanes(rows, sizes, 5, END), "targets", 40),
        (row_lanes(rows, sizes), "tokens", 8),
    ):
        assert sum(columns[column].size for lane in range(lanes.count) for columns in lanes.read(lane)) == expected


@given(st.integers(1, 900), small, small, st.data())
def test_an_order_in_sections_is_a_permutation_whose_ranges_are_found_directly(count, block, section_blocks, data):
    whole = Shuffle(count, block, 3, section_blocks).rows(1, 0, count)
    assert sorted(whole) == list(range(count))
    start = data.draw(st.integers(0, count - 1))
    stop = data.draw(st.integers(start + 1, count))
    assert Shuffle(count, block, 3, section_blocks).rows(1, start, stop).tolist() == whole[start:stop].tolist()


def test_a_cache_of_a_tenth_of_a_large_corpus_fetches_it_about_once_an_epoch():
    shard_tokens = 1 << 22
    shards = 2000
    order = WindowOrder(shard_tokens * shards, 1 << 14, 0)
    cache = OrderedDict()
    fetched = 0
    for index in (order.starts(1, 0, order.count) // shard_tokens).tolist():
        if cache.pop(index, None) is None:
            fetched += 1
        cache[index] = True
        if len(cache) > shards // 10:
            cache.popitem(last=False)
    assert shards <= fetched < 1.1 * shards


def test_variable_windows_follow_the_recipe_and_each_other():
    batches = VariableStreams(Rows(range(400_000)), 2, 70, seed=0)
    rows = [batches.read(Position(0, index), 0, 1)["inputs"][0] for index in range(batches.per_epoch)]
    lengths = np.array(list(map(len, rows)))
    assert np.concatenate(rows).tolist() == list(range(lengths.sum()))
    assert lengths.sum() == pytest.approx(200_000, rel=0.01)
    assert lengths.max() == 80
    assert (lengths < 52).mean() == pytest.approx(0.05, abs=0.012)
    assert (lengths[lengths >= 52].mean(), lengths[lengths >= 52].std()) == pytest.approx((69.5, 5), abs=0.3)
    assert batches.rate_factor(Position(0, 5)) == lengths[5] / 70
    assert [batches.offset_and_window(Position(1, index))[1] for index in range(20)] != lengths[:20].tolist()


def test_a_mix_has_its_shares_and_goes_through_each_corpus_in_passes():
    texts = [Rows(range(4001)), Rows(range(10_000, 10_041))]
    batches = MixedWindows(texts, [3, 1], 8, 4, seed=0)
    firsts = np.concatenate([batches.read(Position(0, index), 0, 8)["inputs"][:, 0] for index in range(100)])
    large = firsts[firsts < 10_000]
    little = firsts[firsts >= 10_000]
    assert (len(large), len(set(large)), len(little)) == (600, 600, 200)
    assert all(len(set(one_pass)) == 10 for one_pass in little.reshape(20, 10))
    assert batches.read(Position(0, 7), 3, 6)["inputs"][:, 0].tolist() == firsts[59:62].tolist()
    streams = MixedStreams(ParallelStreams(Rows(range(4042)), 8, 4), texts, [3, 1])
    first, second = (streams.read(Position(0, index), 0, 8) for index in (0, 1))
    assert (first["inputs"][:, 0] >= 10_000).tolist() == [False] * 6 + [True] * 2
    assert (first["targets"][:, -1] == second["inputs"][:, 0]).all()


@given(st.lists(small, min_size=1, max_size=5), st.integers(1, 30), st.data())
def test_stretches_cross_shards_and_go_round(counts, length, data):
    starts = np.cumsum([0, *counts])
    shards = [
        Shard(file=str(start), count=count, size=0, sha256="") for start, count in zip(starts, counts, strict=False)
    ]
    split = Split(lambda shard: {"tokens": int(shard.file) + np.arange(shard.count)}, shards, keep_open=1)
    firsts = np.array(data.draw(st.lists(st.integers(0, len(split) - 1), min_size=1, max_size=3)))
    expected = (firsts[:, None] + np.arange(length)) % len(split)
    assert split.spans(firsts, length)["tokens"].tolist() == expected.tolist()
