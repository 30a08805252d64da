"""How many workers a run takes on given nodes, and what it says of the rest."""

import functools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raytrain
from raytrain.config.loading import load_config, shipped_configs
from raytrain.launch.on_ray.allocation import Allocation
from raytrain.launch.slices import Slices
from tests.support.finetuning import files_for


def node(gpus, cpus=16, **resources):
    return {"GPU": gpus, "CPU": cpus, **resources}


def allocate(nodes, *overrides, config="ptb-small", recorded=None):
    settings = load_config(config, overrides)
    return Allocation.on_cluster(settings.cluster, functools.partial(Slices.of, settings, recorded=recorded), nodes)


TWO_SLICES = "Using 2 workers, one for each slice: a batch of 20 makes 2 slices of 10."
FINER = "train.micro_batch_size=3 has work for 7 workers, and trains other weights."
WIDE = ["train.batch_size=320"]
H100 = {"accelerator_type:H100": 1}


@pytest.mark.parametrize(
    ("nodes", "overrides", "workers", "said"),
    [
        ([node(8)], WIDE, 8, "Using 8 workers, one for each GPU of the cluster."),
        ([node(8), node(3), node(0)], WIDE, 11, "Using 11 workers, one for each GPU of the cluster."),
        ([node(0, cpus=4)], WIDE, 4, "Using 4 workers, one for each CPU of the cluster."),
        ([node(2)], [*WIDE, "cluster.gpus_per_worker=0.5"], 4, "Using 4 workers, as many as the cluster has room for."),
        ([node(8)], [], 2, f"{TWO_SLICES} 6 of 8 GPUs stay idle. {FINER}"),
        ([node(8)], ["cluster.workers=32"], 2, f"{TWO_SLICES} 6 of 8 GPUs stay idle. {FINER}"),
        ([node(8)], [*WIDE, "cluster.workers=2"], 2, "6 of 8 GPUs stay idle. cluster.workers=auto would take 8."),
        (
            [node(8)],
            ["cluster.workers=2"],
            2,
            f"6 of 8 GPUs stay idle. {FINER} cluster.workers=auto would then take them.",
        ),
        ([node(2)], ["cluster.workers=2"], 2, None),
        ([node(0)], ["cluster.workers=2"], 2, None),
    ],
)
def test_the_workers_and_the_reason(nodes, overrides, workers, said):
    allocation = allocate(nodes, *overrides)
    assert (allocation.workers, allocation.explanation()) == (workers, said)


@pytest.mark.parametrize(
    ("nodes", "overrides", "ending"),
    [
        (
            [node(8, cpus=2)],
            WIDE,
            "6 of 8 GPUs stay idle. Some GPUs' nodes have no CPU left: lower cluster.cpus_per_worker.",
        ),
        ([node(8, **H100), node(1)], [*WIDE, "cluster.accelerator_type=H100"], "unset cluster.accelerator_type."),
        (
            [node(8, nvme=2)],
            [*WIDE, "cluster.resources={nvme: 1}"],
            "lack nvme: lower it in cluster.resources, or remove it.",
        ),
        ([node(8)], ["train.micro_batch_size=3"], "train.batch_size=24 has work for 8 workers, in a new run."),
        (
            [node(8, cpus=2)],
            ["cluster.gpus_per_worker=0"],
            "8 of 8 GPUs stay idle. cluster.gpus_per_worker=1 would train there.",
        ),
    ],
)
def test_the_setting_that_keeps_gpus_idle_is_named(nodes, overrides, ending):
    assert allocate(nodes, *overrides).explanation().endswith(ending)


def test_gpus_that_other_jobs_hold_are_not_called_idle():
    assert "2 of 8 GPUs stay idle" in allocate([node(8)]).explanation(gpus_in_use=4)
    assert "Other jobs hold 4 of the 8 GPUs" in allocate([node(8)], *WIDE).explanation(gpus_in_use=4)


def test_auto_cuts_the_batch_for_the_devices_only_where_nothing_fixes_the_slice_size():
    unset = ["train.micro_batch_size=null"]
    assert allocate([node(4)], *unset).slices.size == 5
    assert allocate([node(4)], *unset, recorded=10).slices.size == 10
    assert allocate([node(4)]).slices.size == 10


@given(
    st.lists(st.integers(1, 8), min_size=1, max_size=4),
    st.integers(1, 64),
    st.none() | st.integers(1, 64),
    st.sampled_from(["auto", 1, 3, 32, [2, 40]]),
)
def test_no_more_gpus_are_asked_for_than_there_are_slices(gpus, batch, size, workers):
    settings = {"train.batch_size": batch, "train.micro_batch_size": size, "cluster.workers": workers}
    allocation = allocate([node(count) for count in gpus], settings)
    slices = len(range(0, batch, allocation.slices.size))
    assert 1 <= allocation.resources.min_workers <= allocation.resources.max_workers <= slices
    if workers == "auto":
        assert allocation.workers == min(sum(gpus), slices)


@given(st.integers(1, 8), st.integers(5, 100), st.integers(1, 20))
def test_fractions_are_refused_just_where_they_add_up_and_do_not_pack(gpus, percent, workers):
    free = [100] * gpus
    for _ in range(workers):
        free[free.index(max(free))] -= percent
    settings = {"cluster.workers": workers, "cluster.gpus_per_worker": percent / 100, "train.micro_batch_size": 1}
    allocation = allocate([node(gpus, cpus=64)], settings)
    if min(free) < 0 <= sum(free):
        with pytest.raises(raytrain.InputError, match="cannot span two GPUs") as caught:
            allocation.require_fractions_to_fit(may_grow=True)
        advised = float(str(caught.value).rpartition("=")[2].rstrip("."))
        assert gpus * math.floor(1 / advised + 1e-9) >= workers
    else:
        allocation.require_fractions_to_fit(may_grow=True)


def test_fractions_wait_for_a_node_only_where_an_autoscaler_would_add_one():
    allocation = allocate([node(1), node(1)], *WIDE, "cluster.workers=3", "cluster.gpus_per_worker=0.6")
    allocation.require_fractions_to_fit(may_grow=True)
    with pytest.raises(raytrain.InputError, match="cluster.gpus_per_worker=0.5"):
        allocation.require_fractions_to_fit(may_grow=False)


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_takes_every_device_with_a_slice_size_of_its_own(name):
    config = load_config(name, [files_for(name)])
    assert config.cluster.workers == (8 if name == "llama-1b" else "auto")
    assert config.train.micro_batch_size
