"""The built-in schedules against torch's, and against values worked out by hand."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from raytrain.config.importing import resolve
from raytrain.config.schedules import ScheduleSettings
from raytrain.optim.schedules import Span


def schedule(run_steps=20, **values):
    settings = ScheduleSettings.model_validate(values)
    return resolve(settings.target)(settings, Span(run_steps, 4))


def torch_rates(make, count, observed=None):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = make(optimizer)
    rates = []
    for index in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if observed:
            scheduler.step(observed[index])
        else:
            scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("values", "make"),
    [
        ({"kind": "cosine", "final_factor": 0.1}, lambda opt: lr_scheduler.CosineAnnealingLR(opt, 20, 0.1)),
        ({"kind": "linear", "final_factor": 0.1}, lambda opt: lr_scheduler.LinearLR(opt, 1, 0.1, 20)),
        ({"kind": "milestones", "at_steps": [5, 12]}, lambda opt: lr_scheduler.MultiStepLR(opt, [5, 12])),
        ({"kind": "milestones", "at_fractions": [0.5, 0.75]}, lambda opt: lr_scheduler.MultiStepLR(opt, [10, 15])),
        (
            {"kind": "one_cycle", "peak_fraction": 0.3},
            lambda opt: lr_scheduler.OneCycleLR(opt, 1, total_steps=20, cycle_momentum=False),
        ),
        ({"kind": "constant", "warmup_steps": 5}, lambda opt: lr_scheduler.LinearLR(opt, 0.2, 1, 4)),
    ],
)
def test_rates_match_torchs_schedulers(values, make):
    ours = schedule(**values)
    assert [ours.factor(step, 0) for step in range(20)] == pytest.approx(torch_rates(make, 20))


def test_a_decay_starts_after_the_warm_up_and_holds_its_last_rate():
    ours = schedule(kind="cosine", warmup_steps=4, steps=12, final_factor=0.2)
    assert [ours.factor(step, 0) for step in (0, 3, 4, 8, 12, 50)] == pytest.approx([0.25, 1, 1, 0.6, 0.2, 0.2])


def test_stable_then_decay_falls_only_at_the_end():
    ours = schedule(kind="stable_decay", decay_fraction=0.2)
    assert [ours.factor(step, 0) for step in (0, 16, 17, 19, 20)] == pytest.approx([1, 1, 0.75, 0.25, 0])


def test_a_triangle_peaks_at_its_fraction_and_ends_at_zero():
    ours = schedule(kind="triangular", peak_fraction=0.4)
    assert [ours.factor(step, 0) for step in range(20)] == pytest.approx(np.interp(range(1, 21), [0, 8, 20], [0, 1, 0]))


def test_zarembas_rate_halves_from_the_fifth_epoch():
    ours = schedule(kind="epoch_decay", factor=0.5, after_epochs=4)
    assert [ours.factor(0, epoch) for epoch in range(7)] == [1, 1, 1, 1, 0.5, 0.25, 0.125]


@pytest.mark.parametrize("patience", [0, 2])
def test_plateau_matches_torchs(patience):
    scores = [5, 4, 4.5, 4.2, 4.1, 3, 3.5, 3.5, 3.5, 3.5, 2]
    ours = schedule(kind="plateau", factor=0.5, patience=patience)
    rates = []
    for index, score in enumerate(scores):
        rates.append(ours.factor(index, 0))
        ours.observe(score < min(scores[:index], default=99))
    expected = torch_rates(lambda opt: lr_scheduler.ReduceLROnPlateau(opt, "min", 0.5, patience), len(scores), scores)
    assert rates == pytest.approx(expected)
