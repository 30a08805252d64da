"""The `data` section."""

import codecs
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from raytrain.config.formats import TEXT_FORMATS
from raytrain.config.models import HuggingFaceSettings, ModelSettings
from raytrain.config.section import (
    LISTED,
    Arguments,
    Choice,
    Count,
    Custom,
    NonNegative,
    Positive,
    Reference,
    SettingError,
    Share,
    Side,
    Text,
    Texts,
    one_message,
    suggestion,
)
from raytrain.config.tasks import TaskSettings


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ValueError(f"cannot be {name!r}. Name a text encoding, such as utf-8, cp1252 or utf-16.") from None


def _known_format(name: str) -> str:
    if name not in TEXT_FORMATS:
        raise ValueError(f"cannot be {name!r}. {suggestion(name, TEXT_FORMATS)}")
    return name


Encoding = Annotated[Text, AfterValidator(known_encoding)]
Sources = Annotated[list[Text], Field(min_length=1), LISTED]
Sampling = Annotated[
    Literal["shuffled", "balanced", "weighted"] | dict[str, NonNegative],
    one_message("should be shuffled, balanced, weighted, or weights of 0 or more by class, as in {cat: 2}."),
]

SPLITS = ("train", "valid", "test")
# These say where and how prepared data is kept and read. They never change what it holds.
STORAGE_KEYS = ("dir", "cache_gb", "shard_mb", "part_mb", "workers", "loaders")
FITTED_TOKENIZERS = ("word", "char", "byte", "bpe")


class DataSettings(Choice):
    replaces: ClassVar = {"train": ("valid", "test")}
    usual_task: ClassVar[str | None] = None
    companions: ClassVar[str | None] = None
    """Names a function that finds the other files that a source brings with it, such as its labels."""
    kind: str = "tokens"
    train: Sources = Field(description="A file, folder, glob or URL, or a list of them.")
    valid: Sources | None = Field(None, description="Like `train`. Unset, a share of `train` is held out.")
    test: Sources | None = Field(None, description="Like `train`. The best checkpoint is scored on it at the end.")
    valid_fraction: Share = Field(0.05, description="The share of `train` held out when `valid` is unset; 0 for none.")
    valid_limit: Count = Field(1_000_000, description="The most tokens or examples to hold out.")
    dir: Text | None = Field(
        None, description="Where prepared data is kept. Unset: `./prepared`, or `prepared` beside a remote run folder."
    )
    shard_mb: Positive = Field(8, le=1024, description="The size of a shard, in MiB.")
    cache_gb: Positive = Field(20, description="The most remote shards to keep on each node, in GiB.")
    part_mb: Positive = Field(
        32, description="The input of one task of `prepare`, in MiB. Over two parts run in parallel."
    )
    workers: Count | None = Field(
        None, description="Ray tasks that prepare at once; 1 is this process. Unset: one for each CPU."
    )

    def fitted_to(self, task: TaskSettings, model: ModelSettings) -> Self:
        """With the unset keys that follow from the task and the model filled in."""
        if task.data_kind not in (None, self.kind):
            if self.usual_task is None:
                raise SettingError(
                    "task.kind", f"must name your own task for data.kind={self.kind}, as in model:MyTask."
                )
            raise SettingError("data.kind", f"must be {task.data_kind} for task.kind={task.kind}.")
        return self

    def given(self) -> dict[str, Any]:
        """The splits that are set."""
        return {split: value for split in SPLITS if (value := getattr(self, split)) is not None}

    def sources(self) -> dict[str, list[str]]:
        """The files that `prepare` reads."""
        return self.given()

    def held_out(self, total: int) -> int:
        """How many of `total` training rows go to validation."""
        if self.valid is not None:
            return 0
        return min(total - max(1, int(total * (1 - self.valid_fraction))), self.valid_limit)

    def content_values(self) -> dict[str, Any]:
        return {key: value for key, value in self.values().items() if key not in STORAGE_KEYS}


class TokenSettings(DataSettings):
    """Text, as one stream of tokens: plain, or in JSON Lines, CSV, Parquet or Arrow; compressed or not."""

    target = "raytrain.data.text.preparation:prepare_text"
    companions = "raytrain.data.text.tokenizers.existing:tokenizer_files"
    usual_task = "lm"
    replaces: ClassVar = {
        "train": ("valid", "test", "weights"),
        "tokenizer": ("vocabulary_size", "min_count", "end_token"),
        "template": ("text_column",),
        "text_column": ("template", "loss_on"),
    }
    kind: Literal["tokens"] = "tokens"
    tokenizer: Text = Field(
        "word",
        description="`word`, `char`, `byte` or `bpe`; or that of a `tokenizer.json`, a Hugging Face model or a run. "
        "A Hugging Face model brings its own.",
    )
    vocabulary_size: Annotated[Count, Field(ge=3, le=1 << 24)] | None = Field(
        None, description="The most tokens that `word` or `bpe` learns. Unset: all words, or 16,384 for `bpe`."
    )
    min_count: Count = Field(1, description="Rarer words become `<unk>`, and `bpe` merges no rarer pair.")
    end_token: Text | None = Field(None, description="Of an existing tokenizer. Unset: found in its files.")
    format: Annotated[Text, AfterValidator(_known_format)] | None = Field(
        None, description=f"`{'`, `'.join(TEXT_FORMATS)}`. Unset: by each file's name."
    )
    encoding: Encoding = Field("utf-8", description="The files' encoding, such as `cp1252` or `utf-16`.")
    document: Literal["file", "line"] = Field(
        "file", description="What ends with an end token in plain text. For `word` and `char` it is always a line."
    )
    keep_blank_lines: bool = Field(
        False, description="Every line of `word` or `char` text gets its end token, as WikiText's figures need."
    )
    text_column: Text | None = Field(None, description="In records. Unset: found by its name or type.")
    template: Text | None = Field(None, description="Joins columns, as in `Q: {question}\\nA: {answer}`.")
    loss_on: Texts = Field([], description="The columns of `template` that the loss is limited to.")
    bad_records: Literal["stop", "skip"] = Field("stop", description="`skip` counts them, and goes on.")
    weights: list[Positive] | None = Field(
        None, description="Mixes the entries of `train`: one share of the tokens for each."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        fields = [field for _, field in self.template_parts() if field]
        if self.template and (not fields or self.text_column):
            raise SettingError("template", "must name a column, as in {text}, and takes the place of data.text_column.")
        for name in set(self.loss_on) - set(fields):
            raise SettingError(
                "loss_on", f"has {name!r}, which data.template does not. Put {{{name}}} in the template."
            )
        if self.weights and len(self.weights) != len(self.train):
            raise SettingError(
                "weights", f"must have one number for each of the {len(self.train)} entries of data.train."
            )
        if self.vocabulary_size and self.tokenizer not in ("word", "bpe"):
            raise SettingError("vocabulary_size", "is only for the tokenizers word and bpe. Remove it.")
        if self.tokenizer == "bpe" and (self.vocabulary_size or 257) < 257:
            raise SettingError("vocabulary_size", "must be at least 257 for bpe: every byte, and the end token.")
        return self

    def template_parts(self) -> list[tuple[str, str | None]]:
        """Each piece of fixed text, with the column that follows it. A shell leaves \\n as two characters."""
        pieces = re.split(r"\{([^{}]+)\}(?!\})", (self.template or "").replace("\\n", "\n").replace("\\t", "\t"))
        literals = [piece.replace("{{", "{").replace("}}", "}") for piece in pieces[::2]]
        return list(zip(literals, [*pieces[1::2], None], strict=True)) if self.template else []

    def content_values(self) -> dict[str, Any]:
        return {**super().content_values(), "weights": bool(self.weights)}

    def fitted_to(self, task: TaskSettings, model: ModelSettings) -> Self:
        is_set = (
            isinstance(model, HuggingFaceSettings) and not model.pretrained and "tokenizer" in self.model_fields_set
        )
        if isinstance(model, HuggingFaceSettings) and self.tokenizer in FITTED_TOKENIZERS and not is_set:
            return super().fitted_to(task, model).model_copy(update={"tokenizer": model.name})
        return super().fitted_to(task, model)


class RowSettings(DataSettings):
    sampling: Sampling = Field(
        "shuffled",
        description="`shuffled` takes each row once an epoch. Rows are drawn with replacement if `balanced` by class, "
        "`weighted` by a weight of their own, or given weights by class name (1 for the rest).",
    )

    def content_values(self) -> dict[str, Any]:
        return {key: value for key, value in super().content_values().items() if key != "sampling"}


def _pair(value: Any) -> Any:
    if isinstance(value, str) and "x" in value.lower():
        raise ValueError(f"should be one number, or [height, width], not {value!r}.")
    return value if isinstance(value, list | tuple) else (value, value)


class ImageSettings(RowSettings):
    """Labelled images: folders, CSV, Parquet, IDX, CIFAR's binary archives or `.npz`."""

    target = "raytrain.data.images.preparation:prepare_images"
    companions = "raytrain.data.images.readers:companions"
    usual_task = "classifier"
    replaces: ClassVar = {"train": ("valid", "test", "classes")}
    kind: Literal["images"] = "images"
    valid_limit: Count = Field(10_000, description="The most examples to hold out.")
    size: Annotated[tuple[Side, Side], BeforeValidator(_pair)] | None = Field(
        None,
        description="One number, or `[height, width]`. Unset: the commonest size, shrunk to 224 at most, and for a "
        "Hugging Face model cropped to a square.",
    )
    channels: Literal[1, 3] | None = Field(None, description="1 or 3. Unset: 3 if any training image is in colour.")
    classes: Texts | None = Field(
        None, description="Names for the labels 0, 1, 2...: a list, or a file with one on each line."
    )
    image_column: Text | None = Field(None, description="In a table or `.npz`. Unset: found by its name or type.")
    label_column: Text | None = Field(None, description="Like `image_column`.")
    image_folder: Texts = Field(
        [], description="Where a labels CSV's images are: a folder, or several. Unset: beside the CSV."
    )
    encoding: Encoding = Field("utf-8", description="Of a CSV or a file of class names.")

    _square: bool = PrivateAttr(False)

    @property
    def square(self) -> bool:
        """Whether an unset size is a square. A Hugging Face model takes one, and its export can crop to no other."""
        return self._square

    def fitted_to(self, task: TaskSettings, model: ModelSettings) -> Self:
        fitted = super().fitted_to(task, model).model_copy()
        fitted._square = isinstance(model, HuggingFaceSettings) and self.size is None
        return fitted

    def content_values(self) -> dict[str, Any]:
        return super().content_values() | ({"square": True} if self._square else {})


def _named(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    return {str(name): name for name in (value if isinstance(value, list | tuple) else [value])}


class TableSettings(RowSettings):
    """Columns of Parquet, Arrow, CSV, JSON Lines or `.npz` files, as tensors."""

    target = "raytrain.data.tables.preparation:prepare_table"
    kind: Literal["table"] = "table"
    columns: Annotated[dict[str, Text | list[Text]], BeforeValidator(_named)] = Field(
        {}, description="A list of those to read; or for each tensor's name, a column or a list to join. Unset: all."
    )
    label_column: Text | None = Field(None, description="The one that holds the class.")
    weight_column: Text | None = Field(None, description="The one that `sampling: weighted` follows.")
    categories: Texts = Field([], description="Columns whose values are names, even where they look like numbers.")
    missing: Literal["refuse", "nan"] = Field("refuse", description="What to do with an empty cell among numbers.")
    encoding: Encoding = Field("utf-8", description="Of CSV and JSON Lines.")


SplitArguments = Annotated[Text | Arguments, one_message("should be a path, or a mapping of arguments.")]


class CustomDataSettings(RowSettings, Custom):
    """Your own map-style `Dataset`. A split is a path for its first argument, or a mapping of further `args`."""

    target = "raytrain.user_dataset.preparation:prepare_index"
    usual_task = "classifier"
    train: SplitArguments = Field({})  # type: ignore[assignment]
    valid: SplitArguments | None = Field(None)  # type: ignore[assignment]
    test: SplitArguments | None = Field(None)  # type: ignore[assignment]
    collate: Reference | None = Field(None, description="`module:name`. Unset: its `collate_fn` method, or torch's.")
    loaders: Annotated[int, Field(ge=0, le=256)] = Field(0, description="Processes that load for each worker.")
    labelled: bool | None = Field(None, description="Read each sample's class. Unset: as the task or `sampling` needs.")

    def fitted_to(self, task: TaskSettings, model: ModelSettings) -> Self:
        if task.data_kind not in (None, "images"):
            raise SettingError(
                "task.kind", f"cannot be {task.kind} with a Dataset of your own. Name a task of your own."
            )
        needed = task.data_kind == "images" or self.sampling not in ("shuffled", "weighted")
        return self.model_copy(update={"labelled": needed or bool(self.labelled)})

    def sources(self) -> dict[str, list[str]]:
        return {split: [] for split in self.given()}
