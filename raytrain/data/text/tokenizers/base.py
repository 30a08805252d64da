"""The base class of tokenizers."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raytrain.config.importing import resolve
from raytrain.data.arrays import Array, Columns
from raytrain.data.prepared.schema import Schema
from raytrain.errors import InputError

_KINDS = {
    "word": "counted:WordTokenizer",
    "char": "counted:CharacterTokenizer",
    "byte": "byte:ByteTokenizer",
    "subword": "subword:SubwordTokenizer",
}


class TokenizingError(InputError):
    """A tokenizer cannot encode some text. It does not know which file the text is from."""


class Document(NamedTuple):
    """A document is the text between two end tokens."""

    text: str
    trained: tuple[tuple[int, int], ...] | None = None
    """The spans of characters that the loss is limited to, if it is limited."""


class Tokenizer(Schema, ABC):
    """A tokenizer turns text into token ids and back, and is the schema of prepared text."""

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
        """Encodes one text that follows `before`. How it is cut into pieces changes nothing."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return [int(index) for ids in self.encode_stream([text.replace("\r\n", "\n")]) for index in ids]

    def encode_document(self, text: str) -> list[int]:
        """Encodes text as that of one record, where a line break ends nothing. The end token is not added."""
        return [int(index) for index in self.encode_documents([Document(text)])["tokens"][:-1]]

    def encode_documents(self, documents: list[Document]) -> Columns:
        """Encodes each document and an end token, which is always trained on."""
        ids: list[int] = []
        trained: list[bool] = []
        for text, spans in documents:
            if spans:
                cuts = [0, *itertools.chain(*spans), len(text)]
                for index, (start, stop) in enumerate(itertools.pairwise(cuts)):
                    part = self._encode_within_document(text[start:stop])
                    ids += part
                    trained += [index % 2 == 1] * len(part)  # Every second part is one of the spans.
                trained.append(True)
            else:
                ids += self._encode_within_document(text)
            ids.append(self.end)
        return self.columns(ids, trained)

    def columns(self, ids: Sequence[int] | Array, trained: Sequence[bool] | Array = ()) -> Columns:
        """The ids as rows of a shard, in the smallest unsigned type that holds the vocabulary."""
        columns = {"tokens": np.asarray(ids, np.min_scalar_type(len(self.vocabulary) - 1).newbyteorder("<"))}
        if len(trained):
            columns["trained"] = np.asarray(trained, "u1")
        return columns

    def can_cut(self, before: str, after: str) -> bool:
        """Whether the tokens of `before` stay as they are when `after` follows."""
        return True

    def unknown_in(self, text: str) -> list[str]:
        """The tokens of the text that the vocabulary lacks."""
        return []

    def facts(self) -> dict[str, Any]:
        return {"vocabulary_size": len(self.vocabulary)}

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "tokenizer": self.name}

    def to_bytes(self) -> bytes:
        return json.dumps({**self.to_json(), "read_records": self.read_records}, sort_keys=True).encode()

    def identity(self) -> bytes:
        """Leaves out `read_records`, since the same tokens are the same data, whatever files they came from."""
        return super().to_bytes()

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Tokenizer":
        arguments = {key: value for key, value in values.items() if key not in ("kind", "tokenizer", "read_records")}
        tokenizer: Tokenizer = resolve(f"{__package__}.{_KINDS[values['tokenizer']]}")(**arguments)
        tokenizer.read_records = values.get("read_records", False)
        return tokenizer

    def _encode_within_document(self, text: str) -> list[int]:
        """Encodes some of one document's text, without an end token."""
        return self.encode(text)


def tokenizer_of(schema: Schema | None) -> Tokenizer | None:
    """Returns the tokenizer of any kind of text: the schema itself, or the one that it holds."""
    return schema if isinstance(schema, Tokenizer) else getattr(schema, "tokenizer", None)
