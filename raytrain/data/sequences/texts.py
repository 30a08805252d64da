"""Prepares texts and pairs of texts, each with its class, its number or its target text."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raytrain.config.section import SettingError
from raytrain.config.sequences import TextsSettings
from raytrain.data.arrays import Array, Columns, lengths_of, row_count, select_rows
from raytrain.data.files.records.formats import data_files, find_column
from raytrain.data.files.sources import Files, Source
from raytrain.data.labels import class_counts, is_labelled, note_look_alikes, note_unlabelled
from raytrain.data.notes import Note
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Staging
from raytrain.data.sequences.answers import Labels, number_in
from raytrain.data.sequences.columns import choose_columns, read_rows_of
from raytrain.data.sequences.rows import CUT, GROUP, SplitReport, Spool, as_text, digest_of, segment_of
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.sequences.tokenizers import FoundTokenizer, find_tokenizer
from raytrain.data.text.documents import BadRecord, column_list
from raytrain.data.text.tokenizers.counted import WordTokenizer

EMPTY = "empty"
_NOTES = {CUT: "cut to {length:,} tokens", EMPTY: "left out, with no text"}


class _Row(NamedTuple):
    """This is one row's texts, with its answer: a label's code, a number or a text."""

    texts: tuple[str, ...]
    answer: Any


def prepare_texts(settings: TextsSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    """With a `schema`, the rows take its tokenizer and classes."""
    files = data_files(sources, staging.note)
    known = schema if isinstance(schema, TextsSchema) else None
    texts = known or _new_schema(settings, files["train"], staging.note)
    labels = Labels(texts.answer_column, settings)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    spools = {split: Spool(split, staging) for split in files}
    for split, found in files.items():
        report = SplitReport(split, settings, staging.note)
        for block in report.in_blocks(_rows(found, settings, report, texts, labels)):
            spools[split].add(_encode(block, texts, report.counts))
        report.note_counts(_NOTES, texts.max_length)
        counts[split].update({CUT: 0, **report.counts})
    lookup = None
    if texts.answers == "classes":
        if not known:
            classes, multi_label = labels.classes()
            texts = replace(texts, classes=classes, multi_label=multi_label)
            note_look_alikes(texts.answer_column, classes, staging.note)
        lookup = labels.lookup(texts.classes, texts.multi_label)

    trained = []
    for split, spool in spools.items():
        kept: Counter[str] = Counter()
        for target, rows in spool.parts(settings, known is None, functools.partial(_with_classes, lookup)):
            staging.add(target, rows)
            kept[target] += row_count(rows)
            counts[target]["tokens"] += int(lengths_of(rows["tokens"]).sum())
            if target == "train" and "label" in rows:
                trained.append(rows["label"])
        if not kept[split]:
            raise SettingError(split, f"has no row with a text and its answer, in {files[split][0]}. Check the file.")
        note_unlabelled(len(spool) - kept.total(), "rows", split, staging.note)
    if trained and not known:
        texts = _with_statistics(texts, np.concatenate(trained))
    return staging.finish(texts, counts)


def _new_schema(settings: TextsSettings, train: list[Source], note: Note) -> TextsSchema:
    """Chooses the columns and the tokenizer. The classes and the statistics are added once all rows are read."""
    text_columns, answer_column = choose_columns(segment_of(train[0], "train", settings), settings)
    if not settings.text_column or not (settings.label_column or settings.target_column):
        key = "target_column" if settings.answers == "texts" else "label_column"
        note(
            f"The text is in {' and '.join(map(repr, text_columns))}, and its answer in {answer_column!r}. "
            f"data.text_column and data.{key} choose other columns."
        )
    assert settings.max_length
    assert settings.answers
    found = FoundTokenizer(WordTokenizer.from_counts(Counter()), settings.max_length)
    if settings.tokenizer != "word":
        found = find_tokenizer(settings)
    schema = TextsSchema(
        found.tokenizer, found.config, found.max_length, text_columns, answer_column, settings.answers, [], [], None, 0
    )
    if settings.tokenizer != "word":
        return schema
    words: Counter[str] = Counter()
    for row in _rows(train, settings, SplitReport("train", settings, note), schema, Labels(answer_column, settings)):
        for text in (*row.texts, row.answer) if schema.answers == "texts" else row.texts:
            words.update(WordTokenizer.split_document(text))
    return replace(schema, tokenizer=WordTokenizer.from_counts(words))


def _rows(
    files: list[Source], settings: TextsSettings, report: SplitReport, schema: TextsSchema, labels: Labels
) -> Iterator[_Row]:
    text_columns: Sequence[str] = settings.text_column or schema.text_columns
    answer_column = settings.label_column or settings.target_column or schema.answer_column
    for file in files:
        segment = segment_of(file, report.split, settings)
        reject = functools.partial(report.reject, segment)
        for number, row in read_rows_of(segment, [*text_columns, answer_column], reject):
            try:
                texts = tuple(as_text(_cell(row, name), f"its {name}") for name in text_columns)
                if not "".join(texts).strip():
                    report.counts[EMPTY] += 1
                    continue
                where = functools.partial(segment.where, number)
                yield _Row(texts, _answer(_cell(row, answer_column), schema, labels, where, settings))
            except BadRecord as problem:
                reject(number, str(problem))


def _cell(row: dict[str, Any], name: str) -> Any:
    if (column := find_column(name, row)) is None:
        raise BadRecord(f"it has no column {name!r}, only {column_list(row)}")
    return row[column]


def _answer(cell: Any, schema: TextsSchema, labels: Labels, where: Callable[[], str], settings: TextsSettings) -> Any:
    column = schema.answer_column
    if schema.answers == "numbers":
        return number_in(cell, column)
    may_have_none = schema.answers == "classes" and (settings.multi_label or isinstance(cell, list))
    if not may_have_none and not as_text(cell, f"its {column}").strip():
        raise BadRecord(f"its {column} is empty")
    return labels.code(cell, where) if schema.answers == "classes" else as_text(cell, f"its {column}")


def _encode(block: list[_Row], schema: TextsSchema, counts: Counter[str]) -> Columns:
    columns, is_cut = schema.encode([row.texts for row in block])
    if schema.answers == "texts":
        targets, is_target_cut = schema.encode([(row.answer,) for row in block])
        columns["target"] = targets["tokens"]
        is_cut |= is_target_cut
    else:
        columns["label"] = np.array([row.answer for row in block], "f4" if schema.answers == "numbers" else "i8")
    counts[CUT] += int(is_cut.sum())
    return {**columns, GROUP: np.array([digest_of(row.texts) for row in block])}


def _with_classes(lookup: Array | None, rows: Columns) -> Columns:
    """Replaces the labels' codes with classes, and leaves out the rows that have no label."""
    if lookup is None:
        return rows
    labels = lookup[rows["label"]]
    return select_rows({**rows, "label": labels}, is_labelled(labels))


def _with_statistics(schema: TextsSchema, labels: Array) -> TextsSchema:
    if schema.answers == "numbers":
        return replace(schema, mean=float(labels.mean(dtype=np.float64)))
    multi_label = schema.multi_label and replace(schema.multi_label, rows=len(labels))
    return replace(schema, class_counts=class_counts(labels, len(schema.classes)).tolist(), multi_label=multi_label)
