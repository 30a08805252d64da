"""Turns a prompt, or a line to score, into the tokens that training would have made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from raytrain.config.data import TokenSettings
from raytrain.data.files.records.formats import format_of
from raytrain.data.files.sources import Source
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.storage.location import Location

Ending = Literal["record", "line", "running line", "file"]
"""What the end token followed in the training text. A running line's text goes on in the next."""


@dataclass(frozen=True)
class TypedText:
    """A tokenizer, with the way that the training text was cut into documents. Tokens are in the order of the text."""

    tokenizer: Tokenizer
    ending: Ending

    @classmethod
    def of(cls, tokenizer: Tokenizer, data: TokenSettings | None) -> "TypedText":
        if tokenizer.read_records or (data and _names_records(data)):
            return cls(tokenizer, "record")
        if data and data.document == "line":
            return cls(tokenizer, "line")
        return cls(tokenizer, "running line" if tokenizer.ends_lines else "file")

    def encode(self, text: str) -> list[int]:
        text = text.replace("\r\n", "\n")
        if self.ending == "record":
            return self.tokenizer.encode_document(text)
        if self.ending == "file" or self.tokenizer.ends_lines:
            return self.tokenizer.encode(text)
        *lines, unfinished = text.split("\n")
        whole = [[*self.tokenizer.encode(line), self.tokenizer.end] for line in lines if line.strip()]
        return [index for ids in (*whole, self.tokenizer.encode(unfinished)) for index in ids]

    def encode_after(self, before: Sequence[int], text: str) -> list[int]:
        """Text that goes on from these tokens of its document. So it gains no space that only a start would get."""
        if self.tokenizer.name != "subword" or not before:
            return self.encode(text)
        shown = self.tokenizer.decode(before)
        known = self.encode(shown)
        joined = self.encode(shown + text)
        return joined[len(known) :] if joined[: len(known)] == known else self.encode(text)

    def joined(self, parts: Sequence[str]) -> str:
        """As they are written, except that words stay apart."""
        return (" " if self.tokenizer.name == "word" else "").join(filter(None, parts))


def _names_records(data: TokenSettings) -> bool:
    """For a schema that does not say."""
    if data.format:
        return data.format != "text"
    names = (name.partition("?")[0] if "://" in name else name for name in data.train)
    formats = {format_of(Source(Location(name), name)) for name in names}
    return bool(data.template or data.text_column) or "text" not in formats
