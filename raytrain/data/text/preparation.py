"""Prepares text: fits a tokenizer, encodes each split's files part by part, and holds out tokens to validate on."""

from collections import Counter, defaultdict
from dataclasses import replace

from raytrain.config.data import TokenSettings
from raytrain.config.formats import TEXT_FORMATS
from raytrain.config.section import SettingError
from raytrain.data.files.records.formats import data_files
from raytrain.data.files.sources import Files
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.shards import total_rows
from raytrain.data.prepared.staging import Staging
from raytrain.data.text.documents import BAD_RECORD, NO_HEADER
from raytrain.data.text.fitting import fit_tokenizer
from raytrain.data.text.holding_out import EncodedCorpus, hold_out
from raytrain.data.text.parts import Chunk, TextFiles, cut_into_parts, whole_file
from raytrain.data.text.text_column import choose_columns
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.work import PartTask, encode_part, measure_part, total_tally
from raytrain.redaction import redact


def prepare_text(settings: TokenSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    """With a `schema`, the text is read with that tokenizer instead of one fitted to it."""
    files = _text_files(settings, sources, staging)
    if not settings.text_column and not settings.template:
        files = _with_text_columns(settings, files, staging)
    known = schema if isinstance(schema, Tokenizer) else None
    tokenizer, unknown_rates = fit_tokenizer(settings, files, staging, known)
    if schema is None:
        tokenizer.read_records = not any(chunk.is_plain for chunk in files["train"])

    holds_out = schema is None and settings.valid is None and settings.valid_fraction > 0
    skipped: Counter[str] = Counter()
    encoded = {
        split: _encode(settings, split, chunks, tokenizer, staging, skipped, indexed=holds_out and split == "train")
        for split, chunks in files.items()
    }
    for split, rate in unknown_rates.items():
        if rate:
            staging.note(f"{rate:.1%} of the {split} tokens are not in the vocabulary, and become <unk>.")
    corpora = {split: [corpus.shards for corpus in encoded[split]] for split in files}
    if holds_out:
        corpora["train"], held = hold_out(encoded["train"], settings, tokenizer, staging)
        if held:
            corpora["valid"] = [held]

    shards = {split: [shard for corpus in corpora[split] for shard in corpus] for split in corpora}
    counts = {
        split: {"documents": sum(shard.documents for shard in written), "tokens": total_rows(written)}
        for split, written in shards.items()
    }
    summary = tokenizer.summary()
    if unknown_rates:
        summary["unknown_rate"] = unknown_rates
    if skipped:
        summary["skipped"] = {f"{reason}s".replace(" ", "_"): count for reason, count in skipped.items()}
    lengths = list(map(total_rows, corpora["train"])) if settings.weights and schema is None else None
    return staging.commit(tokenizer, shards, counts, summary, lengths)


def _text_files(settings: TokenSettings, sources: Files, staging: Staging) -> TextFiles:
    """Each split's data files, checked against the settings."""
    files = {
        split: [whole_file(file, settings) for file in found]
        for split, found in data_files(sources, staging.note).items()
    }
    for split, chunks in files.items():
        for chunk in chunks:
            if chunk.segment.format not in TEXT_FORMATS:
                raise SettingError(split, f"includes {chunk.file}, which holds arrays, not text. Set data.kind=table.")
            if chunk.is_plain and settings.loss_on:
                problem = "is plain text, which has no columns for data.loss_on"
                raise SettingError(split, f"includes {chunk.file}, which {problem}. Remove one.")
            # Parallel tasks each download their own files, but only this process can show the progress.
            if not staging.is_persistent or len(chunks) == 1:
                chunk.file.download(staging.note)
    return files


def _with_text_columns(settings: TokenSettings, files: TextFiles, staging: Staging) -> TextFiles:
    """Gives each file of records its text column. All the files that one name in the config finds get the same."""
    names = {split: list(map(redact, listed)) for split, listed in settings.sources().items()}
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for split, chunks in files.items():
        if parts := cut_into_parts([chunk for chunk in chunks if not chunk.is_plain], settings, None):
            tasks = [PartTask(part, settings, staging.work) for part in parts]
            for result, part in zip(staging.map(measure_part, tasks, "Finding the text column"), parts, strict=True):
                sizes[names[split][part[0].file.entry]].update(result.tally)
    columns = choose_columns(sizes)
    for column in sorted(set(columns.values()) - {"text", NO_HEADER}):
        staging.note(f"The text is read from the column {column!r}. data.text_column chooses another.")
    return {
        split: [replace(chunk, column=columns.get(names[split][chunk.file.entry])) for chunk in chunks]
        for split, chunks in files.items()
    }


def _encode(
    settings: TokenSettings,
    split: str,
    files: list[Chunk],
    tokenizer: Tokenizer,
    staging: Staging,
    skipped: Counter[str],
    indexed: bool,
) -> list[EncodedCorpus]:
    """Writes a split's shards, as one corpus or as one for each entry of a mix. What it skips is added to `skipped`."""
    parts = cut_into_parts(files, settings, tokenizer)
    schema = tokenizer.to_bytes()
    tasks = [PartTask(part, settings, staging.work, schema, indexed) for part in parts]
    results = list(staging.map(encode_part, tasks, f"Encoding data.{split}"))
    if reused := sum(result.reused for result in results):
        staging.note(f"{reused:,} of the {len(parts):,} parts of data.{split} were done already.")

    problem = next((f" The first: {result.first_problem}." for result in results if result.first_problem), "")
    for reason, count in total_tally(results).items():
        plural = "s" if count > 1 else ""
        example = problem if reason == BAD_RECORD else ""
        staging.note(f"Skipped {count:,} {reason}{plural} in data.{split}.{example}")
        skipped[reason] += count

    is_mixed = split == "train" and settings.weights
    corpora: dict[int, EncodedCorpus] = {}
    for part, result in zip(parts, results, strict=True):
        file = part[0].file
        corpus = corpora.setdefault(file.entry if is_mixed else 0, EncodedCorpus(file))
        corpus.shards += result.shards
        corpus.index += result.index
        corpus.has_text |= result.has_text
        corpus.has_running_text |= any(chunk.is_running(settings) for chunk in part)
    for corpus in corpora.values():
        if not corpus.has_text:
            advice = "Name a file with text in it."
            raise SettingError(split, f"has no text: {corpus.first_file} is empty or blank.{problem} {advice}")
    return list(corpora.values())
