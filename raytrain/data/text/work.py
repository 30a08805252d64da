"""The tasks that run on one part, in any process: measuring its columns, counting its tokens, and encoding it."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass

from raytrain.config.data import SPLITS, TokenSettings
from raytrain.data.arrays import Columns
from raytrain.data.prepared.schema import parse_schema
from raytrain.data.prepared.shards import ShardWriter, WrittenShard
from raytrain.data.text.documents import BLANK_LINE, EMPTY_DOCUMENT, RecordDocuments, lines_or_streams
from raytrain.data.text.parts import Chunk
from raytrain.data.text.passages import END_OF_FILE, index_tokens
from raytrain.data.text.text_column import measure_columns
from raytrain.data.text.tokenizers.base import Document, Tokenizer, TokenizingError
from raytrain.data.text.tokenizers.counted import COUNTED
from raytrain.errors import InputError
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, Record

_BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class PartTask:
    """This is all that a process needs to work on one part."""

    part: list[Chunk]
    settings: TokenSettings
    folder: Location
    schema: bytes = b""
    """The tokenizer, for encoding."""
    indexed: bool = False
    """Whether its passages are indexed, for a hold-out."""


class PartResult(Record):
    """This is what a task made of its part. It is stored, so that an interrupted job can go on from it."""

    tally: dict[str, int] = {}
    """Measuring counts each column's text, counting counts each token, and encoding counts what it skips."""
    shards: list[WrittenShard] = []
    index: list[WrittenShard] = []
    first_problem: str | None = None
    has_text: bool = False
    reused: bool = False


def total_tally(results: Iterable[PartResult]) -> Counter[str]:
    """Adds up the results' tallies, and drops what comes to 0."""
    total: Counter[str] = Counter()
    for result in results:
        total.update(result.tally)
    return +total


def _resumable(function: Callable[[PartTask], PartResult]) -> Callable[[PartTask], PartResult]:
    """Stores a task's result, and reuses it while the part's files and the settings stay as they were."""

    @functools.wraps(function)
    def run(task: PartTask) -> PartResult:
        versions = [chunk.file.version() for chunk in task.part]
        settings = {key: value for key, value in task.settings.content_values().items() if key not in SPLITS}
        identity = [function.__name__, versions, list(map(asdict, task.part)), settings, task.indexed]
        key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode() + task.schema).hexdigest()
        record = task.folder / "parts" / f"{key[:32]}.json"
        with contextlib.suppress(DamagedError):
            stored = PartResult.read(record) if all(versions) else None
            if stored and all(_is_present(shard, task.folder) for shard in stored.shards + stored.index):
                return stored.model_copy(update={"reused": True})
        result = function(task)
        record.write(result.model_dump_json().encode())
        return result

    return run


def _is_present(shard: WrittenShard, folder: Location) -> bool:
    info = (folder / shard.file).info()
    return info is not None and info.get("size") == shard.size


@_resumable
def measure_part(task: PartTask) -> PartResult:
    """Measures how much text each column of the part's records holds."""
    sizes: Counter[str] = Counter()
    for chunk in task.part:
        sizes.update(measure_columns(chunk.segment, RecordDocuments(chunk, task.settings).reject))
    return PartResult(tally=sizes)


@_resumable
def count_part(task: PartTask) -> PartResult:
    """Counts the part's words or characters, for a vocabulary."""
    kind = COUNTED[task.settings.tokenizer]
    counts: Counter[str] = Counter()
    for chunk in task.part:
        with _naming_file(chunk):
            if chunk.is_plain:
                for tokens in kind.split(chunk.segment.text(), task.settings.keep_blank_lines):
                    counts.update(tokens)
            else:
                for document in RecordDocuments(chunk, task.settings):
                    kind.count_document(document.text, counts)
    return PartResult(tally=counts)


@_resumable
def encode_part(task: PartTask) -> PartResult:
    """Writes the part's tokens to shards, and the index of its passages if the task asks for that."""
    tokenizer = _tokenizer(task.schema)
    encoder = _Encoder(tokenizer, task.settings)
    writer = ShardWriter(task.folder, task.settings.shard_mb, tokenizer.end)
    index = ShardWriter(task.folder, task.settings.shard_mb)
    for chunk in task.part:
        is_running = chunk.is_running(task.settings)
        with _naming_file(chunk):
            for rows in encoder.rows(chunk):
                writer.add(rows)
                if task.indexed:
                    for passages in index_tokens(rows["tokens"], tokenizer, is_running):
                        index.add(passages)
        if task.indexed and is_running and chunk.ends_file:
            index.add(END_OF_FILE)
    return PartResult(
        tally=encoder.skipped,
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


@contextlib.contextmanager
def _naming_file(chunk: Chunk) -> Iterator[None]:
    try:
        yield
    except TokenizingError as error:
        raise InputError(f"{chunk.file}: {error}") from None


class _Encoder:
    """Turns chunks into tokens, and counts what it skips."""

    def __init__(self, tokenizer: Tokenizer, settings: TokenSettings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self.skipped: Counter[str] = Counter()
        self.first_problem: str | None = None
        self.has_text = False

    def rows(self, chunk: Chunk) -> Iterator[Columns]:
        segment = chunk.segment
        if not chunk.is_plain:
            documents = RecordDocuments(chunk, self._settings)
            yield from self._documents(documents)
            self.skipped.update(documents.skipped)
            self.first_problem = self.first_problem or documents.first_problem
        elif self._tokenizer.ends_lines:
            yield from self._lines(segment.text())
        elif self._settings.document == "line":
            yield from self._line_documents(segment.text())
        else:
            yield from self._one_document(segment.text(), chunk.before, chunk.ends_file, segment.stop is None)

    def _lines(self, pieces: Iterable[str]) -> Iterator[Columns]:
        """For a tokenizer that ends each line itself. The lines that it gave no end token were blank."""

        def counted() -> Iterator[str]:
            for piece in pieces:
                self.has_text |= not piece.isspace()
                self.skipped[BLANK_LINE] += piece.count("\n")
                yield piece

        for ids in self._tokenizer.encode_stream(counted()):
            rows = self._tokenizer.columns(ids)
            self.skipped[BLANK_LINE] -= int((rows["tokens"] == self._tokenizer.end).sum())
            yield rows

    def _line_documents(self, pieces: Iterable[str]) -> Iterator[Columns]:
        """Each line is a document. Short ones are encoded in batches, and a very long one as a stream."""
        everything = lines_or_streams(pieces, _BATCH_CHARACTERS)
        for are_short, lines in itertools.groupby(everything, lambda line: isinstance(line, str)):
            if are_short:
                yield from self._documents(self._not_blank(map(str, lines)))
            else:
                for line in lines:
                    yield from self._one_document(line)

    def _one_document(
        self, text: Iterable[str], before: str = "", ends: bool = True, is_whole: bool = True
    ) -> Iterator[Columns]:
        """Encodes a document that comes in pieces, or the range of one that follows the text `before`."""
        pieces = iter(text)
        start = next(pieces, "")
        if is_whole and not start.strip():
            start += next(pieces, "")
            # A start that is so short is the whole document.
            if not start.strip() and len(start) < _BATCH_CHARACTERS // 4:
                self.skipped[EMPTY_DOCUMENT] += 1
                return
        self.has_text = True
        yield from map(self._tokenizer.columns, self._tokenizer.encode_stream(itertools.chain([start], pieces), before))
        if ends:
            yield self._tokenizer.columns([self._tokenizer.end])

    def _not_blank(self, lines: Iterable[str]) -> Iterator[Document]:
        for line in lines:
            if line.strip() or self._settings.keep_blank_lines:
                yield Document(line)
            else:
                self.skipped[BLANK_LINE] += 1

    def _documents(self, documents: Iterable[Document]) -> Iterator[Columns]:
        batch: list[Document] = []
        size = 0
        for document in documents:
            self.has_text = self.has_text or bool(document.text.strip())
            batch.append(document)
            size += len(document.text) + 64  # Even an empty document takes memory.
            if size >= _BATCH_CHARACTERS:
                yield self._tokenizer.encode_documents(batch)
                batch = []
                size = 0
        if batch:
            yield self._tokenizer.encode_documents(batch)
