"""Which parameters train at a step. A frozen norm also keeps its running statistics."""

from torch import nn

from raytrain.config.optimizers import FreezeSettings


class Freezer:
    def __init__(self, rules: list[FreezeSettings], model: nn.Module, part: nn.Module) -> None:
        """It touches only `part` of the model, and leaves frozen what was built frozen."""
        self._rules = rules
        self._holding: list[FreezeSettings] | None = None
        own = {id(each) for each in (*part.parameters(), *part.modules())}
        self.parameters = {
            name: each for name, each in model.named_parameters() if id(each) in own and each.requires_grad
        }
        self._aliases: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._aliases.setdefault(id(parameter), []).append(name)
        self._norms = {
            f"{name}.running_mean": module
            for name, module in model.named_modules()
            if id(module) in own and module.training and getattr(module, "track_running_stats", False)
        }

    def trained_from(self, step: int, epoch: float) -> list[nn.Parameter] | None:
        """Freezes and thaws. Returns the parameters that train, or None if they are the same as at the last call."""
        holding = [rule for rule in self._rules if rule.holds(step, epoch)]
        if holding == self._holding:
            return None
        self._holding = holding
        for parameter in self.parameters.values():
            parameter.requires_grad_(not self._is_frozen(parameter, holding))
        for name, norm in self._norms.items():
            norm.train(not any(rule.takes(name) for rule in holding))
        return [parameter for parameter in self.parameters.values() if parameter.requires_grad]

    def _is_frozen(self, parameter: nn.Parameter, rules: list[FreezeSettings]) -> bool:
        """A tied tensor is included by any of its names, and excluded by any too."""
        return any(rule.takes(*self._aliases[id(parameter)]) for rule in rules)
