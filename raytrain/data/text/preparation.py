"""Turns each split's files into token shards, part by part."""

import itertools
from collections import Counter, defaultdict
from dataclasses import replace

from raytrain.config.data import TokenSettings
from raytrain.config.formats import TEXT_FORMATS
from raytrain.config.section import SettingError
from raytrain.data.files.records.formats import data_files
from raytrain.data.files.sources import Source
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Staging
from raytrain.data.text.documents import NO_HEADER
from raytrain.data.text.fitting import fit_tokenizer
from raytrain.data.text.holding_out import Corpus, Shards, hold_out
from raytrain.data.text.parts import Stretch, cut_into_parts, whole
from raytrain.data.text.text_column import choose_columns
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.work import Result, Work, encode_part, measure_part
from raytrain.redaction import redact

Files = dict[str, list[Stretch]]


def prepare_text(
    settings: TokenSettings, sources: dict[str, list[Source]], staging: Staging, schema: Schema | None
) -> Dataset:
    """With a `schema`, the text is read with that tokenizer instead of one fitted to it."""
    files = {
        split: [whole(file, settings) for file in data_files(own, split, staging.note)]
        for split, own in sources.items()
    }
    _require_fit(settings, files, staging)
    if not settings.text_column and not settings.template:
        files = _with_columns(settings, files, staging)
    tokenizer, unknown = fit_tokenizer(settings, files, staging, schema if isinstance(schema, Tokenizer) else None)
    if schema is None:
        tokenizer.read_records = all(stretch.segment.format != "text" for stretch in files["train"])
    holds_out = schema is None and settings.valid is None and settings.valid_fraction > 0
    skipped: Counter[str] = Counter()
    encoded = {
        split: _encode(settings, split, own, tokenizer, staging, skipped, holds_out and split == "train")
        for split, own in files.items()
    }
    for split, rate in unknown.items():
        if rate:
            staging.note(f"{rate:.1%} of the {split} tokens are not in the vocabulary, and become <unk>.")
    corpora = {split: [corpus.shards for corpus in own] for split, own in encoded.items()}
    if holds_out:
        corpora["train"], held = hold_out(encoded["train"], settings, tokenizer, staging)
        corpora["valid"] = [held]
    joined = {split: list(itertools.chain(*each)) for split, each in corpora.items()}
    staging.shards = {split: shards for split, shards in joined.items() if shards}
    counts = {
        split: {"documents": sum(shard.documents for shard in shards), "tokens": _length(shards)}
        for split, shards in staging.shards.items()
    }
    remarks = {
        "unknown_rate": unknown,
        "skipped": {f"{name}s".replace(" ", "_"): count for name, count in (+skipped).items()},
    }
    lengths = list(map(_length, corpora["train"])) if settings.weights and schema is None else None
    return staging.finish(tokenizer, counts, {name: value for name, value in remarks.items() if value}, lengths)


def _require_fit(settings: TokenSettings, sources: Files, staging: Staging) -> None:
    for split, files in sources.items():
        for stretch in files:
            file = stretch.segment.file
            kind = stretch.segment.format
            if kind not in TEXT_FORMATS:
                raise SettingError(split, f"includes {file}, which holds arrays, not text. Set data.kind=table.")
            if kind == "text" and settings.loss_on:
                problem = "is plain text, which has no columns for data.loss_on"
                raise SettingError(split, f"includes {file}, which {problem}. Remove one.")
            if not staging.is_lasting or len(files) == 1:
                file.download(staging.note)


def _with_columns(settings: TokenSettings, files: Files, staging: Staging) -> Files:
    """Each file of records, with the text column of the entry that found it."""
    names = {split: list(map(redact, listed)) for split, listed in settings.sources().items()}

    def source(split: str, file: Stretch) -> str:
        return names[split][file.segment.file.entry]

    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for split, own in files.items():
        if parts := cut_into_parts([file for file in own if file.segment.format != "text"], settings, None):
            works = (Work(part, settings, staging.work) for part in parts)
            results = staging.map(measure_part, works, "Finding the text column", len(parts))
            for result, part in zip(results, parts, strict=True):
                sizes[source(split, part[0])].update(result.tally)
    columns = choose_columns(sizes)
    for column in sorted(set(columns.values()) - {"text", NO_HEADER}):
        staging.note(f"The text is read from the column {column!r}. data.text_column chooses another.")
    return {
        split: [replace(file, column=columns.get(source(split, file))) for file in own] for split, own in files.items()
    }


def _encode(
    settings: TokenSettings,
    split: str,
    files: list[Stretch],
    tokenizer: Tokenizer,
    staging: Staging,
    skipped: Counter[str],
    indexed: bool,
) -> list[Corpus]:
    parts, schema = cut_into_parts(files, settings, tokenizer), tokenizer.to_bytes()
    works = (Work(part, settings, staging.work, schema, indexed) for part in parts)
    results: list[Result] = list(staging.map(encode_part, works, f"Encoding data.{split}", len(parts)))
    if reused := sum(result.reused for result in results):
        staging.note(f"{reused:,} of the {len(parts):,} parts of data.{split} were done already.")
    problem = next((f" The first: {each.first_problem}." for each in results if each.first_problem), "")
    tally: Counter[str] = Counter()
    for result in results:
        tally.update(result.tally)
    for name, count in (+tally).items():
        staging.note(f"Skipped {count:,} {name}{'s' * (count > 1)} in data.{split}.{problem * (name == 'bad record')}")
    skipped.update(+tally)
    corpora = []
    is_mixed = split == "train" and bool(settings.weights)
    for _, group in itertools.groupby(
        zip(parts, results, strict=True), lambda pair: is_mixed and pair[0][0].segment.file.entry
    ):
        own_parts, own = zip(*group, strict=True)
        if not any(result.has_text for result in own):
            first = own_parts[0][0].segment.file
            raise SettingError(split, f"has no text: {first} is empty or blank.{problem} Name a file with text in it.")
        shards = [shard for result in own for shard in result.shards]
        index = [shard for result in own for shard in result.index]
        has_running_text = any(stretch.is_running(settings) for part in own_parts for stretch in part)
        corpora.append(Corpus(shards, index, has_running_text))
    return corpora


def _length(shards: Shards) -> int:
    return sum(shard.count for shard in shards)
