"""Adversarial training (Madry et al., 2018), with the clean loss mixed in or as TRADES (Zhang et al., 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.settings import EvalSettings
from raytrain.config.tasks import AdversarialSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.tasks.attacks import kl_divergence
from raytrain.tasks.classifier import Classification, correct
from raytrain.tasks.robustness import attack_for
from raytrain.tasks.task import Loss, Slice


class AdversarialTraining(Classification):
    """Trains a classifier on images that are attacked anew at every step."""

    settings: AdversarialSettings

    def __init__(
        self, model: nn.Module, settings: AdversarialSettings, schema: ImageSchema, evaluation: EvalSettings
    ) -> None:
        super().__init__(model, settings, schema, evaluation)
        self.attack = attack_for(settings.attack)

    def loss(self, rows: Slice) -> Loss:
        images, labels = self.augmented(rows)
        attack = self.attack
        if self.settings.ramp_epochs:
            ramp: Any = rows.epoch / self.settings.ramp_epochs
            attack = attack.scaled(ramp.clamp(max=1) if isinstance(ramp, Tensor) else min(1, ramp))
        trades = self.settings.loss == "trades"
        if trades:
            attacked = attack.against_prediction(self.model, images)
        else:
            attacked = attack.against_labels(self.model, images, labels, may_wait=False)

        terms: dict[str, Any] = {"epsilon": attack.epsilon * len(labels)}
        if trades or self.settings.clean_weight:
            clean_logits = self.model(images)
            terms["clean_loss"] = self.cross_entropy(clean_logits, labels)
            terms["accuracy"] = correct(clean_logits, labels).sum()
        logits = self.model(attacked)
        terms["robust_accuracy"] = correct(logits, labels).sum()
        if trades:
            terms["divergence"] = kl_divergence(clean_logits, logits)
            total = terms["clean_loss"] + self.settings.trades_beta * terms["divergence"]
        else:
            total = self.cross_entropy(logits, labels)
            terms["adversarial_loss"] = total
            if self.settings.clean_weight:
                total = torch.lerp(total, terms["clean_loss"], self.settings.clean_weight)
        return Loss(total, len(labels), terms)

    def flops(self) -> float:
        if not self.attack.steps:  # Nothing is known of a user's attack.
            return 0.0
        # Counted in forward passes. Training takes three, and an attack's step two, as it needs no weight's gradient.
        passes = 3 + 2 * self.attack.steps
        if self.settings.loss == "trades":
            passes += 4  # Training on the clean images too, and the prediction that the attack starts from.
        elif self.settings.clean_weight:
            passes += 3
        return super().flops() * passes / 3
