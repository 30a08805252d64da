"""The base class of schemas, and the parser of a stored one."""

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from raytrain.config.importing import resolve
from raytrain.errors import InputError

SCHEMA_FILE = "schema.json"
_KINDS = {
    "tokens": "raytrain.data.text.tokenizers.base:Tokenizer",
    "images": "raytrain.data.images.schema:ImageSchema",
    "table": "raytrain.data.tables.schema:TableSchema",
    "chat": "raytrain.data.sequences.schema:ChatSchema",
    "preferences": "raytrain.data.sequences.schema:PreferenceSchema",
    "texts": "raytrain.data.sequences.schema:TextsSchema",
    "dataset": "raytrain.user_dataset.schema:DatasetSchema",
}


class Schema(ABC):
    """A schema says what the numbers in a data set mean, such as its vocabulary or its classes.

    Every checkpoint has a copy, so that it opens without the data.
    """

    kind: ClassVar[str]

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """Values such as `vocabulary_size`, which a model gets by naming them as arguments."""

    def summary(self) -> dict[str, Any]:
        """What `prepare` reports."""
        return self.facts()

    def offered(self) -> dict[str, Any]:
        """The arguments that a model or task may name: the facts, and the schema itself."""
        return {**self.facts(), "schema": self}

    def labels(self) -> tuple[str, list[str]] | None:
        """The column that holds each row's class, and the classes."""
        return None

    def weights(self) -> str | None:
        """The column that holds each row's weight."""
        return None

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_json(cls, values: dict[str, Any]) -> "Schema": ...

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_json(), sort_keys=True).encode()

    def identity(self) -> bytes:
        """The part of the schema that goes into the data's fingerprint."""
        return self.to_bytes()


def parse_schema(content: bytes) -> Schema:
    values = json.loads(content)
    if values["kind"] not in _KINDS:
        raise InputError(f"This raytrain does not know data of the kind {values['kind']!r}. Upgrade raytrain.")
    kind: type[Schema] = resolve(_KINDS[values["kind"]])
    return kind.from_json(values)
