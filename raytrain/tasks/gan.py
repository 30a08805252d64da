"""Generative adversarial networks. Each loss is a small class; the engine alternates their phases."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.section import SettingError, suggestion
from raytrain.config.tasks import GanSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.errors import InputError
from raytrain.tasks.images import as_input
from raytrain.tasks.pictures import image_grid
from raytrain.tasks.task import Loss, Mode, Phase, Review, Sample, Slice, Task

_GRID_COLUMNS = 10


class Gan(Task):
    """The non-saturating loss (Goodfellow et al., 2014), with one-sided label smoothing (Salimans et al., 2016).

    The model has `latent`, `generator(noise, labels)`, and `discriminator(images, labels)`, which gives scores and
    features. Fakes take the classes of the real rows.
    """

    # No loss of a GAN says which checkpoint is better.
    metrics: Mapping[str, Mode] = {}

    def __init__(self, model: nn.Module, settings: GanSettings, schema: ImageSchema) -> None:
        super().__init__(model)
        self.settings, self.classes = settings, schema.classes
        self.networks: Any = model
        for name in ("latent", *settings.phases):
            if getattr(model, name, None) is None:
                raise SettingError(
                    "loss", f"needs a model with the attribute `{name}`. Add it, or use model.kind=dcgan."
                )
        self.conditional = getattr(model, "conditional", False)

    def phases(self) -> list[Phase]:
        return [
            Phase(name, getattr(self.model, name), getattr(self, f"{name}_loss"), self.settings.repeats.get(name, 1))
            for name in self.settings.phases
        ]

    def loss(self, rows: Slice) -> Loss:
        """What an evaluation reports: how the discriminator does on images that it has not seen."""
        return self.discriminator_loss(rows)

    def discriminator_loss(self, rows: Slice) -> Loss:
        real, labels = as_input(rows["image"]), rows["label"].long()
        with torch.no_grad():
            fake = self.fakes(labels)
        real_scores, fake_scores = self.score(real, labels), self.score(fake, labels)
        total, terms = self.judge(real_scores, fake_scores)
        penalty, more = self.penalty(real, fake, labels)
        scores = {"real_score": real_scores.sum(), "fake_score": fake_scores.sum()}
        return Loss(total + penalty, len(labels), {**scores, **terms, **more})

    def generator_loss(self, rows: Slice) -> Loss:
        labels = rows["label"].long()
        return Loss(self.deceive(self.score(self.fakes(labels), labels)), len(labels))

    def judge(self, real_scores: Tensor, fake_scores: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        target = torch.full_like(real_scores, 1 - self.settings.real_smoothing)
        real = F.binary_cross_entropy_with_logits(real_scores, target, reduction="sum")
        fake = F.softplus(fake_scores).sum()
        return real + fake, {"real_loss": real, "fake_loss": fake}

    def penalty(self, real: Tensor, fake: Tensor, labels: Tensor) -> tuple[Tensor | float, dict[str, Tensor]]:
        return 0.0, {}

    def deceive(self, fake_scores: Tensor) -> Tensor:
        return F.softplus(-fake_scores).sum()

    def score(self, images: Tensor, labels: Tensor) -> Tensor:
        scores: Tensor = self.networks.discriminator(images, labels)[0].flatten().float()  # (rows,)
        return scores

    def fakes(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), self.networks.latent, device=labels.device)
        images: Tensor = self.networks.generator(noise, labels).float()
        return images

    def samples(self, review: Review) -> dict[str, Sample]:
        """Evaluations always draw the same noise, so the grids can be compared."""
        return {"grid": self.grid()}

    def class_index(self, label: str) -> int:
        if not self.conditional:
            raise InputError("This GAN was not given classes, so it takes no label. Train with model.conditional=true.")
        if label not in self.classes:
            raise InputError(f"The label cannot be {label!r}. {suggestion(label, self.classes)}")
        return self.classes.index(label)

    @torch.no_grad()
    def grid(self, count: int = 100, label: int | None = None) -> Image:
        """Unless one class is asked for, a conditional model's grid has a class in each row."""
        device = next(self.model.parameters()).device
        rows = torch.arange(count, device=device) // _GRID_COLUMNS
        labels = rows % len(self.classes) if label is None else torch.full_like(rows, label)
        return image_grid(torch.cat([self.fakes(some) for some in labels.split(100)]), min(count, _GRID_COLUMNS))


class WassersteinGan(Gan):
    """With a gradient penalty (Gulrajani et al., 2017)."""

    def judge(self, real_scores: Tensor, fake_scores: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        distance = (real_scores - fake_scores).sum()
        return -distance, {"distance": distance}

    def penalty(self, real: Tensor, fake: Tensor, labels: Tensor) -> tuple[Tensor | float, dict[str, Tensor]]:
        with torch.enable_grad():
            between = torch.lerp(real, fake, torch.rand(len(real), 1, 1, 1, device=real.device)).requires_grad_()
            (slope,) = torch.autograd.grad(self.score(between, labels).sum(), between, create_graph=self.model.training)
        penalty = (torch.linalg.vector_norm(slope, dim=(1, 2, 3)) - 1).square().sum()
        return self.settings.penalty_weight * penalty, {"penalty": penalty}

    def deceive(self, fake_scores: Tensor) -> Tensor:
        return -fake_scores.sum()


class FisherGan(Gan):
    """Holds the scores' second moment to 1 with an augmented Lagrangian (Mroueh and Sercu, 2017).

    The multiplier is a buffer of the model. Like BatchNorm's statistics it is saved with it, and follows slice 0.
    """

    def __init__(self, model: nn.Module, settings: GanSettings, schema: ImageSchema) -> None:
        super().__init__(model, settings, schema)
        model.register_buffer("multiplier", torch.zeros((), device=next(model.parameters()).device))

    def judge(self, real_scores: Tensor, fake_scores: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        count, rho, multiplier = len(real_scores), self.settings.rho, self.networks.multiplier.clone()
        distance = (real_scores - fake_scores).sum()
        moment = (real_scores.square().mean() + fake_scores.square().mean()) / 2
        constraint = count * (rho / 2 * (1 - moment).square() - multiplier * (1 - moment))
        if self.model.training:
            self.networks.multiplier -= rho * (1 - moment.detach())
        terms = {
            "distance": distance,
            "constraint": constraint,
            "moment": count * moment,
            "multiplier": count * multiplier,
        }
        return constraint - distance, terms

    def deceive(self, fake_scores: Tensor) -> Tensor:
        return -fake_scores.sum()


class VaeGan(Gan):
    """An autoencoder whose error is measured in the discriminator's features (Larsen et al., 2016)."""

    def penalty(self, real: Tensor, fake: Tensor, labels: Tensor) -> tuple[Tensor | float, dict[str, Tensor]]:
        """The discriminator must also reject reconstructions."""
        with torch.no_grad():
            rebuilt, _ = self._rebuild(real, labels)
        rejection = F.softplus(self.score(rebuilt, labels)).sum()
        return rejection, {"rebuilt_loss": rejection}

    def encoder_loss(self, rows: Slice) -> Loss:
        error, kl, _ = self._reconstruction(rows)
        return Loss(error + self.settings.kl_weight * kl, len(rows["label"]), {"reconstruction": error, "kl": kl})

    def generator_loss(self, rows: Slice) -> Loss:
        error, _, rebuilt_scores = self._reconstruction(rows)
        adversarial = super().generator_loss(rows).total + self.deceive(rebuilt_scores)
        terms = {"reconstruction": error, "adversarial": adversarial}
        return Loss(self.settings.reconstruction_weight * error + adversarial, len(rebuilt_scores), terms)

    def samples(self, review: Review) -> dict[str, Sample]:
        samples = super().samples(review)
        if review.example:
            real, labels = as_input(review.example["image"][:_GRID_COLUMNS]), review.example["label"][:_GRID_COLUMNS]
            samples["reconstructions"] = image_grid(torch.cat([real, self._rebuild(real, labels.long())[0]]), len(real))
        return samples

    def _rebuild(self, real: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The images through the encoder and back, and the sum over rows of their latents' mean KL divergence."""
        mean, log_variance = self.networks.encoder(real, labels)[0].float().chunk(2, 1)  # each (rows, latent)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).mean(1).sum() / 2
        return self.networks.generator(latent, labels).float(), kl

    def _reconstruction(self, rows: Slice) -> tuple[Tensor, Tensor, Tensor]:
        """The error in the discriminator's features, the KL divergence, and the reconstructions' scores."""
        real, labels = as_input(rows["image"]), rows["label"].long()
        with torch.no_grad():
            _, wanted = self.networks.discriminator(real, labels)
        rebuilt, kl = self._rebuild(real, labels)
        scores, features = self.networks.discriminator(rebuilt, labels)
        return (features.float() - wanted.float()).square().mean(1).sum(), kl, scores.flatten().float()


def gan_task(model: nn.Module, settings: GanSettings, schema: ImageSchema) -> Gan:
    games = {"non_saturating": Gan, "wgan_gp": WassersteinGan, "fisher": FisherGan, "vae_gan": VaeGan}
    return games[settings.loss](model, settings, schema)
