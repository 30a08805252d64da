"""The `model` section."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raytrain.config.fields import Arguments, Count, Positive, Share, Side, Text, Texts
from raytrain.config.section import Choice, Custom, Section, SettingError
from raytrain.config.tasks import CausalSettings, GanEncoderSettings, GanSettings, TaskSettings


class LoraSettings(Section):
    """Freezes the model, and trains low-rank adapters on its linear layers (Hu et al., 2021). It needs `peft`."""

    rank: Annotated[Count, Field(le=4096)] = Field(16, description="The rank of each adapter.")
    alpha: Positive | None = Field(
        None, description="An adapter's output is multiplied by this over `rank`. Unset: twice the rank."
    )
    dropout: Share = Field(0.0, description="The dropout rate on an adapter's input.")
    include: Texts = Field(
        [],
        description="The layers to adapt, or modules that hold them: by the whole name or its end, as in `q_proj`, "
        "with `*` as a wildcard. Unset: all linear layers but a language model's output layer.",
    )
    trainable: Texts = Field(
        [], description="Modules to train in full, written like `include`. A new head always trains in full."
    )

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / self.rank


def _switched(value: Any) -> Any:
    """Lets true stand for a section's defaults, and false for its absence."""
    if isinstance(value, bool):
        return {} if value else None
    return value


class ModelSettings(Choice):
    """The network to train."""

    kind: str = "lstm"
    lora: Annotated[LoraSettings | None, BeforeValidator(_switched)] = None
    family: ClassVar[str | None] = None
    """What it is a model of. A built-in task takes only the family that its `model_family` names."""
    package: ClassVar[str | None] = None
    """The optional package that builds it from a published name. Checkpoints hold such a model's architecture."""

    def completed_for(self, task: TaskSettings) -> Self:
        """Returns these settings with the keys that follow from the task filled in."""
        return self

    def base(self) -> str | None:
        """Returns the published model that it is built from: a name on a hub, or a folder's path."""
        return None


class _LanguageModelSettings(ModelSettings):
    """The keys that the recurrent models and the transformer share."""

    family = "language"
    hidden: Count = Field(256, description="The width of the embedding and of each layer.")
    layers: Count = Field(2, description="The number of layers.")
    dropout: Share = Field(0.0, description="The dropout rate after the embedding and in each layer.")
    tied: bool = Field(False, description="Share the embedding's weights with the output layer.")


class RecurrentSettings(_LanguageModelSettings):
    """A recurrent language model. Its hidden state carries over from window to window, and is zeroed each epoch."""

    target = "raytrain.models.recurrent:RecurrentLanguageModel"
    kind: Literal["lstm", "gru", "rnn"] = "lstm"
    init_range: Positive | None = Field(
        None,
        description="Initialize every weight uniformly within ± this. Unset: torch's defaults, and ±0.1 for the "
        "embedding.",
    )


class AwdSettings(ModelSettings):
    """The weight-dropped LSTM and QRNN of Merity, Keskar and Socher (2018). Their state carries like an LSTM's."""

    target = "raytrain.models.awd:AwdLanguageModel"
    family = "language"
    kind: Literal["awd_lstm", "qrnn"] = "awd_lstm"
    embedding: Count = Field(400, description="The width of the embedding and of the last layer.")
    hidden: Count = Field(1150, description="The width of the other layers.")
    layers: Count = Field(3, description="The number of layers.")
    tied: bool = Field(True, description="Share the embedding's weights with the output layer.")
    dropout: Share = Field(
        0.4, description="The dropout rate on the last layer's output. A row keeps one mask for its whole window."
    )
    input_dropout: Share = Field(0.4, description="The same kind of dropout, on the embedded input.")
    layer_dropout: Share = Field(0.25, description="The same kind of dropout, between layers.")
    embedding_dropout: Share = Field(
        0.1, description="The share of the vocabulary whose vectors are zeroed, drawn anew for each slice."
    )
    weight_drop: Share = Field(
        0.5, description="The dropout rate on an LSTM's recurrent weights, or on a QRNN's gate weights."
    )


class _AttentionSettings(_LanguageModelSettings):
    """The keys that the two transformers share."""

    heads: Count = Field(4, description="The number of attention heads, which must divide `hidden`.")
    context: Count | None = Field(None, description="The most tokens that it can attend to. Unset: `task.window`.")

    @model_validator(mode="after")
    def _heads_divide_hidden(self) -> Self:
        if self.hidden % self.heads:
            key = "heads" if "heads" in self.model_fields_set else "hidden"
            raise SettingError(key, f"does not fit: hidden={self.hidden} must be a multiple of heads={self.heads}.")
        return self

    def completed_for(self, task: TaskSettings) -> Self:
        window = task.window if isinstance(task, CausalSettings) else None
        if self.context is None and window is None:
            raise SettingError("model.context", "must be set when the task has no window.")
        if self.context and window and self.context < window:
            raise SettingError("model.context", f"must be at least task.window, which is {window}.")
        return self.model_copy(update={"context": self.context or window})


class TransformerSettings(_AttentionSettings):
    """A causal transformer in the style of GPT-2."""

    target = "raytrain.models.transformer:Transformer"
    kind: Literal["transformer"] = "transformer"
    bias: bool = Field(False, description="Give linear layers and norms a bias.")
    positions: Literal["learned", "rotary"] = Field(
        "learned",
        description="How positions are encoded. `learned` adds a vector for each position, and `rotary` rotates "
        "queries and keys.",
    )

    @model_validator(mode="after")
    def _heads_can_rotate(self) -> Self:
        width = self.hidden // self.heads
        if self.positions == "rotary" and width % 2:
            raise SettingError("positions", f"cannot be rotary with heads {width} wide. Make hidden / heads even.")
        return self


class LlamaSettings(_AttentionSettings):
    """A causal transformer in the style of Llama: RMSNorm, SwiGLU, rotary positions and grouped queries."""

    target = "raytrain.models.llama:Llama"
    kind: Literal["llama"] = "llama"
    kv_heads: Count | None = Field(
        None, description="The number of key and value heads, which must divide `heads`. Unset: `heads`."
    )
    mlp_hidden: Count | None = Field(
        None, description="The width of each MLP. Unset: 8/3 of `hidden`, rounded up to a multiple of 64."
    )
    rotary_base: Annotated[Positive, Field(gt=1)] = Field(
        10_000, description="The base of the rotary frequencies. A larger one suits a longer context."
    )

    @model_validator(mode="after")
    def _heads_can_rotate_and_group(self) -> Self:
        if (width := self.hidden // self.heads) % 2:
            key = "heads" if "heads" in self.model_fields_set else "hidden"
            raise SettingError(key, f"makes heads {width} wide, which cannot be rotated. Make hidden / heads even.")
        if self.heads % (self.kv_heads or 1):
            raise SettingError("kv_heads", f"does not fit: heads={self.heads} must be a multiple of {self.kv_heads}.")
        return self

    @property
    def mlp_width(self) -> int:
        return self.mlp_hidden or 64 * math.ceil(self.hidden / 24)


class _ClassifierModelSettings(ModelSettings):
    """Marks the models that the classifier tasks can train."""

    family = "classifier"


def _depth(remainder: int) -> AfterValidator:
    """Makes a validator for a depth that must have the form 6n + `remainder`."""

    def check(layers: int) -> int:
        if layers < 6 + remainder or layers % 6 != remainder:
            nearest = max(1, round((layers - remainder) / 6)) * 6 + remainder
            raise ValueError(f"cannot be {layers}: this model's depth is 6n+{remainder}, such as {nearest}.")
        return layers

    return AfterValidator(check)


class ResNetSettings(_ClassifierModelSettings):
    """The CIFAR ResNet of He et al. (2016), with shortcuts that have no parameters."""

    target = "raytrain.models.resnet:ResNet"
    kind: Literal["resnet"] = "resnet"
    layers: Annotated[Count, _depth(2)] = Field(20, description="The depth, which must have the form 6n+2.")
    width: Count = Field(16, description="The channels in the first stage. They double in each of the next two.")


class PreActivationSettings(_ClassifierModelSettings):
    """The pre-activation ResNet-18, with a stem for small images."""

    target = "raytrain.models.preactivation:preactivation_resnet18"
    kind: Literal["preact_resnet"] = "preact_resnet"
    layers: Literal[18] = Field(18, description="The depth.")
    width: Count = Field(64, description="The channels in the first stage. They double in each of the next three.")


class WideResNetSettings(_ClassifierModelSettings):
    """The wide ResNet of Zagoruyko and Komodakis (2016)."""

    target = "raytrain.models.preactivation:wide_resnet"
    kind: Literal["wide_resnet"] = "wide_resnet"
    layers: Annotated[Count, _depth(4)] = Field(28, description="The depth, which must have the form 6n+4.")
    widen: Count = Field(10, description="The stages have 16, 32 and 64 times this many channels.")
    dropout: Share = Field(0.0, description="The dropout rate between a block's two convolutions.")


class ConvNetSettings(_ClassifierModelSettings):
    """Two 4×4 convolutions with stride 2, and one hidden layer: the small MNIST net of Wong et al. (2020)."""

    target = "raytrain.models.convnet:ConvNet"
    kind: Literal["convnet"] = "convnet"
    width: Count = Field(16, description="The channels of the first convolution. The second has twice as many.")
    hidden: Count = Field(100, description="The units in the hidden layer.")


class SoftmaxSettings(_ClassifierModelSettings):
    """Softmax regression: one linear layer, on pixels, a table's columns or a Dataset's features."""

    target = "raytrain.models.features:softmax_regression"
    kind: Literal["softmax"] = "softmax"


class SentenceLstmSettings(_ClassifierModelSettings):
    """A bidirectional LSTM over a text's words. The two of a pair share it, and meet as in Tai et al. (2015)."""

    target = "raytrain.models.sentence_lstm:SentenceLstm"
    kind: Literal["sentence_lstm"] = "sentence_lstm"
    embedding: Count = Field(50, description="The width of the word vectors.")
    hidden: Count = Field(150, description="The width of each direction, and of the layer that reads the result.")
    dropout: Share = Field(0.0, description="The dropout rate on the word vectors.")


class DcganSettings(ModelSettings):
    """A generator and a discriminator in the style of Radford et al. (2016)."""

    target = "raytrain.models.dcgan:Dcgan"
    family = "gan"
    kind: Literal["dcgan"] = "dcgan"
    width: Count = Field(
        64, description="The channels of the layers next to the image. They double at each halving of its size."
    )
    latent: Count = Field(64, description="The length of the noise vector that the generator starts from.")
    conditional: bool = Field(False, description="Give each network the image's class as an input.")
    norm: Literal["batch", "spectral", "none"] | None = Field(
        None,
        description="The discriminator's normalization: `batch`, `spectral` or `none`. Unset: `none` with "
        "`task.loss=wgan_gp`, and otherwise `batch`.",
    )
    encoder: bool | None = Field(
        None, description="Add a network that maps an image to a latent vector. Unset: only if the task trains one."
    )

    def completed_for(self, task: TaskSettings) -> Self:
        loss = task.loss if isinstance(task, GanSettings) else None
        if loss == "wgan_gp" and self.norm == "batch":
            problem = "cannot be batch with wgan_gp, whose penalty is for one image at a time"
            raise SettingError("model.norm", f"{problem}. Use none or spectral.")
        trains_encoder = loss == "vae_gan" or isinstance(task, GanEncoderSettings)
        if trains_encoder and self.encoder is False:
            raise SettingError("model.encoder", "cannot be false, since the task trains one. Remove it.")
        norm = self.norm or ("none" if loss == "wgan_gp" else "batch")
        return self.model_copy(update={"norm": norm, "encoder": self.encoder or trains_encoder})


class HuggingFaceSettings(ModelSettings):
    """A language model, a text encoder or an image classifier from Hugging Face. It needs `transformers`."""

    target = "raytrain.models.huggingface:huggingface_model"
    package = "transformers"
    kind: Literal["huggingface"] = "huggingface"
    name: Text = Field(
        description="A model's name on the hub, with `@REVISION` to pin it, or a folder that holds a model."
    )
    pretrained: bool = Field(True, description="Start from its weights. If false, only its architecture is used.")
    size: Side | None = Field(
        None, description="The side of the square that images are scaled to, in pixels. Unset: the model's own."
    )
    args: Arguments = Field({}, description="Changes to its `config.json`, such as a dropout rate.")

    def completed_for(self, task: TaskSettings) -> Self:
        if task.model_family == "gan":
            raise SettingError("model.kind", "cannot be huggingface for a GAN. Use dcgan, or a model of your own.")
        return self

    def base(self) -> str:
        return self.name


class TimmSettings(ModelSettings):
    """An image classifier from timm, with a new head for the data's classes. It needs the `timm` package."""

    target = "raytrain.models.timm:timm_model"
    package = "timm"
    kind: Literal["timm"] = "timm"
    name: Text = Field(
        description="A name that timm knows, as in `resnet18.a1_in1k`, `hf-hub:NAME` or `local-dir:PATH`."
    )
    pretrained: bool | None = Field(None, description="Start from its weights. Unset: if the name has any.")
    size: Side | None = Field(
        None,
        description="The side of the square that images are scaled to, in pixels. Unset: the model's own, except "
        "that a Dataset's images keep theirs.",
    )
    args: Arguments = Field({}, description="More arguments for `timm.create_model`, such as `drop_path_rate`.")

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        reasons = {
            "num_classes": "follows from the data's classes. Remove it.",
            "in_chans": "follows from the data's channels. Remove it.",
            "features_only": "would leave the model without a head. Wrap it in a model of your own.",
            "pretrained": "is set as model.pretrained. Move it there.",
            "img_size": "is set as model.size. Move it there.",
        }
        for key in self.args:
            if key in reasons:
                raise SettingError(f"args.{key}", reasons[key])
        return self

    def completed_for(self, task: TaskSettings) -> Self:
        if task.model_family not in (None, "classifier"):
            raise SettingError("model.kind", f"cannot be timm for task.kind={task.kind}. Set task.kind=classifier.")
        return self

    def base(self) -> str:
        return self.name.removeprefix("local-dir:")


class CustomModelSettings(ModelSettings, Custom):
    """Your own `torch.nn.Module`, called with `args`."""
