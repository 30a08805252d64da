"""Wraps any tokenizer of the `tokenizers` library: an existing one, or a byte-level BPE trained on the text."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tokenizers

from raytrain.data.arrays import Array, Columns
from raytrain.data.text.tokenizers.base import Document, Tokenizer

CONTEXT = 128
"""Characters on each side of a cut that are taken to decide the tokens there."""
_SPAN_CHARACTERS = 1 << 14
# The library takes a hundred bytes of memory for each character, so a longer document is encoded as a stream.
_LONG_DOCUMENT = 1 << 18
_BPE_END = "<|endoftext|>"
_WORD_END = re.compile(r"(?<=\S)\s")
_ANY_EDGE = re.compile(r"\b|\W")


class MissingTokenError(LookupError):
    """A vocabulary lacks the token that was to end its documents."""


class SubwordTokenizer(Tokenizer):
    """This encodes with the `tokenizers` library, and cuts a long text only where that changes no token."""

    name = "subword"

    def __init__(self, definition: dict[str, Any], end_token: str) -> None:
        """`definition` is what a tokenizer.json holds."""
        self.definition = definition
        self.end_token = end_token
        self._inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
        self._inner.no_truncation()
        self._inner.no_padding()
        ids = self._inner.get_vocab(with_added_tokens=True)
        self.vocabulary = [""] * (max(ids.values()) + 1)
        for token, index in ids.items():
            self.vocabulary[index] = token
        if end_token not in ids:
            raise MissingTokenError(end_token)
        self.end = ids[end_token]

    @classmethod
    def train(cls, texts: Iterable[str], vocabulary_size: int, min_count: int) -> "SubwordTokenizer":
        inner = tokenizers.Tokenizer(tokenizers.models.BPE())
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocabulary_size,
            min_frequency=max(2, min_count),
            special_tokens=[_BPE_END],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        inner.train_from_iterator(texts, trainer)
        return cls(json.loads(inner.to_str()), _BPE_END)

    def encode_stream(self, pieces: Iterable[str], before: str = "") -> Iterator[Array]:
        """Cuts the text into spans, which the library encodes in parallel, each with the text before it."""
        rest = ""
        for piece in pieces:
            rest += piece
            start = 0
            spans = []
            while len(rest) - start > 2 * _SPAN_CHARACTERS:
                cut = self._cut_near(rest, start + _SPAN_CHARACTERS)
                spans.append((before, rest[start:cut]))
                before = rest[cut - CONTEXT : cut]
                start = cut
            rest = rest[start:]
            yield self._encode_spans(spans)
        yield self._encode_spans([(before, rest)])

    def encode_documents(self, documents: list[Document]) -> Columns:
        if documents[0].trained is not None:
            return self._encode_limited(documents)
        short = iter(self._ids([text for text, _ in documents if len(text) <= _LONG_DOCUMENT]))
        encoded = (next(short) if len(text) <= _LONG_DOCUMENT else self._encode_long(text) for text, _ in documents)
        return self.columns(_joined(part for ids in encoded for part in (ids, [self.end])))

    def encode_with_masks(self, documents: list[Document]) -> Iterator[tuple[list[int], list[bool]]]:
        """Yields each document's ids, with no end token, and which of them reach into one of its trained spans."""
        encodings = self._inner.encode_batch([text for text, _ in documents], add_special_tokens=False)
        for encoding, (_, spans) in zip(encodings, documents, strict=True):
            firsts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            mask = np.zeros(len(firsts), bool)
            for start, stop in spans or ():
                mask |= (firsts < stop) & (ends > start)
            yield encoding.ids, mask.tolist()

    def encode_inputs(self, texts: list[str | tuple[str, ...]], limit: int) -> list[Any]:
        """Encodes texts or pairs as a model takes them: with its special tokens, and with the longer of a pair cut."""
        self._inner.enable_truncation(limit)
        try:
            return list(self._inner.encode_batch_fast(texts))
        finally:
            self._inner.no_truncation()

    def start(self) -> str:
        """The special tokens that the tokenizer puts before a text, if any."""
        encoding = self._inner.encode("a")
        return "".join(encoding.tokens[: len(list(itertools.takewhile(bool, encoding.special_tokens_mask)))])

    def special_tokens(self) -> list[str]:
        return [token["content"] for token in self.definition["added_tokens"] if token["special"]]

    def can_cut(self, before: str, after: str) -> bool:
        alone, joined = (self._inner.encode(text, add_special_tokens=False).ids for text in (before, before + after))
        return bool(joined[: len(alone)] == alone)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "definition": self.definition, "end_token": self.end_token}

    def to_bytes(self) -> bytes:
        return self._bytes

    @functools.cached_property
    def _bytes(self) -> bytes:
        return super().to_bytes()

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode_long(self, text: str) -> list[int]:
        pieces = (text[start : start + (1 << 20)] for start in range(0, len(text), 1 << 20))
        return list(np.concatenate(list(self.encode_stream(pieces))).tolist())

    def _encode_spans(self, spans: list[tuple[str, str]]) -> Array:
        """Encodes each text after its context, and then drops the context's tokens."""
        contexts = self._ids([before for before, _ in spans])
        joined = self._ids([before + text for before, text in spans])
        # Where no clean cut was found, the span is encoded alone. No text is lost.
        return _joined(
            ids[len(context) :] if ids[: len(context)] == context else self._ids([text])[0]
            for context, ids, (_, text) in zip(contexts, joined, spans, strict=True)
        )

    def _cut_near(self, text: str, start: int) -> int:
        """The first place from `start` on where a cut changes no token, or else `start`."""
        for pattern in (_WORD_END, _ANY_EDGE):
            for match in itertools.islice(pattern.finditer(text, start, start + _SPAN_CHARACTERS // 2), 32):
                cut = match.start()
                if self.can_cut(text[cut - CONTEXT : cut], text[cut : cut + CONTEXT]):
                    return cut
        return start

    def _encode_limited(self, documents: list[Document]) -> Columns:
        ids: list[int] = []
        trained: list[bool] = []
        for tokens, mask in self.encode_with_masks(documents):
            ids += [*tokens, self.end]
            trained += [*mask, True]
        return self.columns(ids, trained)


def _joined(parts: Iterable[list[int]]) -> Array:
    return np.fromiter(itertools.chain.from_iterable(parts), np.uint32)
