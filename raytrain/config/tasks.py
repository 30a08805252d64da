"""The `task` section."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from raytrain.config.attacks import AttackSettings, PgdSettings
from raytrain.config.fields import Count, Factor, Fraction, NonNegative, Positive, Share, Whole, one_message
from raytrain.config.section import Choice, Custom, SettingError, suggestion

ClassWeights = Annotated[
    Literal["balanced"] | dict[str, NonNegative],
    one_message("should be balanced, or weights of 0 or more by class, as in {cat: 2}."),
]


class AugmentationSettings(Choice):
    """An augmentation of the training inputs that you write yourself."""

    kind: str = ""


class CustomAugmentationSettings(AugmentationSettings, Custom):
    """Your own function or class. It takes and returns a slice's input: for images, (rows, channels, height, width)."""


class TaskSettings(Choice):
    """What the model learns. The task decides the loss and the metrics."""

    kind: str = "lm"
    data_kind: ClassVar[str | None] = None
    other_data_kinds: ClassVar[tuple[str, ...]] = ()
    answers: ClassVar[str | None] = None
    """What it needs `data.answers` to be, if it reads texts."""
    takes_any_input: ClassVar[bool] = False
    """Whether, besides its `data_kind`, it takes any table or Dataset whose rows have labels."""
    model_family: ClassVar[str | None] = None
    defaults: ClassVar[dict[str, Any]] = {}
    """What the other sections hold for this task, unless the config says otherwise."""

    def require_suitable(self, data_kind: str) -> None:
        """Refuses those of its keys that this kind of data has no use for."""

    def evaluation_attack(self, given: AttackSettings | None) -> AttackSettings | None:
        """Returns `eval.attack` with its unset keys filled in, or refuses it for a task that has no use for it."""
        if given:
            raise SettingError("eval.attack", f"is for classifiers, and this task is {self.kind}. Remove it.")
        return None


class CausalSettings(TaskSettings):
    """The keys of every task that trains a causal language model."""

    model_family = "language"
    window: Count = Field(
        64,
        description="The sequence length: the tokens in each row of the batch, and so how far back gradients reach. "
        "For `chat` and `preferences` data it is the most that a row may have, and the default is 1,024.",
    )
    sample_tokens: Whole = Field(
        200, description="How many tokens of sample text are generated at each evaluation. 0 turns that off."
    )


class LanguageSettings(CausalSettings):
    """Language modelling: the model predicts the next token."""

    target = "raytrain.tasks.pairing:language_task"
    data_kind = "tokens"
    other_data_kinds = ("chat",)
    kind: Literal["lm"] = "lm"
    reverse: bool = Field(False, description="Read the text backwards.")
    variable_window: bool = Field(
        False,
        description="Draw each step's sequence length at random around `window`, and scale the learning rate with "
        "it. It is for recurrent models.",
    )
    activation_penalty: NonNegative = Field(
        0.0,
        description="AWD-LSTM's α: the weight in the loss of the mean square of the last "
        "layer's output, after dropout.",
    )
    temporal_penalty: NonNegative = Field(
        0.0,
        description="AWD-LSTM's β: the weight in the loss of the mean square of that output's change from token to "
        "token, before dropout.",
    )

    def require_suitable(self, data_kind: str) -> None:
        for key in ("reverse", "variable_window", "activation_penalty", "temporal_penalty"):
            if getattr(self, key) and data_kind != self.data_kind:
                raise SettingError(f"task.{key}", f"is for running text, and data.kind is {data_kind}. Remove it.")


class DpoSettings(CausalSettings):
    """Direct preference optimization (Rafailov et al., 2023). The reference is the model that the run starts from."""

    target = "raytrain.tasks.preferences:DirectPreferenceOptimization"
    data_kind = "preferences"
    defaults: ClassVar = {"data": {"kind": "preferences"}}
    kind: Literal["dpo"] = "dpo"
    beta: Positive = Field(0.1, description="How firmly the model is held to its reference.")


class ClassifierSettings(TaskSettings):
    """Classification: the model predicts the classes of an image, a text, a table's row or a Dataset's sample."""

    target = "raytrain.tasks.pairing:classifier_task"
    data_kind = "images"
    other_data_kinds: ClassVar[tuple[str, ...]] = ("texts",)
    answers = "classes"
    takes_any_input = True
    model_family = "classifier"
    defaults: ClassVar = {"data": {"kind": "images"}, "model": {"kind": "resnet"}}
    kind: Literal["classifier"] = "classifier"
    crop_padding: Whole = Field(
        0, description="Pad each training image with this many black pixels, and crop it back at a random place."
    )
    flip: bool = Field(False, description="Mirror a random half of the training images.")
    resized_crop: Factor | None = Field(
        None,
        description="Train on a random part of each image, scaled to full size. The part covers at least this share "
        "of the image's area.",
    )
    color_jitter: Share = Field(
        0.0, description="Vary brightness, contrast and saturation at random, each by up to this share."
    )
    mixup: NonNegative = Field(
        0.0,
        description="Mixup's α: pairs of inputs and their labels are blended in shares drawn from Beta(α, α). 0 "
        "turns it off.",
    )
    augmentation: AugmentationSettings | None = None
    label_smoothing: Share = Field(
        0.0,
        description="The share of the target that is spread over all classes, or with several labels over each "
        "class's yes and no.",
    )
    class_weights: ClassWeights | None = Field(
        None,
        description="Weights for the classes in the loss: `balanced`, or a mapping by class name (1 for the rest). "
        "They are scaled to average 1. With several labels they are not scaled, and weigh each class's positive rows.",
    )

    def evaluation_attack(self, given: AttackSettings | None) -> AttackSettings | None:
        if given:
            given.require_usable("eval.attack")
        return given


class AdversarialSettings(ClassifierSettings):
    """Adversarial training: a classifier learns from attacked images."""

    target = "raytrain.tasks.adversarial:AdversarialTraining"
    other_data_kinds = ()
    takes_any_input = False
    kind: Literal["adversarial"] = "adversarial"  # type: ignore[assignment]
    attack: AttackSettings
    loss: Literal["cross_entropy", "trades"] = Field(
        "cross_entropy", description="The training loss. `trades` is that of Zhang et al. (2019)."
    )
    clean_weight: Fraction = Field(0.0, description="With `cross_entropy`, the clean images' share of the loss.")
    trades_beta: Positive = Field(
        6, description="With `trades`, the weight of the divergence from the clean prediction."
    )
    ramp_epochs: NonNegative = Field(
        0, description="The epochs over which the attack's ε and step size rise linearly from 0."
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.attack.require_usable("attack")
        if isinstance(self.attack.epsilon, list):
            raise SettingError(
                "attack.epsilon", "must be one number. A list, for a curve, goes in eval.attack.epsilon."
            )
        if self.loss == "trades" and self.attack.kind not in ("fgsm", "pgd"):
            raise SettingError("attack.kind", f"cannot be {self.attack.kind} with task.loss=trades. Use pgd.")
        if self.mixup:
            raise SettingError("mixup", "does not go with attacks, which need one true class for an image. Remove it.")
        if self.loss == "trades" and self.clean_weight:
            raise SettingError("clean_weight", "does nothing with task.loss=trades. Use task.trades_beta.")
        return self

    def evaluation_attack(self, given: AttackSettings | None) -> AttackSettings | None:
        """Defaults to PGD, since a model that was trained with one step may resist that step and nothing else."""
        attack = given or PgdSettings()
        inherited = {key: getattr(self.attack, key) for key in ("epsilon", "norm") if getattr(attack, key) is None}
        return super().evaluation_attack(attack.model_copy(update=inherited))


class RegressionSettings(TaskSettings):
    """Regression: the model predicts a number for a text or a pair of texts, with the least squared error."""

    target = "raytrain.tasks.regression:Regression"
    data_kind = "texts"
    answers = "numbers"
    model_family = "classifier"
    defaults: ClassVar = {"data": {"kind": "texts"}}
    kind: Literal["regression"] = "regression"


class Seq2SeqSettings(TaskSettings):
    """Text to text: an encoder-decoder from transformers writes each text's target."""

    target = "raytrain.tasks.seq2seq:Seq2Seq"
    data_kind = "texts"
    answers = "texts"
    model_family = "seq2seq"
    defaults: ClassVar = {"data": {"kind": "texts"}}
    kind: Literal["seq2seq"] = "seq2seq"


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
    loss: Literal["non_saturating", "wgan_gp", "fisher", "vae_gan"] = Field(
        "non_saturating", description="The objective that the networks train on."
    )
    repeats: dict[str, Count] = Field(
        {},
        description="How many updates a phase makes in each step, as in `{discriminator: 5}`. A phase that is not "
        "listed makes one.",
    )
    real_smoothing: Share = Field(
        0.1,
        description="With `non_saturating` and `vae_gan`, the discriminator's target for a real image is 1 minus this.",
    )
    penalty_weight: NonNegative = Field(10, description="With `wgan_gp`, the weight of the gradient penalty.")
    rho: Positive = Field(
        0.01, description="With `fisher`, the weight of the penalty, and the learning rate of the Lagrange multiplier."
    )
    reconstruction_weight: NonNegative = Field(
        5, description="With `vae_gan`, the weight of the reconstruction error in the generator's loss."
    )
    kl_weight: NonNegative = Field(0.1, description="With `vae_gan`, the weight of the encoder's mean KL divergence.")

    @property
    def phases(self) -> tuple[str, ...]:
        return ("discriminator", "encoder", "generator") if self.loss == "vae_gan" else ("discriminator", "generator")

    @model_validator(mode="after")
    def _known_phases(self) -> Self:
        for name in self.repeats:
            if name not in self.phases:
                raise SettingError(f"repeats.{name}", f"is not a phase of this task. {suggestion(name, self.phases)}")
        return self


class GanEncoderSettings(TaskSettings):
    """Trains an encoder to invert the generator of a finished GAN, which `init.source` names and which stays frozen."""

    target = "raytrain.tasks.gan_encoder:GanEncoder"
    data_kind = "images"
    model_family = "gan"
    defaults: ClassVar = {"data": {"kind": "images"}, "model": {"kind": "dcgan"}}
    kind: Literal["gan_encoder"] = "gan_encoder"
    latent_weight: NonNegative = Field(
        0.01, description="The weight of the error in the noise that the encoder recovers from generated images."
    )


class CustomTaskSettings(TaskSettings, Custom):
    """Your own `raytrain.Task`, called with the model and `args`."""

    def evaluation_attack(self, given: AttackSettings | None) -> AttackSettings | None:
        return given
