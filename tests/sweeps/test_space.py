"""What a sweep's command means, and which trials it draws. Nothing trains here."""

import itertools
import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raytrain
from raytrain.config.loading import load_config
from raytrain.config.space import Range, load_sweep
from raytrain.launch.remote.job_bundle import settings_text
from raytrain.runs.summary import Score
from raytrain.runs.sweeps import Result
from raytrain.sweeps.room import Room
from raytrain.sweeps.sampling import waves
from tests.support.runs import LSTM, snapshot

RANGES = ["optimizer.lr=loguniform(1e-4,1)", "model.hidden=randint(4,40)", "model.kind=[lstm,gru]"]


def drawn(*overrides, trials=None):
    """Scores each trial by its distance from a rate of 0.01."""
    trials = [] if trials is None else trials
    for wave in waves(load_sweep(LSTM, overrides), trials):
        for trial in wave:
            value = abs(math.log10(trial.settings["optimizer.lr"]) + 2)
            trial.results = [Result(step=1, score=Score(metric="loss", mode="min", value=value, step=1))]
    return trials


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.rl=[1,2]"], "optimizer.rl is not a setting"),
        (["optimizer.learning_rate=uniform(1,2)"], "Did you mean optimizer.lr?"),
        (["optimizer.lr=[]"], "has no choices"),
        (["optimizer.lr=[1,1]"], "has 1 twice"),
        (["optimizer.lr=[0.1,fast]"], "not 'fast'"),
        (["optimizer.lr=loguniform(1e-2,1e-4)"], "empty range"),
        (["optimizer.lr=uniform(1,1)"], "empty range"),
        (["optimizer.lr=loguniform(0,1)"], "numbers above 0"),
        (["optimizer.lr=uniform(1,nan)"], "with two numbers"),
        (["optimizer.lr=logunifrom(1,2)"], "Did you mean loguniform?"),
        (["model.dropout=uniform(0,2)"], "model.dropout should be less than 1"),
        (["model.hidden=uniform(8,16)"], "model.hidden should be an integer"),
        (["model.hidden=randint(1.5,4)"], "takes whole numbers"),
        (["log.every_steps=randint(1,4)"], "changes no model"),
        (["optimizer.lr=0.1"], "varies nothing"),
        (["optimizer.lr=uniform(1,2)", "sweep.sampler=grid"], "takes only lists"),
        (["optimizer.lr=[1,2]", "sweep.trails=2"], "Did you mean sweep.trials?"),
        (["optimizer.lr=[1,2]", "sweep.trials=0"], "sweep.trials should be greater"),
        (["optimizer.lr=[1,2]", "sweep.rungs=0.5"], "without sweep.stop_early"),
        (["optimizer.lr=[1,2]", "run.dir=lr-{optimizer.lr}"], "names a key that the sweep varies"),
        (["optimizer.lr=[1,2]", "data.valid=null", "data.valid_fraction=0"], "on validation data"),
        (["data.train=[train.txt,absent.txt]"], "finds no file at absent.txt"),
        ([f"{key}={list(range(1, 41))}" for key in ("run.seed", "model.hidden")], "1,600 points"),
    ],
)
@pytest.mark.usefixtures("corpus")
def test_a_mistake_is_refused_before_any_trial(overrides, message):
    before = snapshot()
    with pytest.raises(raytrain.InputError) as caught:
        raytrain.sweep(LSTM, *overrides)
    assert message in str(caught.value)
    assert {path for path in snapshot() if path.parts[0] != "prepared"} == before.keys()


def test_other_commands_point_to_the_sweep():
    with pytest.raises(raytrain.InputError, match="To try each, use `raytrain sweep`"):
        load_config(LSTM, ["optimizer.lr=[0.1,0.2]"])
    with pytest.raises(raytrain.InputError, match="sweep is for `raytrain sweep`"):
        load_config(LSTM, ["sweep.trials=2"])
    assert load_config({**LSTM, "sweep": {"trials": 2}}).values() == load_config(LSTM).values()


def test_a_trial_has_the_config_that_train_would_load_also_from_a_jobs_file():
    Path("job.yaml").write_text(json.dumps({**LSTM, "sweep": {"over": {"optimizer.kind": ["sgd", "adamw"]}}}))
    shared = ["data.valid=other.txt", "cluster.workers=[1,2]", "tracking.name=1.10"]
    sweep = load_sweep("job.yaml", ["data.train=[a.txt,b.txt]", "data.weights=[[2]]", *shared])
    Path("sent.yaml").write_text(settings_text(sweep))
    for kind, file in itertools.product(("sgd", "adamw"), ("a.txt", "b.txt")):
        alone = load_config("job.yaml", [f"optimizer.kind={kind}", f"data.train={file}", "data.weights=[2]", *shared])
        for each in (sweep, load_sweep("sent.yaml")):
            assert each.config_for({"optimizer.kind": kind, "data.train": file}).values() == alone.values()


def test_a_grid_has_every_point_once_and_a_part_of_it_grows_without_changing():
    grid = ["optimizer.lr=[0.1,0.2,0.3]", "run.seed=[0,1]"]
    points = [tuple(trial.settings.values()) for trial in drawn(*grid)]
    assert points == list(itertools.product((0.1, 0.2, 0.3), (0, 1)))
    few, more = ([tuple(trial.settings.values()) for trial in drawn(*grid, f"sweep.trials={n}")] for n in (3, 5))
    assert (more[:3], len(set(more))) == (few, 5)


@pytest.mark.parametrize("sampler", ["random", "qmc", "tpe", "gp"])
def test_a_sampler_draws_the_same_trials_again_and_from_any_record(sampler):
    settings = [*RANGES, f"sweep.sampler={sampler}", "sweep.trials=7", "sweep.wave=3"]
    trials = drawn(*settings)
    assert drawn(*settings, trials=[trial.model_copy() for trial in trials[:3]]) == trials
    assert drawn(*settings, "sweep.seed=1") != trials
    assert all(
        1e-4 <= trial.settings["optimizer.lr"] <= 1 and 4 <= trial.settings["model.hidden"] <= 40 for trial in trials
    )


def test_tpe_learns_from_the_earlier_waves():
    def later_scores(sampler):
        trials = drawn(RANGES[0], "sweep.trials=48", f"sweep.sampler={sampler}")
        return sum(trial.results[0].score.value for trial in trials[16:])

    assert later_scores("tpe") < 0.7 * later_scores("qmc")


@given(st.floats(1e-9, 1e6), st.floats(1e-6, 1e3), st.floats(0, 1), st.sampled_from(["uniform", "loguniform"]))
def test_rounding_stays_in_the_range_and_near_the_draw(low, relative_width, place, kind):
    span = Range(kind, low, low * (1 + relative_width))
    value = span.low + place * (span.high - span.low)
    assert span.low <= span.rounded(value) <= span.high
    assert abs(span.rounded(value) - value) <= 1e-3 * (span.high - span.low)


def test_trials_on_one_machine_get_gpus_of_their_own(monkeypatch):
    monkeypatch.setattr("raytrain.sweeps.room.usable_gpus", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")

    def shares(*overrides, asked, trials):
        room = Room.find(load_config(LSTM, ["cluster.launcher=ray", "cluster.gpus_per_worker=null", *overrides]))
        slots = room.slots(asked, trials)
        devices = [room.variables(slot, slots)["CUDA_VISIBLE_DEVICES"] for slot in range(slots)]
        return devices, room.cluster_settings(slots, may_grow=True)["workers"]

    assert shares(asked=9, trials=12) == (["4", "5", "6", "7"], 1)
    assert shares("cluster.workers=2", asked=9, trials=12) == (["4,5", "6,7"], 2)
    assert shares("cluster.workers=auto", asked=9, trials=2) == (["4,5", "6,7"], [1, 2])
    assert shares("cluster.gpus_per_worker=0.5", asked=8, trials=12) == (list("44556677"), 1)
