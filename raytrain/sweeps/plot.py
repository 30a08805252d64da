"""Plots a sweep's metric against each setting that it varies."""

import warnings
from typing import Any

from raytrain.charts import literal, panels, png_of
from raytrain.config.settings import show
from raytrain.config.space import Choices, Range, Sweep
from raytrain.runs.sweeps import SweepRecord, Trial

_MAX_LABEL_CHARACTERS = 24


def plot(sweep: Sweep, record: SweepRecord) -> bytes:
    """Gives each rung its colour, since only scores after the same share of training compare."""
    axes = panels(len(sweep.dimensions))
    for panel, (name, dimension) in zip(axes, sweep.varied.items(), strict=True):
        for rung, share in enumerate(sweep.rungs):
            if trials := [trial for trial in record.trials if len(trial.results) > rung]:
                label = "at the end" if share == 1 else f"after {share:.0%}"
                panel.scatter(*_points(trials, name, dimension, rung), label=label, alpha=0.8)
        if best := record.best:
            points = _points([best], name, dimension, -1)
            panel.scatter(*points, s=170, facecolors="none", edgecolors="black", label=best.name)
        panel.set_xlabel(literal(name))
        if isinstance(dimension, Choices):
            labels = [literal(show(value)[-_MAX_LABEL_CHARACTERS:]) for value in dimension.values]
            panel.set_xticks(range(len(labels)), labels, rotation=30 if len("".join(labels)) > 40 else 0)
            panel.set_xlim(-0.5, len(labels) - 0.5)
        elif dimension.is_log:
            panel.set_xscale("log")
            panel.tick_params(axis="x", which="both", labelrotation=45)  # A narrow range labels its minor ticks too.
    scores = [result.score for trial in record.trials for result in trial.results]
    values = [score.value for score in scores]
    if 0 < 20 * min(values) < max(values):  # A trial that diverged would flatten the others.
        axes[0].set_yscale("log")
    axes[0].set_ylabel(literal(f"best valid/{scores[0].metric}"))
    axes[0].legend(fontsize="small")
    with warnings.catch_warnings(action="ignore"):  # Its font may lack a character.
        return png_of(axes[0])


def _points(trials: list[Trial], name: str, dimension: Choices | Range, rung: int) -> tuple[list[Any], list[float]]:
    places = [trial.settings[name] for trial in trials]
    if isinstance(dimension, Choices):
        places = list(map(dimension.values.index, places))
    return places, [trial.results[rung].score.value for trial in trials]
