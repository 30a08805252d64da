"""Decides which parameters train in a phase at a step, by the rules in `optimizer.freeze`."""

import contextlib
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

from torch import nn

from raytrain.config.optimizers import FreezeSettings
from raytrain.optim.gradients import whole_shape


class Freezer:
    """Freezes parameters for the length of a phase's updates, so that the other phases are not affected.

    A frozen norm layer also keeps its running statistics. A phase that only passes through such a layer, as a
    generator's does through the discriminator's, leaves them alone if all the phases that train the layer do.
    """

    def __init__(
        self,
        model: nn.Module,
        members: Mapping[str, list[nn.Module]],
        rules: Mapping[str, list[FreezeSettings]],
        left_out: Container[str] = (),
    ) -> None:
        """`members` and `rules` have each phase's modules and rules. No phase gets the parameters `left_out`."""
        self._rules = rules
        self._members = {phase: set(map(id, modules)) for phase, modules in members.items()}
        self.parameters = {phase: _parameters_of(model, modules, left_out) for phase, modules in members.items()}
        """Each phase's parameters by the model's names, with those that are frozen now, which code may yet thaw."""
        self._aliases: dict[int, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._aliases[id(parameter)].append(name)
        self._norms = {
            f"{name}.running_mean": layer
            for name, layer in model.named_modules()
            if getattr(layer, "track_running_stats", False)
        }
        self._active: dict[str, list[FreezeSettings]] | None = None
        self._frozen: dict[str, tuple[list[nn.Parameter], list[nn.Module]]] = {}

    @contextlib.contextmanager
    def applied(self, phase: str, step: int, epoch: float) -> Iterator[None]:
        """Applies the rules that hold now for the block."""
        active = {name: [rule for rule in rules if rule.is_active(step, epoch)] for name, rules in self._rules.items()}
        if active != self._active:
            self._active = active
            self._frozen = {name: self._select(name, active) for name in active}
        parameters, norms = self._frozen[phase]
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        norms = [norm for norm in norms if norm.training]
        _set_training(parameters, norms, False)
        try:
            yield
        finally:
            _set_training(parameters, norms, True)

    def trained_count(self, step: int, epoch: float) -> int:
        """Counts the numbers that some phase trains at this step."""
        trained: dict[str, int] = {}
        for phase, parameters in self.parameters.items():
            with self.applied(phase, step, epoch):
                trained |= {name: whole_shape(each).numel() for name, each in parameters.items() if each.requires_grad}
        return sum(trained.values())

    def _select(
        self, phase: str, active: Mapping[str, list[FreezeSettings]]
    ) -> tuple[list[nn.Parameter], list[nn.Module]]:
        # A rule includes a tied tensor by any of its names, and excludes it by any too.
        parameters = [
            parameter
            for parameter in self.parameters[phase].values()
            if any(rule.selects(*self._aliases[id(parameter)]) for rule in active[phase])
        ]
        norms = []
        for name, norm in self._norms.items():
            owners = [other for other, members in self._members.items() if id(norm) in members]
            deciding = [phase] if phase in owners else owners
            if deciding and all(any(rule.selects(name) for rule in active[owner]) for owner in deciding):
                norms.append(norm)
        return parameters, norms


def _parameters_of(model: nn.Module, modules: list[nn.Module], left_out: Container[str]) -> dict[str, nn.Parameter]:
    own = {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if id(parameter) in own and name not in left_out and (parameter.is_floating_point() or parameter.is_complex())
    }


def _set_training(parameters: list[nn.Parameter], norms: list[nn.Module], training: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(training)
    for norm in norms:
        norm.training = training
