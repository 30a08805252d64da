"""What is done to one part, in any process: measuring its columns, counting its tokens, or writing its shards."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass

from raytrain.config.data import SPLITS, TokenSettings
from raytrain.data.prepared.schema import parse_schema
from raytrain.data.prepared.shards import Columns, ShardWriter, WrittenShard
from raytrain.data.text.documents import RecordDocuments, lines_or_streams
from raytrain.data.text.parts import Stretch
from raytrain.data.text.passages import END_OF_FILE, index_tokens
from raytrain.data.text.text_column import measure_columns
from raytrain.data.text.tokenizers.base import Document, Tokenizer
from raytrain.data.text.tokenizers.counted import COUNTED, count_document
from raytrain.errors import InputError
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, Record

_BATCH_CHARACTERS = 1 << 20


class Result(Record):
    """What one part gave."""

    tally: dict[str, int] = {}
    """Of text by column when measuring, of tokens when counting, and else of what was skipped."""
    shards: list[WrittenShard] = []
    index: list[WrittenShard] = []
    first_problem: str | None = None
    has_text: bool = False
    reused: bool = False


@dataclass(frozen=True)
class Work:
    """All that a process needs for one part."""

    part: list[Stretch]
    settings: TokenSettings
    folder: Location
    schema: bytes = b""
    indexed: bool = False
    """Whether its passages are indexed, for a hold-out."""


def _remembered(do: Callable[[Work], Result]) -> Callable[[Work], Result]:
    """A part that an interrupted job finished is not done again, while its files stay as they were."""

    @functools.wraps(do)
    def run(work: Work) -> Result:
        versions = [each.segment.file.version() for each in work.part]
        stretches = list(map(asdict, work.part))
        settings = {key: value for key, value in work.settings.content_values().items() if key not in SPLITS}
        decisive = [do.__name__, versions, stretches, settings, work.indexed]
        key = hashlib.sha256(json.dumps(decisive, sort_keys=True).encode() + work.schema).hexdigest()
        record = work.folder / "parts" / f"{key[:32]}.json"
        with contextlib.suppress(DamagedError):
            known = Result.read(record) if all(versions) else None
            if known and all(
                ((work.folder / each.file).info() or {}).get("size") == each.size for each in known.shards + known.index
            ):
                return known.model_copy(update={"reused": True})
        record.write((result := do(work)).model_dump_json().encode())
        return result

    return run


@_remembered
def measure_part(work: Work) -> Result:
    sizes: Counter[str] = Counter()
    for stretch in work.part:
        documents = RecordDocuments(stretch.segment, work.settings, Counter(), None)
        sizes.update(measure_columns(stretch.segment, documents.reject))
    return Result(tally=sizes)


@_remembered
def count_part(work: Work) -> Result:
    kind, counts = COUNTED[work.settings.tokenizer], Counter[str]()
    for stretch in work.part:
        with _naming_file(stretch):
            if stretch.segment.format == "text":
                for tokens in kind.split(stretch.segment.text(), work.settings.keep_blank_lines):
                    counts.update(tokens)
            else:
                for document in RecordDocuments(stretch.segment, work.settings, Counter(), stretch.column):
                    count_document(kind, document.text, counts)
    return Result(tally=counts)


@_remembered
def encode_part(work: Work) -> Result:
    encoder = _Encoder(_tokenizer(work.schema), work.settings)
    writer = ShardWriter(work.folder, work.settings.shard_mb * 2**20, encoder.tokenizer.end)
    index = ShardWriter(work.folder, work.settings.shard_mb * 2**20)
    for stretch in work.part:
        is_running = stretch.is_running(work.settings)
        with _naming_file(stretch):
            for rows in encoder.rows(stretch):
                writer.add(rows)
                for passages in index_tokens(rows["tokens"], encoder.tokenizer, is_running) if work.indexed else ():
                    index.add(passages)
        if work.indexed and is_running and stretch.ends_file:
            index.add(END_OF_FILE)
    return Result(
        tally=encoder.tally,
        shards=writer.close(),
        index=index.close(),
        first_problem=encoder.first_problem,
        has_text=encoder.has_text,
    )


@functools.lru_cache(1)
def _tokenizer(schema: bytes) -> Tokenizer:
    tokenizer = parse_schema(schema)
    assert isinstance(tokenizer, Tokenizer)
    return tokenizer


class _Encoder:
    """Turns stretches into tokens, and counts what it skips."""

    def __init__(self, tokenizer: Tokenizer, settings: TokenSettings) -> None:
        self.tokenizer, self._settings = tokenizer, settings
        self.tally: Counter[str] = Counter()
        self.first_problem: str | None = None
        self.has_text = False

    def rows(self, stretch: Stretch) -> Iterator[Columns]:
        segment = stretch.segment
        if segment.format != "text":
            yield from self._documents(records := RecordDocuments(segment, self._settings, self.tally, stretch.column))
            self.first_problem = self.first_problem or records.first_problem
        elif self.tokenizer.ends_lines:
            yield from self._lines(segment.text())
        elif self._settings.document == "line":
            lines = lines_or_streams(segment.text(), _BATCH_CHARACTERS)
            for is_short, some in itertools.groupby(lines, lambda line: isinstance(line, str)):
                if is_short:
                    yield from self._documents(self._not_blank(map(str, some)))
                else:
                    yield from (rows for line in some for rows in self._one_text(line))
        else:
            yield from self._one_text(segment.text(), stretch.before, stretch.ends_file, segment.stop is None)

    def _lines(self, pieces: Iterable[str]) -> Iterator[Columns]:
        def watched() -> Iterator[str]:
            for piece in pieces:
                self.has_text |= not piece.isspace()
                self.tally["blank line"] += piece.count("\n")
                yield piece

        for ids in self.tokenizer.encode_stream(watched()):
            yield (rows := self.tokenizer.columns(ids))
            self.tally["blank line"] -= int((rows["tokens"] == self.tokenizer.end).sum())

    def _one_text(
        self, text: Iterable[str], before: str = "", ends: bool = True, is_whole: bool = True
    ) -> Iterator[Columns]:
        pieces = iter(text)
        first = next(pieces, "")
        if (
            is_whole
            and not first.strip()
            and not (first := first + next(pieces, "")).strip()
            and len(first) < _BATCH_CHARACTERS // 4
        ):
            self.tally["empty document"] += 1
            return
        self.has_text = True
        yield from map(self.tokenizer.columns, self.tokenizer.encode_stream(itertools.chain([first], pieces), before))
        yield self.tokenizer.columns([self.tokenizer.end] * ends)

    def _not_blank(self, lines: Iterable[str]) -> Iterator[Document]:
        for line in lines:
            if line.strip() or self._settings.keep_blank_lines:
                yield Document(line)
            else:
                self.tally["blank line"] += 1

    def _documents(self, documents: Iterable[Document]) -> Iterator[Columns]:
        batch: list[Document] = []
        size = 0
        for document in documents:
            self.has_text = self.has_text or bool(document.text.strip())
            batch.append(document)
            if (size := size + len(document.text) + 64) >= _BATCH_CHARACTERS:
                yield self.tokenizer.encode_documents(batch)
                batch, size = [], 0
        if batch:
            yield self.tokenizer.encode_documents(batch)


@contextlib.contextmanager
def _naming_file(stretch: Stretch) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        name = str(stretch.segment.file)
        raise error if name in str(error) or type(error) is not InputError else InputError(f"{name}: {error}") from None
