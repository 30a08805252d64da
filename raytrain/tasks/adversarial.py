"""Adversarial training (Madry et al., 2018), with the clean loss mixed in or as TRADES (Zhang et al., 2019)."""

from typing import Any

import torch
from torch import nn

from raytrain.config.settings import EvalSettings
from raytrain.config.tasks import AdversarialSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.tasks.attacks import Attack, divergence
from raytrain.tasks.classifier import Classification, correct
from raytrain.tasks.task import Loss, Slice


class AdversarialTraining(Classification):
    settings: AdversarialSettings

    def __init__(
        self, model: nn.Module, settings: AdversarialSettings, schema: ImageSchema, evaluation: EvalSettings
    ) -> None:
        super().__init__(model, settings, schema, evaluation)
        self.attack = Attack.of(settings.attack)

    def loss(self, rows: Slice) -> Loss:
        settings, model, trades = self.settings, self.model, self.settings.loss == "trades"
        images, labels = self.augmented(rows)
        attack = self.attack.scaled(min(1, rows.epoch / settings.ramp_epochs)) if settings.ramp_epochs else self.attack
        attacked = attack.against_prediction(model, images) if trades else attack.against_labels(model, images, labels)

        terms: dict[str, Any] = {"epsilon": attack.epsilon * len(labels)}
        if trades or settings.clean_weight:
            clean_logits = model(images)
            terms["clean_loss"] = self.cross_entropy(clean_logits, labels)
            terms["accuracy"] = correct(clean_logits, labels).sum()
        logits = model(attacked)
        terms["robust_accuracy"] = correct(logits, labels).sum()
        if trades:
            terms["divergence"] = divergence(clean_logits, logits)
            return Loss(terms["clean_loss"] + settings.trades_beta * terms["divergence"], len(labels), terms)
        total = terms["adversarial_loss"] = self.cross_entropy(logits, labels)
        if settings.clean_weight:
            total = torch.lerp(total, terms["clean_loss"], settings.clean_weight)
        return Loss(total, len(labels), terms)

    def flops(self) -> float:
        """In forward passes: training takes three, and an attack's step two, as it needs no weight's gradient."""
        trades = self.settings.loss == "trades"
        passes = 3 + 2 * self.attack.steps + 3 * bool(trades or self.settings.clean_weight) + trades
        return super().flops() * passes / 3
