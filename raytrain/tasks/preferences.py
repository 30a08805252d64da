"""Direct preference optimization (Rafailov et al., 2023)."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.sequences import PreferenceSettings
from raytrain.config.tasks import DpoSettings
from raytrain.data.sequences.schema import PreferenceSchema
from raytrain.models.lora import UP, adapted_layers, is_base
from raytrain.tasks.chat import ChatTask, trained_features
from raytrain.tasks.cross_entropy import token_losses
from raytrain.tasks.readers import Reader, reader_for
from raytrain.tasks.task import Loss, Mode, Slice


class DirectPreferenceOptimization(ChatTask):
    """Raises the chosen answer's log-probability over the rejected one's, both relative to a reference.

    The reference is a frozen copy of the model as the run began. It shares a LoRA base with the model, and a new
    adapter, which changes nothing yet, is turned off in it.
    """

    unit = "pairs"
    metrics: Mapping[str, Mode] = {"loss": "min", "reward_accuracy": "max", "reward_margin": "max"}

    def __init__(
        self, model: nn.Module, settings: DpoSettings, schema: PreferenceSchema, data: PreferenceSettings
    ) -> None:
        super().__init__(model, settings, schema, data)
        self._beta = settings.beta
        self._adapters_off = False
        _turn_dropout_off(model)
        shared = {id(parameter): parameter for parameter in model.parameters() if is_base(parameter)}
        self.reference = copy.deepcopy(model, shared).requires_grad_(False).eval()
        self._reference_reader = reader_for(
            self.reference, len(schema.tokenizer.vocabulary), schema.max_length, data.pack
        )

    def before_training(self) -> None:
        self.reference.load_state_dict(self.model.state_dict())
        raised = [parameter for name, parameter in self.model.named_parameters() if name.endswith(UP)]
        self.load_state_dict({"adapters_off": bool(raised) and not any(parameter.any() for parameter in raised)})

    def state_dict(self) -> dict[str, Any]:
        return {"adapters_off": True} if self._adapters_off else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adapters_off = state["adapters_off"]
        for layer in adapted_layers(self.reference).values():
            layer._disable_adapters = self._adapters_off

    def loss(self, rows: Slice) -> Loss:
        with torch.no_grad():
            reference = _log_probabilities(self._reference_reader, rows)
        chosen, rejected = (self._beta * (_log_probabilities(self.reader, rows) - reference)).float().chunk(2)
        margins = chosen - rejected  # (pairs,)
        terms = {
            "reward_accuracy": (margins > 0).sum(),
            "reward_margin": margins.sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }
        return Loss(-F.logsigmoid(margins).sum(), len(margins), terms)


def _log_probabilities(reader: Reader, rows: Slice) -> Tensor:
    """Sums over each answer's tokens, to (2 * pairs,) with the chosen ones first."""
    readout = reader(rows)
    losses, _ = token_losses(trained_features(readout, rows), rows["targets"], readout.head)
    answers = len(rows["lengths"] if "lengths" in rows else rows["inputs"])
    return -losses.new_zeros(answers, dtype=torch.float64).index_add(0, rows["owners"], losses.double())


def _turn_dropout_off(model: nn.Module) -> None:
    """Puts the model in evaluation mode, except that cuDNN has no backward pass for a recurrent layer in that mode."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.train().dropout = 0
