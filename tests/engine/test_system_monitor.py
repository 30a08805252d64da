"""Finding a worker that holds the others up."""

import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.engine.monitoring import system
from raytrain.engine.monitoring.system import Reading, slow_workers
from tests.support.ranks import finish_on
from tests.support.runs import warnings


def readings(*timings):
    return [Reading(f"node-{rank}", {}, seconds, slices) for rank, (seconds, slices) in enumerate(timings)]


@pytest.mark.parametrize(
    ("timings", "expected"),
    [
        ([(2, 10), (2, 10), (6, 10)], {2: 3}),
        ([(4, 20), (2, 10)], {}),  # It has twice the slices.
        ([(2, 10), (0.5, 0)], {}),  # One is idle.
        ([(0.01, 10), (0.05, 10)], {}),  # Too little of the step to matter.
        ([(5, 10)], {}),
    ],
)
def test_a_worker_is_slow_by_its_time_for_a_slice(timings, expected):
    assert slow_workers(readings(*timings), elapsed=10) == pytest.approx(expected)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=9))
def test_a_worker_is_compared_with_the_median_of_the_others(seconds):
    ratios = {rank: own / statistics.median(seconds[:rank] + seconds[rank + 1 :]) for rank, own in enumerate(seconds)}
    expected = {rank: ratio for rank, ratio in ratios.items() if ratio > 1.5}
    assert slow_workers(readings(*((own, 1) for own in seconds)), elapsed=0) == pytest.approx(expected)


def measure_often(rank):
    system._INTERVAL_SECONDS = 0.15


def test_a_persistently_slow_worker_is_named_once(corpus):
    Path("gate").write_text("0.08")
    task = {"kind": "tests.support.toys:Slowed", "args": {"gate": "gate", "rank": 1}}
    finish_on(2, {"task": task}, "train.steps=20", "train.micro_batch_size=4", setup=measure_often)
    assert warnings().count("Worker 1 on") == 1
    assert "Worker 0" not in warnings()
