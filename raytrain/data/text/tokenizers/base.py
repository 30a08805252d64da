"""What every tokenizer does."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raytrain.config.importing import resolve
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.shards import Array, Columns

_KINDS = {
    "word": "counted:WordTokenizer",
    "char": "counted:CharacterTokenizer",
    "byte": "byte:ByteTokenizer",
    "subword": "subword:SubwordTokenizer",
}


class Document(NamedTuple):
    text: str
    trained: tuple[tuple[int, int], ...] | None = None
    """The stretches that the loss is limited to."""


class Tokenizer(Schema, ABC):
    kind = "tokens"
    name: ClassVar[str]
    unknown_token: ClassVar[str | None] = None
    vocabulary: list[str]
    end: int
    """The id that ends a document."""
    ends_lines = False
    """Whether a line break in plain text becomes that id."""
    read_records = False
    """Whether the training files are known to have been records. A folder's name does not show that."""

    @abstractmethod
    def encode_stream(self, pieces: Iterable[str], before: str = "") -> Iterator[Sequence[int] | Array]:
        """One text that follows `before`. How it is cut into pieces changes nothing."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return [int(index) for ids in self.encode_stream([text.replace("\r\n", "\n")]) for index in ids]

    def encode_document(self, text: str) -> list[int]:
        """As the text of one record is read, where a line break ends nothing. The end token is not added."""
        return [int(index) for index in self.encode_documents([Document(text)])["tokens"][:-1]]

    def encode_documents(self, documents: list[Document]) -> Columns:
        """Each is followed by the end token, which is always trained on."""
        ids: list[int] = []
        trained: list[bool] = []
        for text, stretches in documents:
            cuts = [0, *(place for stretch in stretches or () for place in stretch), len(text)]
            for index in range(len(cuts) - 1):
                ids += (part := self._encode_within_document(text[cuts[index] : cuts[index + 1]]))
                trained += [index % 2 == 1] * len(part) if stretches else []
            ids.append(self.end)
            trained += [True] if stretches else []
        return self.columns(ids, trained)

    def columns(self, ids: Sequence[int] | Array, trained: Sequence[bool] | Array = ()) -> Columns:
        size = len(self.vocabulary)
        tokens = np.asarray(ids, "u1" if size <= 1 << 8 else "<u2" if size <= 1 << 16 else "<u4")
        return {"tokens": tokens, "trained": np.asarray(trained, "u1")} if len(trained) else {"tokens": tokens}

    def can_cut(self, before: str, after: str) -> bool:
        """Whether the tokens of `before` stay as they are when `after` follows."""
        return True

    def unknown_in(self, text: str) -> list[str]:
        return []

    def facts(self) -> dict[str, Any]:
        return {"vocabulary_size": len(self.vocabulary)}

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "tokenizer": self.name}

    def to_bytes(self) -> bytes:
        return json.dumps({**self.to_json(), "read_records": self.read_records}, sort_keys=True).encode()

    def identity(self) -> bytes:
        """The same tokens are the same data, whatever files they came from."""
        return super().to_bytes()

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Tokenizer":
        arguments = {key: value for key, value in values.items() if key not in ("kind", "tokenizer", "read_records")}
        tokenizer: Tokenizer = resolve(f"{__package__}.{_KINDS[values['tokenizer']]}")(**arguments)
        tokenizer.read_records = values.get("read_records", False)
        return tokenizer

    def _encode_within_document(self, text: str) -> list[int]:
        return self.encode(text)
