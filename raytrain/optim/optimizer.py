"""One phase's optimizer, with its schedule and gradient clipping."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.importing import resolve
from raytrain.config.optimizers import OptimizerSettings
from raytrain.config.section import Custom, SettingError
from raytrain.optim.built_in import BuiltInRule
from raytrain.optim.custom_optimizer import CustomRule
from raytrain.optim.gradients import GradientReader, divide
from raytrain.optim.rule import UpdateRule
from raytrain.optim.schedules import Schedule, Span

Parameters = dict[str, nn.Parameter]


def is_usable(norm: Tensor, max_norm: Tensor | None) -> Tensor:
    return norm.isfinite() if max_norm is None else norm.isfinite() & (norm <= max_norm)


class Optimizer:
    """Divides and clips the gradients, has an update rule apply them, and skips an update that is not finite.

    A parameter without a gradient is left alone, and so is its state. The state is saved under the parameters' names,
    so that it still loads after the groups have changed.
    """

    def __init__(
        self, settings: OptimizerSettings, parameters: Parameters, span: Span, outer_weights: Collection[str] = ()
    ) -> None:
        """`outer_weights` names the matrices of the embeddings and of the output layer, which Muon leaves to AdamW."""
        self.settings = settings
        self.parameters = parameters
        try:
            self.schedule: Schedule[Any] = resolve(settings.schedule.target)(settings.schedule, span, settings.lr)
        except SettingError as error:
            raise SettingError(f"schedule.{error.key}", error.problem) from None
        self._is_custom = isinstance(settings, Custom)
        self._rule: UpdateRule = (
            CustomRule(settings, parameters) if self._is_custom else BuiltInRule(settings, parameters, outer_weights)
        )
        # The engine reuses a gradient's memory, and a user's optimizer may keep the tensor for its next step.
        self._reader = GradientReader(parameters.values(), self._rule.takes_sparse, copies=self._is_custom)
        self._left_to_others: Parameters = {}
        self._whole_norms: Callable[[list[Tensor]], Tensor] | None = None

    def update_rows(self, whole_norms: Callable[[list[Tensor]], Tensor]) -> None:
        """Says that the parameters are this rank's rows, and how the norms of their whole gradients are found."""
        self._whole_norms = whole_norms

    def update_only(self, names: Collection[str]) -> None:
        """Leaves the update and the state of all other parameters to other ranks."""
        self._left_to_others = {name: parameter for name, parameter in self.parameters.items() if name not in names}

    def step(self, lr_factor: Tensor | float, divisor: Tensor, max_norm: Tensor | None = None) -> Tensor:
        """Updates the parameters by their gradients over `divisor`, and returns the norm of that before clipping.

        Nothing changes unless `is_usable(norm, max_norm)`. `lr_factor` multiplies the learning rate of every group.
        """
        gradients = self._reader.read()
        if not gradients.values:
            return torch.zeros_like(divisor)
        if self._whole_norms:
            updated: list[Tensor] = [each for each in self.parameters.values() if each.grad is not None]
            gradients.whole_norms = partial(self._whole_norms, updated)
            gradients.regular = False  # A fused kernel rounds the end of a tensor otherwise, and a resize moves that.
        summed_norm = gradients.norm()
        divisor = divisor.to(summed_norm.dtype)
        norm = summed_norm / divisor
        limit = self.settings.clip
        clips_each_tensor = limit and self.settings.clip_kind != "norm"
        if limit and not clips_each_tensor:
            divisor = divisor * ((norm + 1e-6) / limit).clamp(min=1)
        can_scale = self._rule.prepare(gradients)
        hidden = self._hide_gradients_of_others()
        if clips_each_tensor or not can_scale:
            divide(gradients.values, divisor)
            divisor = torch.ones_like(divisor)
        if limit and clips_each_tensor:
            gradients.clip_each(self.settings.clip_kind, limit)
        if can_scale:
            factor = torch.as_tensor(lr_factor, dtype=torch.float64, device=divisor.device)
            self._rule.step_unless(~is_usable(norm, max_norm), factor, divisor)
            divide([gradient for _, gradient in hidden], divisor)  # Histograms show these too.
        elif is_usable(norm, max_norm):
            self._rule.step(float(lr_factor))
        for parameter, gradient in hidden:
            parameter.grad = gradient
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Names each tensor PARAMETER/KEY. A user's optimizer may also keep numbers and lists, so it adds a layout."""
        return self._rule.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads the state from after at least one update. The caller adds `settings_changed` if that is so."""
        self._rule.load_state_dict(state, self._left_to_others)

    def can_load(self, saved_by: OptimizerSettings, keys: set[str]) -> bool:
        """Returns whether an optimizer with other settings, whose tensors have these keys, kept the same state."""
        if isinstance(self._rule, BuiltInRule) and not isinstance(saved_by, Custom):
            return self._rule.keeps(keys)
        return saved_by.kind == self.settings.kind

    def _hide_gradients_of_others(self) -> list[tuple[nn.Parameter, Tensor]]:
        """Takes these gradients away and returns them, so that the rule passes over their parameters."""
        hidden = []
        for parameter in self._left_to_others.values():
            if parameter.grad is not None:
                hidden.append((parameter, parameter.grad))
                parameter.grad = None
        return hidden
