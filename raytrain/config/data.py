"""The `data` section."""

import codecs
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from raytrain.config.section import Choice, Count, Positive, Share, Text


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ValueError(f"cannot be {name!r}. Name a text encoding, such as utf-8, cp1252 or utf-16.") from None


Encoding = Annotated[Text, AfterValidator(_known_encoding)]
Side = Annotated[Count, Field(le=4096)]
Sources = Annotated[list[Text], Field(min_length=1), BeforeValidator(_listed)]

SPLITS = ("train", "valid", "test")
# These say where and how prepared data is kept. They never change what it holds.
STORAGE_KEYS = ("dir", "cache_gb", "shard_mb")


class DataSettings(Choice):
    replaces: ClassVar = {"train": ("valid", "test")}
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

    def sources(self) -> dict[str, list[str]]:
        return {split: names for split in SPLITS if (names := getattr(self, split))}

    def held_out(self, total: int) -> int:
        """How many of `total` training rows go to validation."""
        if self.valid:
            return 0
        return min(total - max(1, int(total * (1 - self.valid_fraction))), self.valid_limit)

    def content_values(self) -> dict[str, Any]:
        return {key: value for key, value in self.values().items() if key not in STORAGE_KEYS}


class TokenSettings(DataSettings):
    """Plain text, as one stream of tokens."""

    target = "raytrain.data.text_preparation:prepare_text"
    kind: Literal["tokens"] = "tokens"
    tokenizer: Literal["word", "char"] = Field("word", description="Split at white space, or into characters.")
    encoding: Encoding = Field("utf-8", description="The files' encoding. A byte-order mark overrides it.")


def _pair(value: Any) -> Any:
    if isinstance(value, str) and "x" in value.lower():
        raise ValueError(f"should be one number, or [height, width], not {value!r}.")
    return value if isinstance(value, list | tuple) else (value, value)


class ImageSettings(DataSettings):
    """Labelled images: folders, CSV, Parquet, IDX, CIFAR's binary archives or `.npz`."""

    target = "raytrain.data.images.preparation:prepare_images"
    companions = "raytrain.data.images.readers:companions"
    replaces: ClassVar = {"train": ("valid", "test", "classes")}
    kind: Literal["images"] = "images"
    valid_limit: Count = Field(10_000, description="The most examples to hold out.")
    size: Annotated[tuple[Side, Side], BeforeValidator(_pair)] | None = Field(
        None, description="One number, or `[height, width]`. Unset: the commonest size, shrunk to 224 at most."
    )
    channels: Literal[1, 3] | None = Field(None, description="1 or 3. Unset: 3 if any training image is in colour.")
    classes: Annotated[list[Text], BeforeValidator(_listed)] | None = Field(
        None, description="Names for the labels 0, 1, 2...: a list, or a file with one on each line."
    )
    image_column: Text | None = Field(None, description="In a table or `.npz`. Unset: found by its name or type.")
    label_column: Text | None = Field(None, description="Like `image_column`.")
    encoding: Encoding = Field("utf-8", description="Of a CSV or a file of class names.")
