"""The `data` section."""

import codecs
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from raytrain.config.fields import (
    LISTED,
    Arguments,
    Count,
    NonNegative,
    Positive,
    Reference,
    Share,
    Side,
    Text,
    Texts,
    as_list,
    one_message,
)
from raytrain.config.formats import TEXT_FORMATS
from raytrain.config.models import HuggingFaceSettings, ModelSettings
from raytrain.config.section import Choice, Custom, SettingError, suggestion
from raytrain.config.tasks import TaskSettings


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ValueError(f"cannot be {name!r}. Name a text encoding, such as utf-8, cp1252 or utf-16.") from None


def known_format(name: str) -> str:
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
    """The files to train and evaluate on, and how they are prepared into shards."""

    replaces: ClassVar = {"train": ("valid", "test")}
    default_task: ClassVar[str | None] = None
    defaults: ClassVar[dict[str, Any]] = {}
    """What the other sections hold for this data, unless the config says otherwise. It overrides the task's."""
    companions: ClassVar[str | None] = None
    """Names a function that finds the other files that a source brings with it, such as its labels."""
    selection: ClassVar[str | None] = None
    """If the files are read in place, this names a function that chooses them among those that are found."""
    kind: str = "tokens"
    train: Sources = Field(description="The training data: a file, folder, glob or URL, or a list of them.")
    valid: Sources | None = Field(
        None, description="The validation data, named like `train`. Unset: a share of `train` is held out."
    )
    test: Sources | None = Field(
        None, description="The test data, named like `train`. The best checkpoint is scored on it at the end."
    )
    valid_fraction: Share = Field(
        0.05, description="The share of `train` that is held out when `valid` is unset. 0 holds out nothing."
    )
    valid_limit: Count = Field(
        1_000_000, description="The most tokens or examples to hold out. For `images` the default is 10,000."
    )
    dir: Text | None = Field(
        None, description="Where prepared data is kept. Unset: `./prepared`, or `prepared` beside a remote run folder."
    )
    shard_mb: Positive = Field(8, le=1024, description="The size of one shard of prepared data, in MiB.")
    cache_gb: Positive = Field(20, description="The size of each node's cache of shards from remote storage, in GiB.")
    part_mb: Positive = Field(
        32,
        description="How much input one task of `prepare` reads, in MiB. Data of more than two such parts is "
        "prepared in parallel.",
    )
    workers: Count | None = Field(
        None,
        description="How many Ray tasks prepare data at once. With 1, the command's own process does it. Unset: one "
        "for each CPU.",
    )

    def completed_for(self, task: TaskSettings, model: ModelSettings) -> Self:
        """Returns these settings with the keys that follow from the task and the model filled in."""
        kinds = [task.data_kind, *task.other_data_kinds]
        if task.data_kind and self.kind not in kinds:
            raise SettingError("data.kind", f"must be {' or '.join(map(str, kinds))} for task.kind={task.kind}.")
        return self

    @property
    def is_preprocessed_by_user(self) -> bool:
        """Whether the user's code sizes and normalises images, as it would in a plain script."""
        return False

    def given(self) -> dict[str, Any]:
        """Returns the value of each split that is set."""
        return {split: getattr(self, split) for split in SPLITS if getattr(self, split) is not None}

    def sources(self) -> dict[str, list[str]]:
        """Returns the names of the files that `prepare` reads, by split."""
        return self.given()

    def held_out(self, total: int) -> int:
        """Counts how many of `total` training rows go to validation."""
        if self.valid is not None:
            return 0
        return min(total - max(1, int(total * (1 - self.valid_fraction))), self.valid_limit)

    def content_values(self) -> dict[str, Any]:
        """Returns the settings that decide what the prepared data holds. `sampling` and `pack` decide its reading."""
        return self.model_dump(mode="json", exclude={*STORAGE_KEYS, "sampling", "pack"}, serialize_as_any=True)


class TokenSettings(DataSettings):
    """Text, read as one stream of tokens from plain files, JSON Lines, CSV, Parquet or Arrow, compressed or not."""

    target = "raytrain.data.text.preparation:prepare_text"
    companions = "raytrain.data.text.tokenizers.existing:tokenizer_files"
    default_task = "lm"
    replaces: ClassVar = {
        "train": ("valid", "test", "weights"),
        "tokenizer": ("vocabulary_size", "min_count", "end_token"),
        "template": ("text_column",),
        "text_column": ("template", "loss_on"),
    }
    kind: Literal["tokens"] = "tokens"
    tokenizer: Text = Field(
        "word",
        description="`word`, `char`, `byte` or `bpe` makes a new tokenizer. To use an existing one, name a "
        "`tokenizer.json`, a Hugging Face model or a run. A Hugging Face model in `model` brings its own.",
    )
    vocabulary_size: Annotated[Count, Field(ge=3, le=1 << 24)] | None = Field(
        None, description="The most tokens that `word` or `bpe` learns. Unset: all words, or 16,384 for `bpe`."
    )
    min_count: Count = Field(
        1, description="Words that occur less often than this become `<unk>`, and `bpe` merges no pair that is rarer."
    )
    end_token: Text | None = Field(
        None,
        description="The token that ends a document, for an existing tokenizer. Unset: found in the tokenizer's files.",
    )
    format: Annotated[Text, AfterValidator(known_format)] | None = Field(
        None, description=f"The files' format: `{'`, `'.join(TEXT_FORMATS)}`. Unset: told by each file's name."
    )
    encoding: Encoding = Field("utf-8", description="The files' encoding, such as `cp1252` or `utf-16`.")
    document: Literal["file", "line"] = Field(
        "file",
        description="What counts as one document in plain text, and so is followed by an end token. For `word` and "
        "`char` it is always a line.",
    )
    keep_blank_lines: bool = Field(
        False,
        description="Give blank lines an end token too, with `word` or `char`. WikiText's published figures need this.",
    )
    text_column: Text | None = Field(
        None, description="The column that holds the text, in files of records. Unset: found by its name or type."
    )
    template: Text | None = Field(
        None, description="Builds each document from several columns, as in `Q: {question}\\nA: {answer}`."
    )
    loss_on: Texts = Field([], description="Limits the loss to the tokens of these columns of `template`.")
    bad_records: Literal["stop", "skip"] = Field(
        "stop", description="What to do with a record that cannot be read. `skip` counts it and goes on."
    )
    weights: list[Positive] | None = Field(
        None, description="Mixes the entries of `train` in these proportions of tokens. Give one number for each entry."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        fields = [field for _, field in self.template_parts() if field]
        if self.template and (not fields or self.text_column):
            raise SettingError("template", "must name a column, as in {text}, and takes the place of data.text_column.")
        for name in self.loss_on:
            if name not in fields:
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
        """Splits `template` into pieces of fixed text, each with the column that follows it."""
        if not self.template:
            return []
        template = self.template.replace("\\n", "\n").replace("\\t", "\t")  # A shell leaves each as two characters.
        pieces = re.split(r"\{([^{}]+)\}(?!\})", template)
        literals = [piece.replace("{{", "{").replace("}}", "}") for piece in pieces[::2]]
        return list(zip(literals, [*pieces[1::2], None], strict=True))

    def content_values(self) -> dict[str, Any]:
        return {**super().content_values(), "weights": bool(self.weights)}

    def completed_for(self, task: TaskSettings, model: ModelSettings) -> Self:
        completed = super().completed_for(task, model)
        if not isinstance(model, HuggingFaceSettings) or self.tokenizer not in FITTED_TOKENIZERS:
            return completed
        # A Hugging Face model brings its tokenizer. Only one that starts from random weights may be given another.
        if not model.pretrained and "tokenizer" in self.model_fields_set:
            return completed
        return completed.model_copy(update={"tokenizer": model.name})


class RowSettings(DataSettings):
    """The keys of every kind of data that consists of separate examples."""

    sampling: Sampling = Field(
        "shuffled",
        description="How training rows are chosen. `shuffled` takes each row once in an epoch. The other choices "
        "draw with replacement: `balanced` makes all classes equally likely, `weighted` follows each row's own "
        "weight, and a mapping such as `{cat: 2}` gives weights by class name (1 for the rest).",
    )
    multi_label: bool | None = Field(
        None,
        description="Whether a row may have several classes, or none. Unset: if the labels plainly show it, as "
        "`cat;indoor`, lists and multi-hot vectors do. `true` also splits labels at commas or spaces, and `false` "
        "takes each as it is written.",
    )

    _for_built_in_task: bool = PrivateAttr(False)

    @property
    def for_built_in_task(self) -> bool:
        """Whether the task is raytrain's. That knows of the rows only what preparing them has found out."""
        return self._for_built_in_task

    def content_values(self) -> dict[str, Any]:
        values = super().content_values()
        if self.multi_label is None:  # So that the stamps in a store of prepared data still match.
            del values["multi_label"]
        return values


def _pair(value: Any) -> Any:
    if isinstance(value, str) and "x" in value.lower():
        raise ValueError(f"should be one number, or [height, width], not {value!r}.")
    return value if isinstance(value, list | tuple) else (value, value)


class PictureSettings(RowSettings):
    """The keys of every kind of data whose images raytrain decodes."""

    default_task = "classifier"
    replaces: ClassVar = {"train": ("valid", "test", "classes")}
    valid_limit: Count = Field(10_000, description="The most examples to hold out.")
    size: Annotated[tuple[Side, Side], BeforeValidator(_pair)] | None = Field(
        None,
        description="The size that images are scaled to, in pixels: one number, or `[height, width]`. Unset: the "
        "commonest size, shrunk to 224 at most, and cropped to a square for a model from Hugging Face or timm.",
    )
    channels: Literal[1, 3] | None = Field(
        None, description="The number of colour channels, 1 or 3. Unset: 3 if any training image is in colour."
    )
    classes: Texts | None = Field(
        None, description="The names of the labels 0, 1, 2 and so on: a list, or a file with one name on each line."
    )
    encoding: Encoding = Field("utf-8", description="The text encoding of a CSV, or of a file of class names.")

    _square: bool = PrivateAttr(False)

    @property
    def square(self) -> bool:
        """Whether an unset size is a square. A published model takes one, and its export may crop to no other."""
        return self._square

    def content_values(self) -> dict[str, Any]:
        values = super().content_values()
        if self._square:
            values["square"] = True
        return values

    def _squared_for(self, model: ModelSettings) -> Self:
        completed = self.model_copy()
        completed._square = model.package is not None and self.size is None
        return completed


class ImageSettings(PictureSettings):
    """Labelled images, from folders, CSV, Parquet, IDX, CIFAR's binary archives or `.npz`."""

    target = "raytrain.data.images.preparation:prepare_images"
    companions = "raytrain.data.images.readers:companions"
    kind: Literal["images"] = "images"
    image_column: Text | None = Field(
        None,
        description="The column of a table, or the array of an `.npz`, that holds the images. Unset: found by its "
        "name or type.",
    )
    label_column: Text | None = Field(
        None, description="The column or array that holds the labels. Unset: found like `image_column`."
    )
    image_folder: Texts = Field(
        [], description="The folder, or folders, with the images that a CSV of labels names. Unset: beside the CSV."
    )

    def completed_for(self, task: TaskSettings, model: ModelSettings) -> Self:
        return super().completed_for(task, model)._squared_for(model)


def _by_tensor_name(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    return {str(name): name for name in as_list(value)}


class TableSettings(RowSettings):
    """Columns of Parquet, Arrow, CSV, JSON Lines or `.npz` files, read as tensors."""

    target = "raytrain.data.tables.preparation:prepare_table"
    default_task = "classifier"
    kind: Literal["table"] = "table"
    columns: Annotated[dict[str, Text | list[Text]], BeforeValidator(_by_tensor_name)] = Field(
        {},
        description="The columns to read, as a list. Or a mapping from each tensor's name to its column, or to a "
        "list of columns to join. Unset: all columns.",
    )
    label_column: Text | None = Field(None, description="The column that holds each row's class or classes.")
    weight_column: Text | None = Field(
        None, description="The column that holds each row's weight, for `sampling: weighted`."
    )
    categories: Texts = Field(
        [], description="The columns whose values are names of categories, even where they look like numbers."
    )
    missing: Literal["refuse", "nan"] = Field(
        "refuse", description="What to do with an empty cell in a column of numbers."
    )
    encoding: Encoding = Field("utf-8", description="The text encoding of CSV and JSON Lines files.")

    def completed_for(self, task: TaskSettings, model: ModelSettings) -> Self:
        if not task.takes_any_input:
            return super().completed_for(task, model)
        if not self.label_column:
            raise SettingError(
                "data.label_column", "must name the classifier's labels. If there are none, name your own task.kind."
            )
        completed = self.model_copy()
        completed._for_built_in_task = True
        return completed

    def content_values(self) -> dict[str, Any]:
        values = super().content_values()
        if self._for_built_in_task:
            values["statistics"] = True
        return values


class LoadingSettings(RowSettings):
    """The keys of every kind of data whose samples are loaded as training goes."""

    collate: Reference | None = Field(
        None,
        description="The `module:name` of a function that joins samples into a batch. Unset: a Dataset's "
        "`collate_fn` method, or else torch's default.",
    )
    loaders: Annotated[int, Field(ge=0, le=256)] = Field(
        0, description="How many processes load samples for each worker, like a `DataLoader`'s `num_workers`."
    )


SplitArguments = Annotated[Text | Arguments, one_message("should be a path, or a mapping of arguments.")]


class CustomDataSettings(LoadingSettings, Custom):
    """Your own `Dataset` or `IterableDataset`. A split is a path for its first argument, or a mapping of `args`."""

    target = "raytrain.user_dataset.preparation:prepare_index"
    default_task = "classifier"
    train: SplitArguments = Field({})  # type: ignore[assignment]
    valid: SplitArguments | None = Field(None)  # type: ignore[assignment]
    test: SplitArguments | None = Field(None)  # type: ignore[assignment]
    labelled: bool | None = Field(
        None,
        description="Read each sample's class when the data is prepared. Unset: only if "
        "the task or `sampling` needs it.",
    )
    label_column: int | Text | None = Field(
        None,
        description="The key, or the position from 0, of the label in a batch. Unset: found by its name or its values.",
    )

    _needs_length: bool = PrivateAttr(False)

    @property
    def needs_length(self) -> bool:
        """Whether only epochs limit the run, so that a stream which states no length must be counted."""
        return self._needs_length

    @property
    def is_preprocessed_by_user(self) -> bool:
        return True

    def with_length_needed(self) -> Self:
        completed = self.model_copy()
        completed._needs_length = True
        return completed

    def completed_for(self, task: TaskSettings, model: ModelSettings) -> Self:
        if task.data_kind not in (None, "images"):
            raise SettingError(
                "task.kind", f"cannot be {task.kind} with a Dataset of your own. Name a task of your own."
            )
        needed = task.data_kind == "images" or self.sampling not in ("shuffled", "weighted")
        completed = self.model_copy(update={"labelled": needed or bool(self.labelled)})
        completed._for_built_in_task = task.data_kind is not None
        return completed

    def sources(self) -> dict[str, list[str]]:
        return {split: [] for split in self.given()}
