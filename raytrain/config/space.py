"""Loads a sweep: its settings, the keys that it varies, and the config of any one trial."""

import copy
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError

from raytrain.config.checking import check_section, with_spellings
from raytrain.config.fields import Number
from raytrain.config.loading import ConfigSource, Values, completed, merge_layer, read_source
from raytrain.config.parsing import Key, Origins, Override, parse_overrides
from raytrain.config.section import merge, suggestion
from raytrain.config.settings import VARIED_PREFIXES, Config, show
from raytrain.config.sweep import MAX_TRIALS, SweepSettings
from raytrain.errors import InputError

_RANGE = re.compile(r"\s*(\w+)\((.*)\)\s*")
_RANGE_KINDS = ("uniform", "loguniform", "randint", "lograndint")
_DEFAULT_TRIALS = 20
_MAX_COMBINATIONS_TRIED = 50

Assignment = dict[str, Any]
"""A value for each key that a sweep varies."""


@dataclass(frozen=True)
class Choices:
    """The values of a key that was given a list."""

    values: list[Any]

    @property
    def probes(self) -> list[Any]:
        return self.values

    def __str__(self) -> str:
        return f"[{', '.join(map(show, self.values))}]"


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, with both ends."""

    kind: str
    low: float
    high: float

    @property
    def is_log(self) -> bool:
        return self.kind.startswith("log")

    @property
    def is_whole(self) -> bool:
        return self.kind.endswith("int")

    @property
    def probes(self) -> list[Any]:
        inside = [] if self.is_whole else [self.low + (self.high - self.low) / math.pi]
        return [self.rounded(value) for value in (self.low, self.high, *inside)]

    def rounded(self, value: float) -> float:
        """Keeps the digits that tell draws apart, so that a trial's command is short and exact."""
        if self.is_whole:
            return round(value)
        scale = min(self.high - self.low, value if self.is_log else math.inf)
        return min(max(round(value, 3 - math.floor(math.log10(scale))), self.low), self.high)

    def __str__(self) -> str:
        return f"{self.kind}({show(self.low)},{show(self.high)})"


@dataclass(frozen=True)
class Sweep:
    """A config, with the keys that its trials vary and the overrides that they share."""

    settings: SweepSettings
    base: Values
    """The config's own values, less the `sweep` section."""
    overrides: Values
    """The tree of all overrides, with each varied key as it was written."""
    dimensions: dict[Key, Choices | Range]
    origins: Origins

    @property
    def is_grid(self) -> bool:
        return self.sampler == "grid"

    @property
    def sampler(self) -> str:
        has_range = any(isinstance(dimension, Range) for dimension in self.dimensions.values())
        return self.settings.sampler or ("tpe" if has_range else "grid")

    @property
    def grid_size(self) -> int:
        return math.prod(len(dimension.probes) for dimension in self.dimensions.values())

    @property
    def trials(self) -> int:
        if self.is_grid:
            return min(self.settings.trials or self.grid_size, self.grid_size)
        return self.settings.trials or _DEFAULT_TRIALS

    @property
    def rungs(self) -> list[float]:
        """The shares of its steps at which a trial is scored. The last is 1."""
        if not self.settings.stop_early or self.trials == 1:
            return [1.0]
        default = [1 / steps for steps in (27, 9) if self.trials >= steps]
        return [*(self.settings.rungs or [*default, 1 / 3]), 1.0]

    @property
    def varied(self) -> dict[str, Choices | Range]:
        """The dimensions by dotted key."""
        return {".".join(key): dimension for key, dimension in self.dimensions.items()}

    @property
    def config(self) -> Config:
        """One trial's config, in the sweep's own folder. It stands for all in what they share."""
        return self.examples[0]

    @cached_property
    def examples(self) -> list[Config]:
        """Valid configs that hold every choice, and the ends of every range. A value that fits nothing is refused."""
        probes = {name: dimension.probes for name, dimension in self.varied.items()}
        return [self._first_valid({**probes, name: [value]}) for name, values in probes.items() for value in values]

    def config_for(self, assignment: Assignment) -> Config:
        return completed(merge_layer(self.base, self.overrides_for(assignment)), self.origins)

    def overrides_for(self, assignment: Assignment) -> Values:
        """Returns the tree of overrides with which `raytrain train` would train that trial."""
        tree: Values = {}
        for key, value in leaves(self.overrides):
            if key in self.dimensions:
                value = assignment[".".join(key)]
            elif _may_vary(key) and isinstance(value, list):
                (value,) = value
            _place(tree, key)[key[-1]] = value
        return tree

    def file_values(self, **sections: dict[str, Any]) -> Values:
        """Returns what one YAML file must hold to give this sweep, with `sections` laid over every trial."""
        over = merge(None, self.overrides, {"run": {"dir": self.config.run.dir}, **sections})
        section = {**self.settings.values(), "over": with_spellings(over, self.origins)}
        return {**with_spellings(self.base, self.origins), "sweep": section}

    def _first_valid(self, probes: dict[str, list[Any]]) -> Config:
        errors = []
        for values in itertools.islice(itertools.product(*probes.values()), _MAX_COMBINATIONS_TRIED):
            try:
                return self.config_for(dict(zip(probes, values, strict=True)))
            except InputError as error:
                errors.append(error)
        raise errors[0]


def asks_for_sweep(overrides: Sequence[Override]) -> bool:
    """Whether these overrides can mean nothing else: one sets a key of `sweep`, or gives a range."""
    tree = parse_overrides(overrides, Origins())
    ranges = (_RANGE.fullmatch(value) for _, value in leaves(tree) if isinstance(value, str))
    return "sweep" in tree or any(match and match[1] in _RANGE_KINDS for match in ranges)


def load_sweep(source: ConfigSource, overrides: Sequence[Override] = ()) -> Sweep:
    """Refuses a sweep with a misspelt key, an empty range, or a value that no trial could take."""
    origins = Origins()
    name, base = read_source(source, origins)
    base = merge(Config, {"run": {"dir": f"runs/{name}-sweep"}}, base)
    given = parse_overrides(overrides, origins)
    section = merge(SweepSettings, base.pop("sweep", None) or {}, given.pop("sweep", None) or {})
    settings = check_section(SweepSettings, section, ("sweep",), origins)
    tree = merge(None, parse_overrides([settings.over], Origins()), given)
    for key, _ in leaves(tree):
        origins.places.setdefault(key, origins.places.get(("sweep", "over"), "config"))
    dimensions = {key: found for key, value in leaves(tree) if (found := _dimension(key, value, origins))}
    sweep = Sweep(settings, base, tree, dimensions, origins)
    _require_sound(sweep)
    return sweep


def leaves(tree: Mapping[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), copy.deepcopy(value)


def _place(tree: Values, key: Key) -> Values:
    for name in key[:-1]:
        tree = tree.setdefault(name, {})
    return tree


def _may_vary(key: Key) -> bool:
    return f"{'.'.join(key)}.".startswith(VARIED_PREFIXES)


def _dimension(key: Key, value: Any, origins: Origins) -> Choices | Range | None:
    """Returns what a key varies over, or None if all trials share its value."""

    def mistake(problem: str) -> InputError:
        return InputError(origins.describe(key, problem))

    if isinstance(value, list) and _may_vary(key):
        if not value:
            raise mistake("has no choices. List some, as in [0.1,0.01]. An empty list as the value is [[]].")
        if repeated := [item for index, item in enumerate(value[:MAX_TRIALS]) if item in value[:index]]:
            raise mistake(f"has {show(repeated[0])} twice. Keep one.")
        return Choices(value) if len(value) > 1 else None
    match = _RANGE.fullmatch(value) if isinstance(value, str) else None
    if not match:
        return None
    try:
        low, high = (TypeAdapter(Number).validate_python(text.strip()) for text in match[2].split(","))
    except (ValidationError, ValueError):
        if match[1] not in _RANGE_KINDS:
            return None
        raise mistake(f"should be {match[1]}(LOW,HIGH) with two numbers, not {value}.") from None
    if match[1] not in _RANGE_KINDS:
        raise mistake(f"has no range called {match[1]}. {suggestion(match[1], _RANGE_KINDS)}")
    found = Range(match[1], low, high)
    if not _may_vary(key):
        raise mistake("changes no model, so a sweep cannot vary it. Give it one value.")
    if low >= high:
        raise mistake(f"has the empty range {value}. Write the lower end first, and a higher one after it.")
    if found.is_log and low <= 0:
        raise mistake(f"cannot be {value}: a logarithm needs numbers above 0. Raise the lower end.")
    if found.is_whole and (low % 1 or high % 1):
        raise mistake(f"cannot be {value}: {found.kind} takes whole numbers. Use uniform or loguniform.")
    return found


def _require_sound(sweep: Sweep) -> None:
    def mistake(key: str, problem: str) -> InputError:
        return InputError(sweep.origins.describe(tuple(key.split(".")), problem))

    if not sweep.dimensions:
        raise InputError(
            "This sweep varies nothing. Give a key some choices or a range, as in 'optimizer.lr=[0.1,0.01]' or "
            "'optimizer.lr=loguniform(1e-4,1e-2)'."
        )
    if sweep.is_grid and any(isinstance(dimension, Range) for dimension in sweep.dimensions.values()):
        raise mistake("sweep.sampler", "is grid, which takes only lists. List the values, or use random or tpe.")
    if sweep.trials > MAX_TRIALS or any(len(each.probes) > MAX_TRIALS for each in sweep.dimensions.values()):
        raise InputError(
            f"The grid has {sweep.grid_size:,} points, and a sweep takes {MAX_TRIALS:,} trials at most. "
            "List fewer values, or set sweep.trials."
        )
    if len({config.run.dir for config in sweep.examples}) > 1:
        raise mistake("run.dir", "names a key that the sweep varies. Name one folder, which will hold all the trials.")
    if sweep.settings.stop_early and any(config.init.fork for config in sweep.examples):
        raise mistake("sweep.stop_early", "counts steps from 0, and init.fork starts later. Remove one of them.")
    if "valid" not in sweep.config.eval.scheduled:
        raise mistake("eval.splits", "must include valid, by which a sweep compares its trials. Add it.")
    if any(config.task.kind == "gan" and not config.eval.features for config in sweep.examples):
        raise mistake("task.kind", "is gan, whose losses rank no trials. Set eval.features, to compare them by FID.")
