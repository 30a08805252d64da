"""Draws a sweep's trials. What is drawn depends on the seed and on earlier results, and never on their timing."""

import random
import warnings
from collections.abc import Iterator
from typing import Any

from raytrain.config.space import Assignment, Choices, Range, Sweep
from raytrain.runs.sweeps import Trial

_LEARNING_SAMPLERS = ("tpe", "gp")


def learns(sweep: Sweep) -> bool:
    """Whether later trials depend on the results of earlier ones."""
    return sweep.sampler in _LEARNING_SAMPLERS and sweep.trials > sweep.settings.wave


def waves(sweep: Sweep, trials: list[Trial]) -> Iterator[list[Trial]]:
    """Yields the trials in waves, and appends to `trials` those that it lacks.

    The caller takes each wave to the first rung before it asks for the next.
    """
    sampler = _Grid(sweep) if sweep.is_grid else _Study(sweep)
    size = sweep.settings.wave if learns(sweep) else sweep.trials
    for start in range(0, sweep.trials, size):
        stop = min(start + size, sweep.trials)
        for index in range(start, stop):
            settings = sampler.draw(index)
            if index == len(trials):
                trials.append(Trial(number=index + 1, settings=settings))
        yield trials[start:stop]
        if isinstance(sampler, _Study) and stop < sweep.trials:
            for trial in trials[start:stop]:
                sampler.tell(trial)


class _Grid:
    """Takes all of a grid's points in order, or some of them at random."""

    def __init__(self, sweep: Sweep) -> None:
        self._choices = {name: each.probes for name, each in sweep.varied.items()}
        self._points: dict[int, None] = {}
        generator = random.Random(sweep.settings.seed)
        while len(self._points) < sweep.trials:
            is_whole = sweep.trials == sweep.grid_size
            self._points[len(self._points) if is_whole else generator.randrange(sweep.grid_size)] = None

    def draw(self, index: int) -> Assignment:
        point = list(self._points)[index]
        settings = {}
        for name, values in reversed(self._choices.items()):
            point, place = divmod(point, len(values))
            settings[name] = values[place]
        return dict(reversed(settings.items()))


class _Study:
    """Asks one of Optuna's samplers. Every command asks from the first trial on, so it has no state to store."""

    def __init__(self, sweep: Sweep) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._dimensions = sweep.varied
        self._distributions = {name: _distribution(each) for name, each in self._dimensions.items()}
        self._drawn: dict[int, Assignment] = {}
        with warnings.catch_warnings(action="ignore"):  # Optuna calls some of them experimental.
            self._study: Any = optuna.create_study(sampler=_first_sampler(sweep))
            self._later_sampler = _learning_sampler(sweep) if learns(sweep) else None

    def draw(self, index: int) -> Assignment:
        with warnings.catch_warnings(action="ignore"):
            drawn = self._study.ask(self._distributions).params
        self._drawn[index] = {
            name: each.values[drawn[name]] if isinstance(each, Choices) else each.rounded(drawn[name])
            for name, each in self._dimensions.items()
        }
        return self._drawn[index]

    def tell(self, trial: Trial) -> None:
        """Tells the score at the first rung. A recorded trial that another Optuna would not draw teaches nothing."""
        from optuna.trial import TrialState

        self._study.sampler = self._later_sampler
        index = trial.number - 1
        if trial.results and trial.settings == self._drawn[index]:
            self._study.tell(index, trial.rank_at(0)[0])
        else:
            self._study.tell(index, state=TrialState.FAIL)


def _first_sampler(sweep: Sweep) -> Any:
    """Until there are results to learn from, quasi-random points cover the ranges more evenly than random ones."""
    from optuna import samplers

    seed = sweep.settings.seed % 2**32
    return (
        samplers.RandomSampler(seed)
        if sweep.sampler == "random"
        else samplers.QMCSampler(scramble=True, seed=seed, independent_sampler=samplers.RandomSampler(seed))
    )


def _learning_sampler(sweep: Sweep) -> Any:
    from optuna import samplers

    sampler = samplers.TPESampler if sweep.sampler == "tpe" else samplers.GPSampler
    return sampler(seed=sweep.settings.seed % 2**32, n_startup_trials=1)


def _distribution(dimension: Choices | Range) -> Any:
    from optuna import distributions

    if isinstance(dimension, Choices):  # A choice may be a list or a mapping, which Optuna does not take.
        return distributions.CategoricalDistribution(range(len(dimension.values)))
    if dimension.is_whole:
        return distributions.IntDistribution(int(dimension.low), int(dimension.high), dimension.is_log)
    return distributions.FloatDistribution(dimension.low, dimension.high, dimension.is_log)
