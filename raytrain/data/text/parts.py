"""Cuts a split's files into parts of about equal size, which can be prepared apart."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow.parquet as pq

from raytrain.config.data import TokenSettings
from raytrain.data.files.records.columnar import explaining_damage
from raytrain.data.files.records.formats import format_of
from raytrain.data.files.records.segment import Segment
from raytrain.data.files.sources import Source
from raytrain.data.files.streams import packed_suffix
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.subword import CONTEXT

_WINDOW_BYTES = 1 << 18


@dataclass(frozen=True)
class Stretch:
    """A file, or a range of one, as it is to be read."""

    segment: Segment
    size: int
    before: str = ""
    """The text that it follows, where that decides its first tokens."""
    column: str | None = None
    """The one that holds the text of its records."""

    @property
    def ends_file(self) -> bool:
        return self.segment.stop in (None, self.segment.file.size)

    def is_running(self, settings: TokenSettings) -> bool:
        """Whether it is plain text whose lines are not declared to be documents."""
        return self.segment.format == "text" and settings.document == "file"

    def within(self, start: int, stop: int, size: int, before: str = "") -> "Stretch":
        return Stretch(replace(self.segment, start=start, stop=stop), size, before, self.column)


def whole(file: Source, settings: TokenSettings) -> Stretch:
    return Stretch(
        Segment(file, settings.format or format_of(file), settings.encoding), file.size, column=settings.text_column
    )


def cut_into_parts(files: list[Stretch], settings: TokenSettings, tokenizer: Tokenizer | None) -> list[list[Stretch]]:
    """Small files share a part, and a large one is cut where that changes no token."""
    parts: list[list[Stretch]] = []
    limit, size = settings.part_mb * 2**20, 0
    for file in files:
        for stretch in _stretches(file, settings, tokenizer, max(1, int(limit))):
            if not parts or size + stretch.size > limit or parts[-1][0].segment.file.entry != file.segment.file.entry:
                parts.append([])
                size = 0
            parts[-1].append(stretch)
            size += stretch.size
    return parts


def _stretches(file: Stretch, settings: TokenSettings, tokenizer: Tokenizer | None, limit: int) -> list[Stretch]:
    segment, source = file.segment, file.segment.file
    if file.size <= 1.5 * limit or not source.can_seek:
        return [file]
    if segment.format == "parquet" and source.location.is_local:
        with explaining_damage(segment):
            groups = pq.read_metadata(source.location.url).num_row_groups
        step = max(1, groups * limit // file.size)
        ranges = [(start, min(groups, start + step)) for start in range(0, groups, step)]
        return [file.within(start, stop, limit) for start, stop in ranges] or [file]
    if segment.format not in ("text", "jsonl") or settings.encoding != "utf-8" or packed_suffix(source.relative):
        return [file]
    if segment.format == "jsonl" and _text(source.location.read_range(0, 64)).lstrip().startswith("["):
        return [file]
    cuts = [(0, ""), *_cuts(source, limit, tokenizer if file.is_running(settings) else None), (file.size, "")]
    return [file.within(start, stop, stop - start, before) for (start, before), (stop, _) in itertools.pairwise(cuts)]


def _cuts(file: Source, limit: int, tokenizer: Tokenizer | None) -> Iterator[tuple[int, str]]:
    """Starts of lines, each with the text before it."""
    margin, last = 8 * CONTEXT, 0
    for target in range(limit, file.size - limit // 2, limit):
        start = max(0, target - margin)
        window = file.location.read_range(start, min(file.size, target + _WINDOW_BYTES))
        for _, match in zip(range(64), re.compile(b"\n").finditer(window, target - start), strict=False):
            cut = match.end()
            before, after = (
                _text(window[max(0, cut - margin) : cut])[-CONTEXT:],
                _text(window[cut : cut + margin])[:CONTEXT],
            )
            if last < start + cut < file.size and (tokenizer is None or (after and tokenizer.can_cut(before, after))):
                yield (last := start + cut), before if tokenizer else ""
                break


def _text(content: bytes) -> str:
    return content.decode(errors="ignore").replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
