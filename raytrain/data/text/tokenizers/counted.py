"""Word and character tokenizers, whose vocabulary is counted from the text."""

import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from raytrain.config.data import TokenSettings
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.errors import InputError

MAX_WORD_CHARACTERS = 1 << 20
_MOST_ACCENTS = 64
_END = "<eos>"


class CountedTokenizer(Tokenizer, ABC):
    """Looks up each token in a list."""

    keep_blank_lines = False

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = list(vocabulary)
        self._ids = {token: index for index, token in enumerate(self.vocabulary)}
        self.end = self._ids[_END] if _END in self._ids else self._ids["\n"]

    @classmethod
    @abstractmethod
    def split(cls, pieces: Iterable[str], keep_blank_lines: bool = False) -> Iterator[Sequence[str]]:
        """Text to tokens. How the text is cut into pieces changes nothing."""

    @classmethod
    @abstractmethod
    def split_document(cls, text: str) -> Sequence[str]:
        """Without its end token."""

    @classmethod
    @abstractmethod
    def fit(cls, counts: dict[str, Counter[str]], settings: TokenSettings) -> Self:
        """A tokenizer for splits with these counts of tokens."""

    def encode_stream(self, pieces: Iterable[str], before: str = "") -> Iterator[list[int]]:
        return map(self.ids, self.split(pieces, self.keep_blank_lines))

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

    def unknown_in(self, text: str) -> list[str]:
        return self.unknown(self.split_document(text))

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "vocabulary": self.vocabulary}

    def _encode_within_document(self, text: str) -> list[int]:
        return self.ids(self.split_document(text))


class WordTokenizer(CountedTokenizer):
    """Splits at white space. It knows the words of the training text, commonest first."""

    name = "word"
    unknown_token = "<unk>"
    ends_lines = True

    def __init__(self, vocabulary: Sequence[str], keep_blank_lines: bool = False) -> None:
        super().__init__(vocabulary)
        self.keep_blank_lines = keep_blank_lines

    def to_json(self) -> dict[str, Any]:
        # Left out when it is off, so that the same words keep their fingerprint in every release.
        return super().to_json() | ({"keep_blank_lines": True} if self.keep_blank_lines else {})

    @classmethod
    def split(cls, pieces: Iterable[str], keep_blank_lines: bool = False) -> Iterator[Sequence[str]]:
        unfinished, line_has_words = "", False
        for piece in _composed(pieces):
            *lines, rest = (unfinished + piece).split("\n")
            tokens = []
            for line in lines:
                tokens += (words := line.split())
                if words or line_has_words or keep_blank_lines:
                    tokens.append(_END)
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
    def split_document(cls, text: str) -> Sequence[str]:
        return unicodedata.normalize("NFC", text).split()

    @classmethod
    def fit(cls, counts: dict[str, Counter[str]], settings: TokenSettings) -> Self:
        words, special = counts["train"], {_END, "<unk>"}

        def ranked(some: Iterable[str]) -> list[str]:
            return sorted(some, key=lambda word: (-words[word], word))

        common = ranked(word for word in words.keys() - special if words[word] >= settings.min_count)
        room = settings.vocabulary_size - len(special) if settings.vocabulary_size else None
        return cls(ranked([*common[:room], *special]))

    def decode(self, ids: Iterable[int]) -> str:
        text = "".join("\n" if index == self.end else f" {self.vocabulary[index]}" for index in ids)
        return text.replace("\n ", "\n").removeprefix(" ")


class CharacterTokenizer(CountedTokenizer):
    """Keeps the text as it is, blank lines too. It knows the characters of every split, so none is unknown.

    In plain text the line break is its end token. Records may hold line breaks, so with them it has one of its own.
    """

    name = "char"

    def __init__(self, vocabulary: Sequence[str]) -> None:
        super().__init__(vocabulary)
        self.ends_lines = self.vocabulary[self.end] == "\n"

    @classmethod
    def split(cls, pieces: Iterable[str], keep_blank_lines: bool = False) -> Iterator[Sequence[str]]:
        return _composed(pieces)

    @classmethod
    def split_document(cls, text: str) -> Sequence[str]:
        return unicodedata.normalize("NFC", text)

    @classmethod
    def fit(cls, counts: dict[str, Counter[str]], settings: TokenSettings) -> Self:
        return cls(sorted({"\n"}.union(*counts.values())))

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.vocabulary[index] for index in ids)


def count_document(kind: type[CountedTokenizer], text: str, counts: Counter[str]) -> None:
    counts.update(kind.split_document(text))
    counts[_END] += 1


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


COUNTED: dict[str, type[CountedTokenizer]] = {"word": WordTokenizer, "char": CharacterTokenizer}
