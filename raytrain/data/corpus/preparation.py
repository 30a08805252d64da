"""Turns each split's files into token shards, part by part."""

import itertools
from collections import Counter

from raytrain.config.data import TokenSettings
from raytrain.config.formats import TEXT_FORMATS
from raytrain.config.section import SettingError
from raytrain.data.corpus.fitting import fit_tokenizer
from raytrain.data.corpus.parts import cut_into_parts, whole
from raytrain.data.corpus.work import Result, Work, encode_part
from raytrain.data.dataset import Dataset
from raytrain.data.records.formats import data_files
from raytrain.data.schema import Schema
from raytrain.data.shards import ShardWriter, WrittenShard, map_shard
from raytrain.data.sources import Source
from raytrain.data.staging import Staging
from raytrain.data.tokenizers.base import Tokenizer
from raytrain.errors import StorageError

Shards = list[WrittenShard]


def prepare_text(
    settings: TokenSettings, sources: dict[str, list[Source]], staging: Staging, schema: Schema | None
) -> Dataset:
    """With a `schema`, the text is read with that tokenizer instead of one fitted to it."""
    sources = {split: data_files(files, split, staging.note) for split, files in sources.items()}
    _require_fit(settings, sources, staging)
    tokenizer, unknown = fit_tokenizer(settings, sources, staging, schema if isinstance(schema, Tokenizer) else None)
    skipped: Counter[str] = Counter()
    corpora = {split: _encode(settings, split, files, tokenizer, staging, skipped) for split, files in sources.items()}
    for split, rate in unknown.items():
        if rate:
            staging.note(f"{rate:.1%} of the {split} tokens are not in the vocabulary, and become <unk>.")
    if schema is None and (held_out := settings.held_out(total := sum(map(_length, corpora["train"])))):
        cuts = [_cut(each, held_out * _length(each) // total, tokenizer, staging) for each in corpora["train"]]
        corpora["train"], corpora["valid"] = [kept for kept, _ in cuts], [held for _, held in cuts]
        staging.note(f"data.valid is unset, so the last {held_out:,} of {total:,} tokens are held out to validate.")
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


def _require_fit(settings: TokenSettings, sources: dict[str, list[Source]], staging: Staging) -> None:
    for split, files in sources.items():
        for file in files:
            kind = whole(file, settings).segment.format
            if kind not in TEXT_FORMATS:
                raise SettingError(split, f"includes {file}, which holds arrays, not text. Set data.kind=table.")
            if kind == "text" and settings.loss_on:
                problem = "is plain text, which has no columns for data.loss_on"
                raise SettingError(split, f"includes {file}, which {problem}. Remove one.")
            if not staging.is_lasting or len(files) == 1:
                file.download(staging.note)


def _encode(
    settings: TokenSettings,
    split: str,
    files: list[Source],
    tokenizer: Tokenizer,
    staging: Staging,
    skipped: Counter[str],
) -> list[Shards]:
    """The shards of each corpus in a mix, or else of the whole split."""
    parts, schema = cut_into_parts(files, settings, tokenizer), tokenizer.to_bytes()
    works = (Work(part, settings, staging.work, schema) for part in parts)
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
        corpora.append([shard for result in own for shard in result.shards])
    return corpora


def _length(shards: Shards) -> int:
    return sum(shard.count for shard in shards)


def _cut(shards: Shards, held_out: int, tokenizer: Tokenizer, staging: Staging) -> tuple[Shards, Shards]:
    """All but the last `held_out` tokens, and those. Only the shard that the cut falls in is written again."""
    kept, held = list(shards), Shards()
    while held_out and held_out >= kept[-1].count:
        held.insert(0, kept.pop())
        held_out -= held[0].count
    if held_out:
        if (content := (file := staging.work / kept.pop().file).read()) is None:
            raise StorageError(f"{file} has gone while the data was being prepared. Run the command again.")
        halves = []
        for rows in (slice(None, -held_out), slice(-held_out, None)):
            writer = ShardWriter(staging.work, staging.shard_bytes, tokenizer.end)
            writer.add({name: column[rows] for name, column in map_shard(content).items()})
            halves.append(writer.close())
        kept, held = kept + halves[0], halves[1] + held
    return kept, held
