"""Prepares chats and preferences: renders each row with the chat template, tokenizes it and marks what is trained."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raytrain.config.section import SettingError
from raytrain.config.sequences import NO_TEMPLATE, ChatSettings
from raytrain.data.arrays import Array, Columns, lengths_of, ragged, row_count
from raytrain.data.files.decoding import read_text
from raytrain.data.files.records.formats import data_files
from raytrain.data.files.sources import Files, Source
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Staging
from raytrain.data.sequences.conversations import Conversation, read_conversation, read_preference, with_messages_parsed
from raytrain.data.sequences.rows import CUT, GROUP, SplitReport, Spool, digest_of, segment_of
from raytrain.data.sequences.schema import ChatSchema, PreferenceSchema
from raytrain.data.sequences.templates import plain_template, uses_tools
from raytrain.data.sequences.tokenizers import find_tokenizer
from raytrain.data.text.documents import BadRecord, records_of
from raytrain.data.text.tokenizers.base import Document
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.errors import InputError
from raytrain.storage.location import Location

NOTHING_TO_TRAIN = "nothing_to_train_on"
SPLIT_BY_TURN = "split_by_turn"
TOOLS_AS_TEXT = "tools_as_text"
_NOTES = {
    CUT: "cut to {length:,} tokens, a limit that task.window sets",
    NOTHING_TO_TRAIN: "left out, with nothing to train on within {length:,} tokens",
    SPLIT_BY_TURN: "split by turn, because the chat template rewrites earlier turns",
    TOOLS_AS_TEXT: "with their tools written out as text, because the chat template has no place for them",
}
_EXAMPLE_CHARACTERS = 600

Read = Callable[[Mapping[str, Any]], Sequence[Conversation]]
"""Gives a row's conversation, or the two of a preference."""


class _Example(NamedTuple):
    """This is one row to be, with a document for each of its conversations."""

    documents: Sequence[Document]
    group: int


def prepare_chats(settings: ChatSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    """With a `schema`, the rows are rendered with its template and tokenizer."""
    return _prepare(settings, sources, staging, schema, ChatSchema, lambda row: [read_conversation(row)])


def prepare_preferences(settings: ChatSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    return _prepare(settings, sources, staging, schema, PreferenceSchema, read_preference)


def _prepare(
    settings: ChatSettings,
    sources: Files,
    staging: Staging,
    known: Schema | None,
    kind: type[ChatSchema],
    read: Read,
) -> Dataset:
    files = data_files(sources, staging.note)
    schema = known if isinstance(known, ChatSchema) else _new_schema(kind, settings, files["train"], staging, read)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    summary = schema.summary()
    for split, found in files.items():
        report = SplitReport(split, settings, staging.note)
        spool = Spool(split, staging)
        for block in report.in_blocks(_examples(found, settings, report, schema, read)):
            spool.add(_encode(block, schema, report.counts))
        report.note_counts(_NOTES, schema.max_length)
        if not len(spool) and not report.counts[NOTHING_TO_TRAIN]:
            raise SettingError(split, f"has no row that can be read, in {found[0]}. Check the file.")
        if not len(spool):
            problem = f"has no row with an assistant's turn within {schema.max_length:,} tokens, in {found[0]}"
            raise SettingError(split, f"{problem}. Check the file, or raise task.window.")
        for target, rows in spool.parts(settings, holds_out=known is None):
            staging.add(target, rows)
            for prefix in schema.prefixes:
                counts[target]["tokens"] += int(lengths_of(rows[f"{prefix}tokens"]).sum())
                counts[target]["trained_tokens"] += sum(map(np.count_nonzero, rows[f"{prefix}trained"]))
                if row_count(rows) and f"{prefix}example" not in summary:
                    summary[f"{prefix}example"] = _marked(rows, prefix, schema)
        counts[split].update({CUT: 0, NOTHING_TO_TRAIN: 0, **report.counts})
    return staging.finish(schema, counts, summary)


def _new_schema(
    kind: type[ChatSchema], settings: ChatSettings, train: list[Source], staging: Staging, read: Read
) -> ChatSchema:
    """Chooses the template. The tokenizer's end token then becomes the one that ends a turn."""
    found = find_tokenizer(settings)
    if not isinstance(found.tokenizer, SubwordTokenizer):
        raise SettingError("tokenizer", f"names a {found.tokenizer.name} tokenizer. Chats need one of subwords.")
    source = found.config.get("chat_template")
    if settings.chat_template == NO_TEMPLATE:
        source = None
    elif settings.chat_template:
        file = Source(Location.of(settings.chat_template), settings.chat_template)
        source = "".join(read_text(file.fetch(staging.scratch), str(file), "utf-8")).removesuffix("\n")
    elif not source:
        rows = _conversations(train, settings, SplitReport("train", settings, staging.note), read, lambda row: row)
        if not all(conversation.is_plain for row in rows for conversation in row):
            source = plain_template(found.tokenizer.start())
            staging.note(
                f"{settings.tokenizer} has no chat template, so turns begin with User: and Assistant:. "
                "data.chat_template names another."
            )
    schema = kind(found.tokenizer, {**found.config, "chat_template": source}, found.max_length, found.stop_tokens)
    try:
        end_token = schema.template.end_token
    except BadRecord as problem:
        raise InputError(f"Of a user's turn and its answer, {problem}. Name another in data.chat_template.") from None
    return replace(schema, tokenizer=SubwordTokenizer(found.tokenizer.definition, end_token))


def _conversations(
    files: list[Source],
    settings: ChatSettings,
    report: SplitReport,
    read: Read,
    convert: Callable[[Sequence[Conversation]], Any],
) -> Iterator[Any]:
    """Yields what `convert` makes of each row. A row that either function finds bad is rejected by its line."""
    for file in files:
        segment = segment_of(file, report.split, settings)
        reject = functools.partial(report.reject, segment)
        restore: Any = {"jsonl": dict, "csv": with_messages_parsed}.get(segment.format, _without_nulls)
        for number, row in records_of(segment, lambda columns, _: columns, reject):
            try:
                yield convert(read(restore(row)))
            except BadRecord as problem:
                reject(number, str(problem))


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Drops the fields that a file of columns gives to every message or tool because some other has them."""

    def stripped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item) for key, item in value.items() if item is not None}
        return list(map(stripped, value)) if isinstance(value, list) else value

    return {name: stripped(cell) for name, cell in row.items()}


def _examples(
    files: list[Source], settings: ChatSettings, report: SplitReport, schema: ChatSchema, read: Read
) -> Iterator[_Example]:
    template = schema.template

    def render(row: Sequence[Conversation]) -> list[_Example]:
        documents = [template.documents(conversation) for conversation in row]
        if not all(documents):
            report.counts[NOTHING_TO_TRAIN] += 1
            return []
        if max(map(len, documents)) > 1:
            if len(row) > 1:
                raise BadRecord("an answer has several turns, and the chat template rewrites the earlier ones")
            report.counts[SPLIT_BY_TURN] += 1
        if uses_tools(row[0]) and not template.takes_tools:
            report.counts[TOOLS_AS_TEXT] += 1
        group = digest_of(message["content"] for message in row[0].messages if message["role"] != "assistant")
        return [_Example(sides, group) for sides in zip(*documents, strict=True)]

    return itertools.chain.from_iterable(_conversations(files, settings, report, read, render))


def _encode(block: list[_Example], schema: ChatSchema, counts: Counter[str]) -> Columns:
    """Tokenizes and cuts the examples, and leaves out those that have nothing to train on after that."""
    tokenizer = schema.tokenizer
    prefixes = schema.prefixes
    encoded = tokenizer.encode_with_masks([document for example in block for document in example.documents])
    columns: dict[str, list[Array]] = {f"{prefix}{name}": [] for prefix in prefixes for name in ("tokens", "trained")}
    groups = []
    for example in block:
        whole = [next(encoded) for _ in prefixes]
        # Nothing predicts a row's first token.
        sides = [(ids[: schema.max_length], [False, *mask[1 : schema.max_length]]) for ids, mask in whole]
        are_alike = len(sides) > 1 and sides[0] == sides[1]
        if are_alike or not all(any(mask) for _, mask in sides):
            counts[NOTHING_TO_TRAIN] += 1
            continue
        counts[CUT] += any(any(mask[schema.max_length :]) for _, mask in whole)
        groups.append(example.group)
        for prefix, (ids, mask) in zip(prefixes, sides, strict=True):
            for name, column in tokenizer.columns(ids, mask).items():
                columns[prefix + name].append(column)
    return {GROUP: np.array(groups, np.int64), **{name: ragged(rows) for name, rows in columns.items()}}


def _marked(rows: Columns, prefix: str, schema: ChatSchema) -> str:
    """Shows the first row's text with its trained tokens between ⟦ and ⟧, and the middle of a long stretch left out."""
    parts = []
    pairs = zip(rows[f"{prefix}tokens"][0].tolist(), rows[f"{prefix}trained"][0].tolist(), strict=True)
    for is_trained, run in itertools.groupby(pairs, lambda pair: pair[1]):
        text = schema.tokenizer.decode(token for token, _ in run)
        if len(text) > _EXAMPLE_CHARACTERS:
            text = f"{text[: _EXAMPLE_CHARACTERS // 2]} […] {text[-_EXAMPLE_CHARACTERS // 2 :]}"
        parts.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(parts)
