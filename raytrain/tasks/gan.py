"""Generative adversarial networks. Each loss is a small class; the engine alternates their phases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.section import SettingError, suggestion
from raytrain.config.settings import EvalSettings
from raytrain.config.tasks import GanSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.errors import InputError
from raytrain.tasks.fidelity import Features, distances
from raytrain.tasks.pictures import image_grid
from raytrain.tasks.task import Loss, Mode, Phase, Review, Sample, Slice, Task
from raytrain.tasks.transforms import images_and_labels

GRID_COLUMNS = 10

_Terms = dict[str, Tensor]


class Generation(Task):
    """Draws images with a model that has `latent` and `generator(noise, labels)`."""

    def __init__(self, model: nn.Module, schema: ImageSchema) -> None:
        super().__init__(model)
        self.classes = schema.classes
        self.networks: Any = model
        self.conditional = getattr(model, "conditional", False)

    def generate(self, labels: Tensor) -> Tensor:
        """Generates an image from new noise for each of the labels (batch,)."""
        noise = torch.randn(len(labels), self.networks.latent, device=labels.device)
        images: Tensor = self.networks.generator(noise, labels).float()
        return images

    def class_index(self, label: str) -> int:
        if not self.conditional:
            raise InputError("This GAN was not given classes, so it takes no label. Train with model.conditional=true.")
        if label not in self.classes:
            raise InputError(f"The label cannot be {label!r}. {suggestion(label, self.classes)}")
        return self.classes.index(label)

    @torch.no_grad()
    def grid(self, count: int = 100, label: int | None = None) -> Image:
        """Generates a grid of images. Unless `label` is given, a conditional model's grid has a class in each row."""
        device = next(self.model.parameters()).device
        rows = torch.arange(count, device=device) // GRID_COLUMNS
        labels = rows % len(self.classes) if label is None else torch.full_like(rows, label)
        return image_grid(torch.cat([self.generate(batch) for batch in labels.split(100)]), min(count, GRID_COLUMNS))


class Gan(Generation):
    """Trains a GAN with the non-saturating loss (Goodfellow et al., 2014). Subclasses replace the objectives.

    The real side's labels are smoothed (Salimans et al., 2016). The model has `latent`, `generator(noise, labels)`,
    and `discriminator(images, labels)`, which returns scores and features. Fakes take the classes of the real rows.
    """

    # No loss of a GAN says which checkpoint is better.
    metrics: Mapping[str, Mode] = {}
    features: Features | None = None

    def __init__(self, model: nn.Module, settings: GanSettings, schema: ImageSchema) -> None:
        super().__init__(model, schema)
        self.settings = settings
        for name in ("latent", *settings.phases):
            if getattr(model, name, None) is None:
                raise SettingError(
                    "loss", f"needs a model with the attribute `{name}`. Add it, or use model.kind=dcgan."
                )

    def phases(self) -> list[Phase]:
        return [
            Phase(name, getattr(self.model, name), getattr(self, f"{name}_loss"), self.settings.repeats.get(name, 1))
            for name in self.settings.phases
        ]

    def loss(self, rows: Slice) -> Loss:
        """Returns the discriminator's loss, so that an evaluation shows how it does on images that it has not seen."""
        return self.discriminator_loss(rows)

    def evaluate(self, rows: Slice) -> Loss:
        """Also gathers the features of the real images, and of as many generated ones."""
        loss = self.loss(rows)
        if self.features is None:
            return loss
        real, labels = images_and_labels(rows)
        if real.min() < 0 or real.max() > 1:
            raise InputError("eval.features takes images from 0 to 1, and the Dataset gives others. Scale them so.")
        return replace(loss, gather={"real": self.features(real), "fake": self.features(self.generate(labels))})

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        return {**means, **distances(totals["real"], totals["fake"])} if "real" in totals else means

    def discriminator_loss(self, rows: Slice) -> Loss:
        real, labels = images_and_labels(rows)
        with torch.no_grad():
            fake = self.generate(labels)
        real_scores = self.score(real, labels)
        fake_scores = self.score(fake, labels)
        total, terms = self.discriminator_objective(real_scores, fake_scores)
        penalty, penalty_terms = self.penalty(real, fake, labels)
        scores = {"real_score": real_scores.sum(), "fake_score": fake_scores.sum()}
        return Loss(total + penalty, len(labels), scores | terms | penalty_terms)

    def generator_loss(self, rows: Slice) -> Loss:
        labels = rows["label"].long()
        return Loss(self.generator_objective(self.score(self.generate(labels), labels)), len(labels))

    def discriminator_objective(self, real_scores: Tensor, fake_scores: Tensor) -> tuple[Tensor, _Terms]:
        """Returns what the discriminator minimises, summed over the batch, and terms to report."""
        target = torch.full_like(real_scores, 1 - self.settings.real_smoothing)
        real = F.binary_cross_entropy_with_logits(real_scores, target, reduction="sum")
        fake = F.softplus(fake_scores).sum()
        return real + fake, {"real_loss": real, "fake_loss": fake}

    def penalty(self, real: Tensor, fake: Tensor, labels: Tensor) -> tuple[Tensor | float, _Terms]:
        """Returns a further loss for the discriminator, which needs the images themselves, and terms to report."""
        return 0.0, {}

    def generator_objective(self, fake_scores: Tensor) -> Tensor:
        """Returns what the generator minimises, summed over the batch."""
        return F.softplus(-fake_scores).sum()

    def score(self, images: Tensor, labels: Tensor) -> Tensor:
        """Returns the discriminator's scores (batch,) for images (batch, channels, height, width)."""
        scores: Tensor = self.networks.discriminator(images, labels)[0].flatten().float()
        return scores

    def samples(self, review: Review) -> dict[str, Sample]:
        # Every evaluation draws the same noise, so the grids can be compared.
        return {"grid": self.grid()}


class WassersteinGan(Gan):
    """Trains a Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017)."""

    def discriminator_objective(self, real_scores: Tensor, fake_scores: Tensor) -> tuple[Tensor, _Terms]:
        distance = (real_scores - fake_scores).sum()
        return -distance, {"distance": distance}

    def penalty(self, real: Tensor, fake: Tensor, labels: Tensor) -> tuple[Tensor | float, _Terms]:
        # The penalty is differentiated twice, which a compiled graph cannot be.
        with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            mixed = torch.lerp(real, fake, torch.rand(len(real), 1, 1, 1, device=real.device)).requires_grad_()
            (gradient,) = torch.autograd.grad(self.score(mixed, labels).sum(), mixed, create_graph=self.model.training)
        penalty = (torch.linalg.vector_norm(gradient, dim=(1, 2, 3)) - 1).square().sum()
        return self.settings.penalty_weight * penalty, {"penalty": penalty}

    def generator_objective(self, fake_scores: Tensor) -> Tensor:
        return -fake_scores.sum()


class FisherGan(Gan):
    """Trains a Fisher GAN, whose augmented Lagrangian holds the scores' second moment to 1 (Mroueh and Sercu, 2017).

    The multiplier is a buffer of the model. Like BatchNorm's statistics it is saved with it, and follows slice 0.
    """

    def __init__(self, model: nn.Module, settings: GanSettings, schema: ImageSchema) -> None:
        super().__init__(model, settings, schema)
        model.register_buffer("multiplier", torch.zeros((), device=next(model.parameters()).device))

    def discriminator_objective(self, real_scores: Tensor, fake_scores: Tensor) -> tuple[Tensor, _Terms]:
        count = len(real_scores)
        rho = self.settings.rho
        multiplier = self.networks.multiplier.clone()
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

    def generator_objective(self, fake_scores: Tensor) -> Tensor:
        return -fake_scores.sum()


class VaeGan(Gan):
    """Trains a VAE whose reconstruction error is measured in a discriminator's features (Larsen et al., 2016)."""

    def penalty(self, real: Tensor, fake: Tensor, labels: Tensor) -> tuple[Tensor | float, _Terms]:
        """Makes the discriminator reject reconstructions too."""
        with torch.no_grad():
            reconstructions, _ = self._reconstruct(real, labels)
        loss = F.softplus(self.score(reconstructions, labels)).sum()
        return loss, {"rebuilt_loss": loss}

    def encoder_loss(self, rows: Slice) -> Loss:
        error, kl, _ = self._vae_terms(rows)
        return Loss(error + self.settings.kl_weight * kl, len(rows["label"]), {"reconstruction": error, "kl": kl})

    def generator_loss(self, rows: Slice) -> Loss:
        error, _, scores = self._vae_terms(rows)
        adversarial = super().generator_loss(rows).total + self.generator_objective(scores)
        terms = {"reconstruction": error, "adversarial": adversarial}
        return Loss(self.settings.reconstruction_weight * error + adversarial, len(scores), terms)

    def samples(self, review: Review) -> dict[str, Sample]:
        samples = super().samples(review)
        if review.example:
            real, labels = images_and_labels(review.example, GRID_COLUMNS)
            reconstructions, _ = self._reconstruct(real, labels)
            samples["reconstructions"] = image_grid(torch.cat([real, reconstructions]), len(real))
        return samples

    def _reconstruct(self, real: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Encodes and decodes the images. Also returns the KL divergence: a mean over latents, summed over rows."""
        mean, log_variance = self.networks.encoder(real, labels)[0].float().chunk(2, 1)  # each (batch, latent)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).mean(1).sum() / 2
        return self.networks.generator(latent, labels).float(), kl

    def _vae_terms(self, rows: Slice) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the error in the discriminator's features, the KL divergence, and the reconstructions' scores."""
        real, labels = images_and_labels(rows)
        with torch.no_grad():
            _, real_features = self.networks.discriminator(real, labels)
        reconstructions, kl = self._reconstruct(real, labels)
        scores, features = self.networks.discriminator(reconstructions, labels)
        error = (features.float() - real_features.float()).square().mean(1).sum()
        return error, kl, scores.flatten().float()


def gan_task(model: nn.Module, settings: GanSettings, schema: ImageSchema, evaluation: EvalSettings) -> Gan:
    """Builds the task that `task.loss` names."""
    tasks = {"non_saturating": Gan, "wgan_gp": WassersteinGan, "fisher": FisherGan, "vae_gan": VaeGan}
    task = tasks[settings.loss](model, settings, schema)
    if evaluation.features:
        task.features = Features(evaluation.features)
        task.metrics = {"fid": "min", "kid": "min"}
    return task
