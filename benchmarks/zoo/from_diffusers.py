"""diffusers' denoisers and autoencoders."""

import diffusers
import torch
import torch.nn.functional as F

import raytrain
from benchmarks.zoo.case import ADAMW, SGD, case
from benchmarks.zoo.datasets import CLASSES, Images

_WIDTHS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_AUTOENCODER = {**_WIDTHS, "down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
_LATENT_CHANNELS = 4
_PROMPT_WIDTH = 8


class Diffusion(raytrain.Task):
    """Trains a model to predict the noise that a scheduler has added to an image of a known class."""

    def __init__(self, model):
        super().__init__(model)
        self.scheduler = diffusers.DDPMScheduler()

    def loss(self, rows):
        images, labels = rows
        return self.denoising_loss(images, class_labels=labels)

    def denoising_loss(self, clean, **conditions):
        noise = torch.randn_like(clean)
        times = torch.randint(self.scheduler.config.num_train_timesteps, (len(clean),), device=clean.device)
        predicted = self.model(self.scheduler.add_noise(clean, noise, times), times, **conditions).sample
        return raytrain.Loss.mean(F.mse_loss(predicted, noise), len(clean))


class LatentDiffusion(Diffusion):
    """Denoises in the latent space of a frozen autoencoder, which the task holds."""

    def __init__(self, model):
        super().__init__(model)
        self.autoencoder = vae().requires_grad_(False).eval()

    def loss(self, rows):
        images, labels = rows
        latents = self.autoencoder.encode(images).latent_dist.sample()
        prompts = F.one_hot(torch.stack([labels, labels + 1], dim=1), _PROMPT_WIDTH).float()
        return self.denoising_loss(latents, encoder_hidden_states=prompts)


class Variational(raytrain.Task):
    """Trains an autoencoder on its reconstruction error and the divergence of its posterior."""

    def loss(self, rows):
        images, _ = rows
        posterior = self.model.encode(images).latent_dist
        error = F.mse_loss(self.model.decode(posterior.sample()).sample, images)
        divergence = posterior.kl().mean()
        return raytrain.Loss.mean(error + 1e-3 * divergence, len(images), divergence=divergence)


class Quantized(raytrain.Task):
    """Trains an autoencoder on its reconstruction error and its codebook's commitment loss."""

    def loss(self, rows):
        images, _ = rows
        decoded = self.model(images)
        return raytrain.Loss.mean(F.mse_loss(decoded.sample, images) + decoded.commit_loss, len(images))


@case(Diffusion, Images, ADAMW, size=8)
def unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return diffusers.UNet2DModel(8, **_WIDTHS, **blocks, dropout=0.1, num_class_embeds=CLASSES)


@case(LatentDiffusion, Images, ADAMW, size=16)
def latent_unet_checkpointed():
    model = diffusers.UNet2DConditionModel(
        8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=_PROMPT_WIDTH,
        attention_head_dim=2,
        **_WIDTHS,
    )
    model.enable_gradient_checkpointing()
    return model


@case(Diffusion, Images, ADAMW, size=8)
def dit():
    """It drops a tenth of the classes, for guidance without a classifier."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
    return diffusers.DiTTransformer2DModel(**sizes, in_channels=3, num_embeds_ada_norm=CLASSES)


@case(Variational, Images, SGD, size=16)
def vae():
    return diffusers.AutoencoderKL(**_AUTOENCODER, latent_channels=_LATENT_CHANNELS)


@case(Quantized, Images, ADAMW, size=16)
def vq_model():
    return diffusers.VQModel(**_AUTOENCODER, latent_channels=_LATENT_CHANNELS, num_vq_embeddings=16)
