"""The tokenizer for a corpus: counted from it, trained on it, or one that exists."""

from collections import Counter
from collections.abc import Iterator

from raytrain.config.data import TokenSettings
from raytrain.data.prepared.staging import Staging
from raytrain.data.text.documents import RecordDocuments, lines_or_streams
from raytrain.data.text.parts import Stretch, cut_into_parts
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.byte import ByteTokenizer
from raytrain.data.text.tokenizers.counted import COUNTED, CountedTokenizer, WordTokenizer
from raytrain.data.text.tokenizers.existing import existing_tokenizer
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.data.text.work import Work, count_part
from raytrain.errors import InputError

_BPE_SIZE = 16384
_BPE_SAMPLE_CHARACTERS = 100_000_000
_LONGEST_SAMPLE = 1 << 16


def fit_tokenizer(
    settings: TokenSettings, sources: dict[str, list[Stretch]], staging: Staging, known: Tokenizer | None
) -> tuple[Tokenizer, dict[str, float]]:
    """Also gives each split's share of unknown words, for a tokenizer that can have any."""
    tokenizer = known or (None if settings.tokenizer in COUNTED else _uncounted(settings, sources, staging))
    if tokenizer and not tokenizer.unknown_token:
        return tokenizer, {}
    counting = settings.model_copy(update={"tokenizer": tokenizer.name}) if tokenizer else settings
    counts = {split: _count(counting, files, staging) for split, files in sources.items()}
    tokenizer = tokenizer or COUNTED[settings.tokenizer].fit(counts, settings)
    assert isinstance(tokenizer, CountedTokenizer)
    if isinstance(tokenizer, WordTokenizer):
        tokenizer = WordTokenizer(tokenizer.vocabulary, settings.keep_blank_lines)
    rates = {
        split: sum(own[token] for token in tokenizer.unknown(own)) / max(1, own.total())
        for split, own in counts.items()
    }
    return tokenizer, rates if tokenizer.unknown_token else {}


def _uncounted(settings: TokenSettings, sources: dict[str, list[Stretch]], staging: Staging) -> Tokenizer:
    if settings.tokenizer == "byte":
        return ByteTokenizer()
    if settings.tokenizer != "bpe":
        return existing_tokenizer(settings)
    staging.note("Training the tokenizer...")
    failures: list[InputError] = []
    sample = _sample(settings, sources["train"], failures)
    tokenizer = SubwordTokenizer.train(sample, settings.vocabulary_size or _BPE_SIZE, settings.min_count)
    if failures:
        raise failures[0]
    return tokenizer


def _count(settings: TokenSettings, files: list[Stretch], staging: Staging) -> Counter[str]:
    counts: Counter[str] = Counter()
    parts = cut_into_parts(files, settings, None)
    for result in staging.map(
        count_part, (Work(part, settings, staging.work) for part in parts), "Counting", len(parts)
    ):
        counts.update(result.tally)
    return counts


def _sample(settings: TokenSettings, files: list[Stretch], failures: list[InputError]) -> Iterator[str]:
    """The start of each corpus. The library reads it in a thread of its own, so an error is left in `failures`."""
    entries = sorted({file.segment.file.entry for file in files}) if settings.weights else [None]
    try:
        for entry in entries:
            left = _BPE_SAMPLE_CHARACTERS // len(entries)
            for text in _texts(settings, [file for file in files if entry in (None, file.segment.file.entry)]):
                yield from (text[start : start + _LONGEST_SAMPLE] for start in range(0, len(text), _LONGEST_SAMPLE))
                if (left := left - len(text)) <= 0:
                    break
    except InputError as error:
        failures.append(error)


def _texts(settings: TokenSettings, files: list[Stretch]) -> Iterator[str]:
    """Cut in the same places however the files were saved."""
    for file in files:
        if (segment := file.segment).format != "text":
            yield from (document.text for document in RecordDocuments(segment, settings, Counter(), file.column))
            continue
        for line in lines_or_streams(segment.text(), _LONGEST_SAMPLE):
            rest = ""
            for piece in [line] if isinstance(line, str) else line:
                cut = len(rest := rest + piece) // _LONGEST_SAMPLE * _LONGEST_SAMPLE
                yield rest[:cut]
                rest = rest[cut:]
            yield f"{rest}\n"
