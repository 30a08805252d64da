"""Word and character tokenizers. For both, a line is a document and its end is the end token."""

import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

from raytrain.data.schema import Schema
from raytrain.errors import InputError

MAX_WORD_CHARACTERS = 1 << 20
_MOST_ACCENTS = 64


class Tokenizer(Schema, ABC):
    kind = "tokens"
    name: ClassVar[str]
    end_token: ClassVar[str]
    unknown_token: ClassVar[str | None] = None

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = list(vocabulary)
        self._ids = {token: index for index, token in enumerate(self.vocabulary)}
        self.end = self._ids[self.end_token]

    @classmethod
    @abstractmethod
    def split(cls, pieces: Iterable[str]) -> Iterator[Sequence[str]]:
        """Text to tokens. How the text is cut into pieces changes nothing."""

    @classmethod
    @abstractmethod
    def fit(cls, counts: dict[str, Counter[str]]) -> Self:
        """A tokenizer for splits with these counts of tokens."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return [index for tokens in self.split([text.replace("\r\n", "\n")]) for index in self.ids(tokens)]

    def ids(self, tokens: Sequence[str]) -> list[int]:
        if self.unknown_token:
            lookup, unknown = self._ids.get, self._ids[self.unknown_token]
            return [lookup(token, unknown) for token in tokens]
        try:
            return [self._ids[token] for token in tokens]
        except KeyError as error:
            raise InputError(f"The model has never seen the character {error}. Remove or replace it.") from None

    def unknown(self, tokens: Iterable[str]) -> list[str]:
        return [token for token in tokens if token not in self._ids]

    def facts(self) -> dict[str, Any]:
        return {"vocabulary_size": len(self.vocabulary)}

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "tokenizer": self.name, "vocabulary": self.vocabulary}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Tokenizer":
        return TOKENIZERS[values["tokenizer"]](values["vocabulary"])


class WordTokenizer(Tokenizer):
    """Splits at white space and skips blank lines. It knows the words of the training text, commonest first."""

    name = "word"
    end_token = "<eos>"
    unknown_token = "<unk>"

    @classmethod
    def split(cls, pieces: Iterable[str]) -> Iterator[Sequence[str]]:
        unfinished, line_has_words = "", False
        for piece in _composed(pieces):
            *lines, rest = (unfinished + piece).split("\n")
            tokens = []
            for line in lines:
                tokens += (words := line.split())
                if words or line_has_words:
                    tokens.append(cls.end_token)
                line_has_words = False
            words = rest.split()
            unfinished = words.pop() if words and not rest[-1].isspace() else ""
            if len(unfinished) > MAX_WORD_CHARACTERS:
                raise InputError(f"A word is over {MAX_WORD_CHARACTERS:,} characters long. Use data.tokenizer=char.")
            line_has_words = line_has_words or bool(words)
            yield tokens + words
        if unfinished:
            yield [unfinished]

    @classmethod
    def fit(cls, counts: dict[str, Counter[str]]) -> Self:
        words = counts["train"]
        return cls(sorted({*words, cls.end_token, "<unk>"}, key=lambda word: (-words[word], word)))

    def decode(self, ids: Iterable[int]) -> str:
        text = "".join("\n" if index == self.end else f" {self.vocabulary[index]}" for index in ids)
        return text.replace("\n ", "\n").removeprefix(" ")


class CharacterTokenizer(Tokenizer):
    """Keeps the text as it is, blank lines too. It knows the characters of every split, so none is unknown."""

    name = "char"
    end_token = "\n"

    @classmethod
    def split(cls, pieces: Iterable[str]) -> Iterator[Sequence[str]]:
        return _composed(pieces)

    @classmethod
    def fit(cls, counts: dict[str, Counter[str]]) -> Self:
        return cls(sorted({cls.end_token}.union(*counts.values())))

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.vocabulary[index] for index in ids)


def _composed(pieces: Iterable[str]) -> Iterator[str]:
    """In NFC, so that an accent is the same however it was stored. The next piece may add to the last letter."""
    last_letter = ""
    for piece in pieces:
        text = unicodedata.normalize("NFC", last_letter + piece)
        places = range(len(text) - 1, max(-1, len(text) - _MOST_ACCENTS), -1)
        cut = next((place for place in places if not unicodedata.combining(text[place])), 0)
        last_letter = text[cut:] if len(text) - cut < _MOST_ACCENTS else ""
        if settled := text[: len(text) - len(last_letter)]:
            yield settled
    if last_letter:
        yield last_letter


TOKENIZERS: dict[str, type[Tokenizer]] = {"word": WordTokenizer, "char": CharacterTokenizer}
