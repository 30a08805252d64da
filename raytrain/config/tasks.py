"""The `task` section."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from raytrain.config.attacks import AttackSettings, PgdSettings
from raytrain.config.section import (
    Choice,
    Count,
    Custom,
    Factor,
    Fraction,
    NonNegative,
    Positive,
    SettingError,
    Share,
    Whole,
    one_message,
    suggestion,
)

ClassWeights = Annotated[
    Literal["balanced"] | dict[str, NonNegative],
    one_message("should be balanced, or weights of 0 or more by class, as in {cat: 2}."),
]


class AugmentationSettings(Choice):
    kind: str = ""


class CustomAugmentationSettings(AugmentationSettings, Custom):
    """Your own function or class, from a slice of images (rows, channels, height, width) between 0 and 1 to another."""


class TaskSettings(Choice):
    kind: str = "lm"
    data_kind: ClassVar[str | None] = None
    model_family: ClassVar[str | None] = None
    defaults: ClassVar[dict[str, Any]] = {}
    """What the other sections hold for this task, unless the config says otherwise."""

    def evaluation_attack(self, given: AttackSettings | None) -> AttackSettings | None:
        """`eval.attack`, completed."""
        if given:
            raise SettingError("eval.attack", f"is for classifiers, and this task is {self.kind}. Remove it.")
        return None


class LanguageSettings(TaskSettings):
    """Predicts the next token."""

    target = "raytrain.tasks.language:LanguageModelling"
    data_kind = "tokens"
    model_family = "language"
    kind: Literal["lm"] = "lm"
    window: Count = Field(64, description="Tokens in a row of the batch; how far gradients reach back.")
    sample_tokens: Whole = Field(200, description="The length of the sample written at each evaluation; 0 for none.")
    reverse: bool = Field(False, description="Read the text backwards.")
    variable_window: bool = Field(
        False, description="Draw each step's window around `window`, and scale the rate with it. For recurrent models."
    )
    activation_penalty: NonNegative = Field(
        0.0, description="α: the weight of the mean square of the last layer's output, after dropout."
    )
    temporal_penalty: NonNegative = Field(
        0.0, description="β: the weight of the mean square of that output's change between tokens, before dropout."
    )


class ClassifierSettings(TaskSettings):
    """Predicts an image's class."""

    target = "raytrain.tasks.classifier:Classification"
    data_kind = "images"
    model_family = "classifier"
    defaults: ClassVar = {"data": {"kind": "images"}, "model": {"kind": "resnet"}}
    kind: Literal["classifier"] = "classifier"
    crop_padding: Whole = Field(0, description="Train on random crops from the image padded by this many black pixels.")
    flip: bool = Field(False, description="Mirror half of the training images.")
    resized_crop: Factor | None = Field(
        None, description="Train on random parts of an image, of this share of its area or more, scaled to full size."
    )
    color_jitter: Share = Field(0.0, description="Brightness, contrast and saturation each vary by up to this share.")
    mixup: NonNegative = Field(0.0, description="Blend pairs of images and labels, in shares from Beta(this, this).")
    augmentation: AugmentationSettings | None = None
    label_smoothing: Share = Field(0.0, description="The share of the target that is spread over all classes.")
    class_weights: ClassWeights | None = Field(
        None, description="`balanced`, or weights by class name (1 for the rest). They are scaled to average 1."
    )

    def evaluation_attack(self, given: AttackSettings | None) -> AttackSettings | None:
        if given:
            given.require_usable("eval.attack")
        return given


class AdversarialSettings(ClassifierSettings):
    """A classifier that trains on attacked images."""

    target = "raytrain.tasks.adversarial:AdversarialTraining"
    kind: Literal["adversarial"] = "adversarial"  # type: ignore[assignment]
    attack: AttackSettings
    loss: Literal["cross_entropy", "trades"] = Field("cross_entropy", description="`trades` is Zhang et al.'s (2019).")
    clean_weight: Fraction = Field(0.0, description="With `cross_entropy`, the clean images' share of the loss.")
    trades_beta: Positive = Field(
        6, description="With `trades`, the weight of the divergence from the clean prediction."
    )
    ramp_epochs: NonNegative = Field(0, description="Epochs over which ε and the step size rise in a line from 0.")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.attack.require_usable("attack")
        if self.mixup:
            raise SettingError("mixup", "does not go with attacks, which need one true class for an image. Remove it.")
        if self.loss == "trades" and self.clean_weight:
            raise SettingError("clean_weight", "does nothing with task.loss=trades. Use task.trades_beta.")
        return self

    def evaluation_attack(self, given: AttackSettings | None) -> AttackSettings | None:
        """PGD by default: a model that was trained with one step can resist that step, and nothing else."""
        attack = given or PgdSettings()
        inherited = {key: getattr(self.attack, key) for key in ("epsilon", "norm") if getattr(attack, key) is None}
        return super().evaluation_attack(attack.model_copy(update=inherited))


class GanSettings(TaskSettings):
    """A generative adversarial network. Its phases are `discriminator`, `generator` and, in a VAE-GAN, `encoder`."""

    target = "raytrain.tasks.gan:gan_task"
    data_kind = "images"
    model_family = "gan"
    defaults: ClassVar = {
        "data": {"kind": "images"},
        "model": {"kind": "dcgan"},
        "optimizer": {"kind": "adam", "lr": 2e-4, "betas": [0.5, 0.999]},
    }
    kind: Literal["gan"] = "gan"
    loss: Literal["non_saturating", "wgan_gp", "fisher", "vae_gan"] = Field("non_saturating", description="The game.")
    repeats: dict[str, Count] = Field({}, description="For a phase's name, its updates in each step. The rest have 1.")
    real_smoothing: Share = Field(
        0.1, description="With `non_saturating` and `vae_gan`, a real image's target is 1 less this."
    )
    penalty_weight: NonNegative = Field(10, description="With `wgan_gp`, the weight of the gradient penalty.")
    rho: Positive = Field(0.01, description="With `fisher`, the weight of the penalty and the rate of the multiplier.")
    reconstruction_weight: NonNegative = Field(
        5, description="With `vae_gan`, the weight of the reconstruction error in the generator's loss."
    )
    kl_weight: NonNegative = Field(0.1, description="With `vae_gan`, the weight of the encoder's mean KL divergence.")

    @property
    def phases(self) -> tuple[str, ...]:
        return ("discriminator", "encoder", "generator") if self.loss == "vae_gan" else ("discriminator", "generator")

    @model_validator(mode="after")
    def _known_phases(self) -> Self:
        for name in self.repeats.keys() - self.phases:
            raise SettingError(f"repeats.{name}", f"is not a phase of this task. {suggestion(name, self.phases)}")
        return self


class CustomTaskSettings(TaskSettings, Custom):
    """Your own `raytrain.Task`, called with the model and `args`."""

    def evaluation_attack(self, given: AttackSettings | None) -> AttackSettings | None:
        return given
