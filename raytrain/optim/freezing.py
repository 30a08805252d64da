"""Decides which parameters train at a step, by the rules in `optimizer.freeze`."""

from collections import defaultdict

from torch import nn

from raytrain.config.optimizers import FreezeSettings


class Freezer:
    """Freezes and unfreezes one module of the model as training goes on.

    A parameter that was built frozen stays frozen. A frozen norm layer also keeps its running statistics.
    """

    def __init__(self, rules: list[FreezeSettings], model: nn.Module, module: nn.Module) -> None:
        self._rules = rules
        self._active_rules: list[FreezeSettings] | None = None
        own = set(map(id, (*module.parameters(), *module.modules())))
        self.parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if id(parameter) in own and parameter.requires_grad
        }
        """The parameters that may train at some step, by the model's names."""
        self._aliases: dict[int, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._aliases[id(parameter)].append(name)
        self._norms = {
            f"{name}.running_mean": layer
            for name, layer in model.named_modules()
            if id(layer) in own and layer.training and getattr(layer, "track_running_stats", False)
        }

    def apply(self, step: int, epoch: float) -> list[nn.Parameter] | None:
        """Applies the rules that hold now. Returns the parameters that train, or None if the rules have not changed."""
        rules = [rule for rule in self._rules if rule.is_active(step, epoch)]
        if rules == self._active_rules:
            return None
        self._active_rules = rules
        for parameter in self.parameters.values():
            # A rule includes a tied tensor by any of its names, and excludes it by any too.
            names = self._aliases[id(parameter)]
            parameter.requires_grad_(not any(rule.selects(*names) for rule in rules))
        for name, norm in self._norms.items():
            norm.train(not any(rule.selects(name) for rule in rules))
        return [parameter for parameter in self.parameters.values() if parameter.requires_grad]
