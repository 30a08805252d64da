"""Any tokenizer of the `tokenizers` library: an existing one, or a byte-level BPE trained on the text."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tokenizers

from raytrain.data.prepared.shards import Array, Columns
from raytrain.data.text.tokenizers.base import Document, Tokenizer

CONTEXT = 128
"""Characters on each side of a cut that are taken to decide the tokens there."""
_STRETCH = 1 << 14
_BPE_END = "<|endoftext|>"
_WORD_END = re.compile(r"(?<=\S)\s")
_ANY_EDGE = re.compile(r"\b|\W")


class SubwordTokenizer(Tokenizer):
    name = "subword"

    def __init__(self, definition: dict[str, Any], end_token: str) -> None:
        """`definition` is what a tokenizer.json holds."""
        self.definition, self.end_token = definition, end_token
        self._inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
        self._inner.no_truncation()
        self._inner.no_padding()
        ids = self._inner.get_vocab(with_added_tokens=True)
        self.vocabulary = [""] * (max(ids.values()) + 1)
        for token, index in ids.items():
            self.vocabulary[index] = token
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
        """Each stretch is encoded after the end of the one before it, whose tokens are then dropped."""
        rest = ""
        for piece in pieces:
            rest, start, stretches = rest + piece, 0, []
            while len(rest) - start > 2 * _STRETCH:
                cut = self._cut_near(rest, start + _STRETCH)
                stretches.append((before, rest[start:cut]))
                before, start = rest[cut - CONTEXT : cut], cut
            rest = rest[start:]
            yield self._encode_stretches(stretches)
        yield self._encode_stretches([(before, rest)])

    def encode_documents(self, documents: list[Document]) -> Columns:
        if documents[0].trained is not None:
            return self._encode_limited(documents)
        # The library takes a hundred bytes of memory for each character of a text.
        short = iter(self._ids([text for text, _ in documents if len(text) <= 16 * _STRETCH]))
        each = (next(short) if len(text) <= 16 * _STRETCH else self._encode_long(text) for text, _ in documents)
        return self.columns(_joined(part for ids in each for part in (ids, [self.end])))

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
        return [each.ids for each in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode_long(self, text: str) -> list[int]:
        pieces = (text[start : start + (1 << 20)] for start in range(0, len(text), 1 << 20))
        return list(np.concatenate(list(self.encode_stream(pieces))).tolist())

    def _encode_stretches(self, stretches: list[tuple[str, str]]) -> Array:
        contexts = self._ids([before for before, _ in stretches])
        joined = self._ids([before + text for before, text in stretches])
        # Where no clean cut was found, the stretch is encoded alone. No text is lost.
        return _joined(
            ids[len(context) :] if ids[: len(context)] == context else self._ids([text])[0]
            for context, ids, (_, text) in zip(contexts, joined, stretches, strict=True)
        )

    def _cut_near(self, text: str, start: int) -> int:
        for pattern in (_WORD_END, _ANY_EDGE):
            for match in itertools.islice(pattern.finditer(text, start, start + _STRETCH // 2), 32):
                if self.can_cut(text[(cut := match.start()) - CONTEXT : cut], text[cut : cut + CONTEXT]):
                    return cut
        return start

    def _encode_limited(self, documents: list[Document]) -> Columns:
        """A token is trained on if any of it lies in a trained stretch."""
        ids: list[int] = []
        trained: list[bool] = []
        encodings = self._inner.encode_batch([text for text, _ in documents], add_special_tokens=False)
        for encoding, (_, stretches) in zip(encodings, documents, strict=True):
            ids += [*encoding.ids, self.end]
            trained += [any(a < stop and b > start for start, stop in stretches or ()) for a, b in encoding.offsets]
            trained.append(True)
        return self.columns(ids, trained)


def _joined(parts: Iterable[list[int]]) -> Array:
    return np.fromiter(itertools.chain.from_iterable(parts), np.uint32)
