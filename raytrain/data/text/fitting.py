"""Gets the tokenizer for a text: by counting its tokens, by training on it, or by loading one that exists."""

from collections import Counter
from collections.abc import Iterator

from raytrain.config.data import TokenSettings
from raytrain.data.prepared.staging import Staging
from raytrain.data.text.documents import RecordDocuments, lines_or_streams
from raytrain.data.text.parts import Chunk, TextFiles, cut_into_parts
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.byte import ByteTokenizer
from raytrain.data.text.tokenizers.counted import COUNTED, WordTokenizer
from raytrain.data.text.tokenizers.existing import existing_tokenizer
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.data.text.work import PartTask, count_part, total_tally
from raytrain.errors import InputError

_BPE_SIZE = 16384
_BPE_SAMPLE_CHARACTERS = 100_000_000
_LONGEST_SAMPLE = 1 << 16


def fit_tokenizer(
    settings: TokenSettings, files: TextFiles, staging: Staging, tokenizer: Tokenizer | None
) -> tuple[Tokenizer, dict[str, float]]:
    """Returns the tokenizer, and each split's share of unknown words if it can have any.

    `tokenizer` is a trained model's, if the text is to be read with that one.
    """
    if tokenizer is None and settings.tokenizer not in COUNTED:
        tokenizer = _without_counting(settings, files, staging)
    if tokenizer:
        if not tokenizer.unknown_token:
            return tokenizer, {}
        settings = settings.model_copy(update={"tokenizer": tokenizer.name})
    counts = {split: _count(settings, chunks, staging) for split, chunks in files.items()}
    tokenizer = tokenizer or COUNTED[settings.tokenizer].fit(counts, settings)
    if not isinstance(tokenizer, WordTokenizer):
        return tokenizer, {}
    rates = {
        split: sum(words[word] for word in tokenizer.unknown(words)) / max(1, words.total())
        for split, words in counts.items()
    }
    return WordTokenizer(tokenizer.vocabulary, settings.keep_blank_lines), rates


def _without_counting(settings: TokenSettings, files: TextFiles, staging: Staging) -> Tokenizer:
    if settings.tokenizer == "byte":
        return ByteTokenizer()
    if settings.tokenizer != "bpe":
        return existing_tokenizer(settings.tokenizer, settings.end_token)
    staging.note("Training the tokenizer...")
    failures: list[InputError] = []
    sample = _sample(settings, files["train"], failures)
    tokenizer = SubwordTokenizer.train(sample, settings.vocabulary_size or _BPE_SIZE, settings.min_count)
    if failures:
        raise failures[0]
    return tokenizer


def _count(settings: TokenSettings, files: list[Chunk], staging: Staging) -> Counter[str]:
    tasks = [PartTask(part, settings, staging.work) for part in cut_into_parts(files, settings, None)]
    return total_tally(staging.map(count_part, tasks, "Counting"))


def _sample(settings: TokenSettings, files: list[Chunk], failures: list[InputError]) -> Iterator[str]:
    """Yields the start of each corpus, to train on. The library reads in its own thread, so errors go in `failures`."""
    corpora = [files]
    if settings.weights:
        corpora = [[chunk for chunk in files if chunk.file.entry == entry] for entry in range(len(settings.weights))]
    try:
        for corpus in corpora:
            left = _BPE_SAMPLE_CHARACTERS // len(corpora)
            for text in _texts(settings, corpus):
                yield from (text[start : start + _LONGEST_SAMPLE] for start in range(0, len(text), _LONGEST_SAMPLE))
                left -= len(text)
                if left <= 0:
                    break
    except InputError as error:
        failures.append(error)


def _texts(settings: TokenSettings, files: list[Chunk]) -> Iterator[str]:
    """Yields documents and lines. A long line is cut in the same places however its file was saved."""
    for chunk in files:
        if not chunk.is_plain:
            yield from (document.text for document in RecordDocuments(chunk, settings))
            continue
        for line in lines_or_streams(chunk.segment.text(), _LONGEST_SAMPLE):
            pieces = [line] if isinstance(line, str) else line
            rest = ""
            for piece in pieces:
                rest += piece
                cut = len(rest) // _LONGEST_SAMPLE * _LONGEST_SAMPLE
                yield rest[:cut]
                rest = rest[cut:]
            yield f"{rest}\n"
