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
"""What the end token followed in the training text. After a running line, the same document goes on."""


@dataclass(frozen=True)
class PromptEncoder:
    """Tokenizes text with end tokens where the training data had them. Tokens are in the order of the text."""

    tokenizer: Tokenizer
    ending: Ending

    @classmethod
    def of(cls, tokenizer: Tokenizer, data: TokenSettings | None) -> "PromptEncoder":
        if tokenizer.read_records or (data and _holds_records(data)):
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
        ids = []
        for line in lines:
            if line.strip():
                ids += [*self.tokenizer.encode(line), self.tokenizer.end]
        return ids + self.tokenizer.encode(unfinished)

    def encode_after(self, before: Sequence[int], text: str) -> list[int]:
        """Encodes text that continues the tokens `before`, so that it gains no space that only a start would get."""
        if self.tokenizer.name != "subword" or not before:
            return self.encode(text)
        prefix = self.tokenizer.decode(before)
        prefix_ids = self.encode(prefix)
        ids = self.encode(prefix + text)
        return ids[len(prefix_ids) :] if ids[: len(prefix_ids)] == prefix_ids else self.encode(text)

    def join(self, parts: Sequence[str]) -> str:
        """Concatenates texts, with spaces between them only for a tokenizer of whole words."""
        separator = " " if self.tokenizer.name == "word" else ""
        return separator.join(filter(None, parts))


def _holds_records(data: TokenSettings) -> bool:
    """Tells from the settings whether the files hold records, for a stored schema that does not say."""
    if data.format:
        return data.format != "text"
    names = (name.partition("?")[0] if "://" in name else name for name in data.train)
    formats = {format_of(Source(Location(name), name)) for name in names}
    return bool(data.template or data.text_column) or "text" not in formats
