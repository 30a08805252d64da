import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.batches import LaneSizes, Position
from raytrain.data.row_batches import ShuffledRows, row_lanes
from raytrain.data.shuffle import GROUP_BLOCKS, Shuffle
from raytrain.data.token_batches import ParallelStreams, ShuffledWindows, stream_lanes, window_lanes

END = -1
small = st.integers(1, 7)


class Rows:
    def __init__(self, tokens):
        self.tokens = np.asarray(tokens)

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
def test_any_stretch_of_an_epoch_is_found_directly(count, block, data):
    whole = Shuffle(count, block, 3).rows(1, 0, count)
    assert sorted(whole) == list(range(count))
    start = data.draw(st.integers(0, count - 1))
    stop = data.draw(st.integers(start + 1, count))
    assert Shuffle(count, block, 3).rows(1, start, stop).tolist() == whole[start:stop].tolist()


def test_the_order_depends_on_the_seed_and_the_epoch_and_never_changes():
    assert len({tuple(Shuffle(50, 4, seed).rows(epoch, 0, 50)) for seed in range(3) for epoch in range(3)}) == 9
    # Runs in progress depend on these values. A new order needs a new ORDER_VERSION.
    assert Shuffle(1000, 8, 0).rows(0, 0, 6).tolist() == [823, 625, 717, 390, 806, 386]


def test_a_stretch_of_a_huge_epoch_stays_within_few_blocks():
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
    rows, sizes = Rows(range(1000)), LaneSizes(4, 3, max_batches=2)
    for lanes, column, expected in (
        (stream_lanes(rows, sizes, 5, END), "targets", 40),
        (window_lanes(rows, sizes, 5, END), "targets", 40),
        (row_lanes(rows, sizes), "tokens", 8),
    ):
        assert sum(columns[column].size for lane in range(lanes.count) for columns in lanes.read(lane)) == expected
