"""A sample as its file stores it, and which of its fields are its image and its label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrain.data.images.examples import IMAGE_COLUMNS, LABEL_COLUMNS, known_columns
from raytrain.data.images.pixels import SUFFIXES
from raytrain.errors import InputError
from raytrain.storage.location import Location

Fields = dict[str, Any]
_LABEL_FIELDS = ("cls", *LABEL_COLUMNS)


class EncodedImage(NamedTuple):
    """These are the bytes of an image's file, in the place of the image."""

    content: bytes


class DamagedSample(Exception):
    """A sample cannot be read. The message continues a sentence that names it."""


class Row(NamedTuple):
    """A row of the index says where in its piece a sample is. In Parquet, `offset` counts rows and the rest is 0."""

    offset: int
    size: int = 0
    checksum: int = 0


class Extent(NamedTuple):
    """This is where a piece lies in its file. A piece is what is fetched and cached as one."""

    start: int
    stop: int
    sha256: bytes
    group: int = 0
    """Parquet's row group, whose first row is `first`. The file's metadata lies from `footer` to `end`."""
    first: int = 0
    footer: int = 0
    end: int = 0

    @property
    def size(self) -> int:
        return self.stop - self.start


class Piece(NamedTuple):
    """A piece is some neighbouring samples of one shard."""

    shard: Location
    extent: Extent

    def changed(self) -> InputError:
        return InputError(
            f"{self.shard} has changed since it was counted. Restore it and run the same command, or use a new run.dir."
        )


@dataclass(frozen=True)
class StoredSample:
    """This is a sample before it is decoded."""

    key: str
    """What messages call it within its shard."""
    row: Row
    content: Any
    """What tells it from other samples, whatever its key."""
    decode: Callable[[], Fields]
    """Decodes all but its images, or raises DamagedSample."""


def image_field(fields: Fields, given: str | None) -> str | None:
    """The field with the sample's image. None if it has none, or if nothing singles one out."""
    images = [name for name, value in fields.items() if isinstance(value, EncodedImage)]
    if given:
        return next((name for wanted in given.split(";") for name in images if name.lower() == wanted.lower()), None)
    usual = [name for name in images if f".{name}" in SUFFIXES] or known_columns(images, IMAGE_COLUMNS)
    return next((names[0] for names in (images, usual) if len(names) == 1), None)


def label_field(fields: Fields, given: str | None) -> str | None:
    return given or next(iter(known_columns(list(fields), _LABEL_FIELDS)), None)


def value_at(fields: Any, path: str | None) -> Any:
    """The value of a field, or of a dotted key within one. None if there is none. A field's name may have dots too."""
    if path is None or not isinstance(fields, dict):
        return None
    if path in fields:
        return fields[path]
    name = next((name for name in fields if path.startswith(f"{name}.")), None)
    return value_at(fields[name], path.removeprefix(f"{name}.")) if name else None


def with_images(value: Any, decode: Callable[[bytes], Any]) -> Any:
    """Decodes every image in a field, however it is nested."""
    if isinstance(value, EncodedImage):
        return decode(value.content)
    if isinstance(value, dict):
        return {key: with_images(item, decode) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int | float | str):
        return [with_images(item, decode) for item in value]
    return value


def field_names(fields: Fields) -> str:
    return ", ".join(name for name in fields if not name.startswith("__"))
