"""Cuts a split's files into parts of about equal size. A part is the list of chunks that one task prepares."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow.parquet as pq

from raytrain.config.data import TokenSettings
from raytrain.data.files.records.columnar import reporting_damage
from raytrain.data.files.records.formats import format_of
from raytrain.data.files.records.segment import Segment
from raytrain.data.files.sources import Source
from raytrain.data.files.streams import packed_suffix
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.subword import CONTEXT

# How far past its target a cut is looked for.
_SEARCH_BYTES = 1 << 18
_SEARCH_LINES = 64
_CONTEXT_BYTES = 8 * CONTEXT
_LINE_END = re.compile(b"\n")


@dataclass(frozen=True)
class Chunk:
    """A chunk is a file of text or a range of one, with what it takes to encode it apart from the rest."""

    segment: Segment
    size: int
    before: str = ""
    """The text that it follows, where that decides its first tokens."""
    column: str | None = None
    """The column that holds the text of its records. It is None under a template."""

    @property
    def file(self) -> Source:
        return self.segment.file

    @property
    def is_plain(self) -> bool:
        """Whether it is plain text, and not records."""
        return self.segment.format == "text"

    @property
    def ends_file(self) -> bool:
        return self.segment.stop in (None, self.file.size)

    def is_running(self, settings: TokenSettings) -> bool:
        """Whether it is running text: plain text whose lines are not declared to be documents."""
        return self.is_plain and settings.document == "file"

    def within(self, start: int, stop: int, size: int, before: str = "") -> "Chunk":
        return Chunk(replace(self.segment, start=start, stop=stop), size, before, self.column)


TextFiles = dict[str, list[Chunk]]
"""The files of each split, as one chunk each."""


def whole_file(file: Source, settings: TokenSettings) -> Chunk:
    segment = Segment(file, settings.format or format_of(file), settings.encoding)
    return Chunk(segment, file.size, column=settings.text_column)


def cut_into_parts(files: list[Chunk], settings: TokenSettings, tokenizer: Tokenizer | None) -> list[list[Chunk]]:
    """Small files of one entry share a part, and a large one is cut where that changes no token."""
    parts: list[list[Chunk]] = []
    limit = settings.part_mb * 2**20
    size = 0
    for whole in files:
        for chunk in _cut_file(whole, settings, tokenizer, max(1, int(limit))):
            if not parts or size + chunk.size > limit or parts[-1][0].file.entry != chunk.file.entry:
                parts.append([])
                size = 0
            parts[-1].append(chunk)
            size += chunk.size
    return parts


def _cut_file(whole: Chunk, settings: TokenSettings, tokenizer: Tokenizer | None, limit: int) -> list[Chunk]:
    """Cuts local Parquet between row groups, and uncompressed UTF-8 text or JSON Lines between lines."""
    file = whole.file
    kind = whole.segment.format
    if whole.size <= 1.5 * limit or not file.can_seek:
        return [whole]
    if kind == "parquet" and file.location.is_local:
        with reporting_damage(whole.segment):
            groups = pq.read_metadata(file.location.url).num_row_groups
        step = max(1, groups * limit // whole.size)
        return [whole.within(start, min(groups, start + step), limit) for start in range(0, groups, step)] or [whole]
    if kind not in ("text", "jsonl") or settings.encoding != "utf-8" or packed_suffix(file.relative):
        return [whole]
    if kind == "jsonl" and _text(file.location.read_range(0, 64)).lstrip().startswith("["):
        return [whole]
    cuts = [(0, ""), *_cuts(file, limit, tokenizer if whole.is_running(settings) else None), (whole.size, "")]
    return [whole.within(start, stop, stop - start, before) for (start, before), (stop, _) in itertools.pairwise(cuts)]


def _cuts(file: Source, limit: int, tokenizer: Tokenizer | None) -> Iterator[tuple[int, str]]:
    """Yields the start of a line about every `limit` bytes. With a tokenizer, also the text that comes before it."""
    last = 0
    for target in range(limit, file.size - limit // 2, limit):
        start = max(0, target - _CONTEXT_BYTES)
        window = file.location.read_range(start, min(file.size, target + _SEARCH_BYTES))
        for match in itertools.islice(_LINE_END.finditer(window, target - start), _SEARCH_LINES):
            cut = match.end()
            if not last < start + cut < file.size:
                continue
            before = ""
            if tokenizer:
                before = _text(window[max(0, cut - _CONTEXT_BYTES) : cut])[-CONTEXT:]
                after = _text(window[cut : cut + _CONTEXT_BYTES])[:CONTEXT]
                if not after or not tokenizer.can_cut(before, after):
                    continue
            last = start + cut
            yield last, before
            break


def _text(content: bytes) -> str:
    """Decodes bytes as the readers would, although they may start or end within a character."""
    return content.decode(errors="ignore").replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
