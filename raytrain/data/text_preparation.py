"""Streams text files into token shards: one pass to count, and one to write."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np

from raytrain.config.data import TokenSettings
from raytrain.config.section import SettingError
from raytrain.data.dataset import Dataset
from raytrain.data.schema import Schema
from raytrain.data.sources import Source
from raytrain.data.staging import Staging
from raytrain.data.text import read_text
from raytrain.data.tokenizers import TOKENIZERS, Tokenizer
from raytrain.errors import InputError

# Read as plain text, these would quietly teach a model their markup.
_STRUCTURED = (".jsonl", ".ndjson", ".csv", ".tsv")


def prepare_text(
    settings: TokenSettings, sources: dict[str, list[Source]], staging: Staging, schema: Schema | None
) -> Dataset:
    """With a `schema`, the text is read with that tokenizer instead of one fitted to it."""
    kind = type(schema) if isinstance(schema, Tokenizer) else TOKENIZERS[settings.tokenizer]
    reader = _Reader(kind, settings.encoding, staging)
    frequencies = {split: reader.count(split, files) for split, files in sources.items()}
    tokenizer = schema if isinstance(schema, Tokenizer) else kind.fit(frequencies)
    dtype = "<u2" if len(tokenizer.vocabulary) <= 1 << 16 else "<u4"

    counts: dict[str, dict[str, int]] = {}
    for split, files in sources.items():
        total = frequencies[split].total()
        held_out = settings.held_out(total) if split == "train" and schema is None else 0
        seen = 0
        for tokens in reader.tokens(files):
            ids = np.array(tokenizer.ids(tokens), dtype)
            cut = max(0, total - held_out - seen)
            for name, part in ((split, ids[:cut]), ("valid", ids[cut:])):
                if len(part):
                    staging.writer(name).add({"tokens": part})
                    tally = counts.setdefault(name, {"documents": 0, "tokens": 0})
                    tally["documents"] += int((part == tokenizer.end).sum())
                    tally["tokens"] += len(part)
            seen += len(ids)
        if seen != total:
            raise SettingError(split, "changed while it was being read. Run the command again once it is complete.")
        if held_out:
            staging.note(f"data.valid is unset, so the last {held_out:,} of {total:,} tokens are held out to validate.")
        if unknown := sum(frequencies[split][token] for token in tokenizer.unknown(frequencies[split])):
            staging.note(f"{unknown / total:.1%} of the {split} tokens are not in the vocabulary, and become <unk>.")
    return staging.finish(tokenizer, counts)


class _Reader:
    def __init__(self, kind: type[Tokenizer], encoding: str, staging: Staging) -> None:
        self._kind, self._encoding, self._staging = kind, encoding, staging
        self._lines = 0

    def count(self, split: str, files: list[Source]) -> Counter[str]:
        frequencies: Counter[str] = Counter()
        self._lines = 0
        for tokens in self.tokens(files):
            frequencies.update(tokens)
        if not any(token.strip() and token != self._kind.end_token for token in frequencies):
            raise SettingError(split, f"has no text: {files[0]} is empty or blank. Name a file with text in it.")
        if (skipped := self._lines - frequencies[self._kind.end_token]) > 0:
            self._staging.note(f"Skipped {skipped:,} blank line{'s' * (skipped > 1)} in data.{split}.")
        return frequencies

    def tokens(self, files: list[Source]) -> Iterator[Sequence[str]]:
        for file in files:
            if (suffix := PurePath(file.relative).suffix.lower()) in _STRUCTURED:
                raise InputError(f"{file} is a {suffix} file, and only plain text is read. Save its text as .txt.")
            try:
                yield from self._kind.split(self._pieces(file))
            except InputError as error:
                raise error if str(file) in str(error) else InputError(f"{file}: {error}") from None

    def _pieces(self, file: Source) -> Iterator[str]:
        for piece in read_text(file.fetch(self._staging.scratch), str(file), self._encoding):
            self._lines += piece.count("\n")
            yield piece
