"""Word and character tokenizers, whose vocabulary is counted from the text."""

import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from raytrain.config.data import TokenSettings
from raytrain.data.text.tokenizers.base import Tokenizer, TokenizingError

MAX_WORD_CHARACTERS = 1 << 20
_MAX_ACCENTS = 64
_END = "<eos>"


class CountedTokenizer(Tokenizer, ABC):
    """A counted tokenizer splits text into tokens by a fixed rule, and looks each up in its vocabulary."""

    keep_blank_lines = False

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = list(vocabulary)
        self._ids = {token: index for index, token in enumerate(self.vocabulary)}
        self.end = self._ids[_END] if _END in self._ids else self._ids["\n"]

    @classmethod
    @abstractmethod
    def split(cls, pieces: Iterable[str], keep_blank_lines: bool = False) -> Iterator[Sequence[str]]:
        """Splits plain text into tokens. How the text is cut into pieces changes nothing."""

    @classmethod
    @abstractmethod
    def split_document(cls, text: str) -> Sequence[str]:
        """Splits one record's text into tokens, without an end token."""

    @classmethod
    @abstractmethod
    def fit(cls, counts: dict[str, Counter[str]], settings: TokenSettings) -> Self:
        """A tokenizer for splits with these counts of tokens."""

    @classmethod
    def count_document(cls, text: str, counts: Counter[str]) -> None:
        counts.update(cls.split_document(text))
        counts[_END] += 1

    def encode_stream(self, pieces: Iterable[str], before: str = "") -> Iterator[list[int]]:
        return map(self.ids, self.split(pieces, self.keep_blank_lines))

    def ids(self, tokens: Sequence[str]) -> list[int]:
        if self.unknown_token:
            lookup = self._ids.get
            unknown = self._ids[self.unknown_token]
            return [lookup(token, unknown) for token in tokens]
        try:
            return [self._ids[token] for token in tokens]
        except KeyError as error:
            raise TokenizingError(f"The model has never seen the character {error}. Remove or replace it.") from None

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
        values = super().to_json()
        if self.keep_blank_lines:  # Left out otherwise, so that the same words keep their fingerprint in every release.
            values["keep_blank_lines"] = True
        return values

    @classmethod
    def split(cls, pieces: Iterable[str], keep_blank_lines: bool = False) -> Iterator[Sequence[str]]:
        unfinished = ""
        line_has_words = False
        for piece in _composed(pieces):
            *lines, rest = (unfinished + piece).split("\n")
            tokens = []
            for line in lines:
                words = line.split()
                tokens += words
                if words or line_has_words or keep_blank_lines:
                    tokens.append(_END)
                line_has_words = False
            words = rest.split()
            unfinished = words.pop() if words and not rest[-1].isspace() else ""
            if len(unfinished) > MAX_WORD_CHARACTERS:
                raise TokenizingError(
                    f"A word is over {MAX_WORD_CHARACTERS:,} characters long. Use data.tokenizer=char."
                )
            line_has_words = line_has_words or bool(words)
            yield tokens + words
        if unfinished:
            yield [unfinished]

    @classmethod
    def split_document(cls, text: str) -> Sequence[str]:
        return unicodedata.normalize("NFC", text).split()

    @classmethod
    def fit(cls, counts: dict[str, Counter[str]], settings: TokenSettings) -> Self:
        return cls.from_counts(counts["train"], settings.min_count, settings.vocabulary_size)

    @classmethod
    def from_counts(cls, words: Counter[str], min_count: int = 1, vocabulary_size: int | None = None) -> Self:
        special = {_END, "<unk>"}

        def ranked(chosen: Iterable[str]) -> list[str]:
            return sorted(chosen, key=lambda word: (-words[word], word))

        common = ranked(word for word in words.keys() - special if words[word] >= min_count)
        limit = vocabulary_size - len(special) if vocabulary_size else None
        return cls(ranked([*common[:limit], *special]))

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


def _composed(pieces: Iterable[str]) -> Iterator[str]:
    """Normalises text to NFC, so that an accent is the same however it was stored.

    Each piece's last letter is held back, since the next piece may start with its accents.
    """
    last_letter = ""
    for piece in pieces:
        text = unicodedata.normalize("NFC", last_letter + piece)
        indices = range(len(text) - 1, max(-1, len(text) - _MAX_ACCENTS), -1)
        cut = next((index for index in indices if not unicodedata.combining(text[index])), 0)
        last_letter = text[cut:] if len(text) - cut < _MAX_ACCENTS else ""
        if finished := text[: len(text) - len(last_letter)]:
            yield finished
    if last_letter:
        yield last_letter


COUNTED: dict[str, type[CountedTokenizer]] = {"word": WordTokenizer, "char": CharacterTokenizer}
