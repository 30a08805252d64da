"""An encoder that inverts the generator of a finished GAN."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from raytrain.config.section import SettingError
from raytrain.config.tasks import GanEncoderSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.tasks.gan import GRID_COLUMNS, Generation
from raytrain.tasks.pictures import image_grid
from raytrain.tasks.task import Loss, Mode, Phase, Review, Sample, Slice
from raytrain.tasks.transforms import images_and_labels


class GanEncoder(Generation):
    """Trains the model's `encoder` to find the noise from which its frozen `generator` would draw an image.

    A real image is compared with its reconstruction, pixel by pixel. For a generated one, the noise itself is known.
    """

    metrics: Mapping[str, Mode] = {"reconstruction": "min", "loss": "min"}
    needs_weights = ("generator",)

    def __init__(self, model: nn.Module, settings: GanEncoderSettings, schema: ImageSchema) -> None:
        super().__init__(model, schema)
        for name in ("latent", "generator", "encoder"):
            if getattr(model, name, None) is None:
                raise SettingError("kind", f"needs a model with the attribute `{name}`. Add it, or use dcgan.")
        self._latent_weight = settings.latent_weight
        model.requires_grad_(False).eval()
        self.networks.encoder.requires_grad_().train()

    def phases(self) -> list[Phase]:
        return [Phase("main", self.networks.encoder, self.loss)]

    def loss(self, rows: Slice) -> Loss:
        real, labels = images_and_labels(rows)
        noise = torch.randn(len(labels), self.networks.latent, device=labels.device)
        with torch.no_grad():
            fake = self.networks.generator(noise, labels).float()
        of_real, of_fake = self.encode(torch.cat([real, fake]), labels.repeat(2)).chunk(2)
        reconstruction = (self.networks.generator(of_real, labels).float() - real).square().mean((1, 2, 3)).sum()
        latent_error = (of_fake - noise).square().mean(1).sum()
        terms = {"reconstruction": reconstruction, "latent_error": latent_error}
        return Loss(reconstruction + self._latent_weight * latent_error, len(labels), terms)

    def encode(self, images: Tensor, labels: Tensor) -> Tensor:
        """Maps images to noise (batch, latent). Of an encoder that also gives a variance, that is the mean."""
        noise: Tensor = self.networks.encoder(images, labels)[0].float()[:, : self.networks.latent]
        return noise

    def samples(self, review: Review) -> dict[str, Sample]:
        if review.example is None:
            return {}
        real, labels = images_and_labels(review.example, GRID_COLUMNS)
        reconstructions = self.networks.generator(self.encode(real, labels), labels).float()
        return {"reconstructions": image_grid(torch.cat([real, reconstructions]), len(real))}
