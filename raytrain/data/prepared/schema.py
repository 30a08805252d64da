"""What the numbers in a data set mean. A copy goes into every checkpoint, so that it opens without the data."""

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
    "dataset": "raytrain.user_dataset.schema:DatasetSchema",
}


class Schema(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What a model may ask for, by naming it as an argument."""

    def summary(self) -> dict[str, Any]:
        """What `prepare` reports."""
        return self.facts()

    def offered(self) -> dict[str, Any]:
        """What a model or task may take as arguments."""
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
        """What the data's fingerprint takes from it."""
        return self.to_bytes()


def parse_schema(content: bytes) -> Schema:
    values = json.loads(content)
    if values["kind"] not in _KINDS:
        raise InputError(f"This raytrain does not know data of the kind {values['kind']!r}. Upgrade raytrain.")
    kind: type[Schema] = resolve(_KINDS[values["kind"]])
    return kind.from_json(values)
