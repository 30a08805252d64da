"""An index of a text's tokens by passage: a line, a document or a file, each with a hash that finds its copies.

The hash is a polynomial in the tokens, so that of a passage follows from those of its pieces, wherever they were cut.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

import numpy as np

from raytrain.data.prepared.shards import Array, Columns
from raytrain.data.text.tokenizers.base import Tokenizer

_BASE = np.uint64(0x9E3779B97F4A7C15)
_TOKENS_AT_ONCE = 1 << 16


class End(IntEnum):
    """What a passage ends with."""

    NOTHING = 0
    LINE = 1
    """Of running text, which is a plain file whose lines are not declared to be documents."""
    DOCUMENT = 2
    FILE = 3
    """Of running text."""


END_OF_FILE: Columns = {
    "hash": np.zeros(1, "<u8"),
    "length": np.zeros(1, "<i8"),
    "end": np.full(1, End.FILE, "u1"),
}


def index_tokens(tokens: Array, tokenizer: Tokenizer, is_running: bool) -> Iterator[Columns]:
    """The lines of running text, or else the documents."""
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        some = tokens[start : start + _TOKENS_AT_ONCE]
        ends = _line_ends(tokenizer)[some] * End.LINE if is_running else (some == tokenizer.end) * End.DOCUMENT
        each = {"hash": some.astype("<u8") + 1, "length": np.ones(len(some), "<i8"), "end": ends.astype("u1")}
        yield _joined(each, ends > End.NOTHING)


def regrouped(blocks: Iterable[Columns], closes: Callable[[Columns], Array]) -> Iterator[Columns]:
    """Joins each passage to the next, up to those that `closes` marks."""
    unfinished: Columns = {}
    for block in blocks:
        if not len(marks := closes(block)):
            continue
        if unfinished:
            block = {name: np.concatenate([unfinished[name], block[name]]) for name in block}
            marks = np.concatenate([[False], marks])
        whole = _joined(block, marks)
        unfinished = {} if marks[-1] else {name: column[-1:] for name, column in whole.items()}
        yield {name: column[: marks.sum()] for name, column in whole.items()}


def _joined(passages: Columns, closes: Array) -> Columns:
    lasts = np.append(np.flatnonzero(closes[:-1]), len(closes) - 1)
    firsts = np.append(0, lasts[:-1] + 1)
    starts = np.cumsum(passages["length"]) - passages["length"]
    offsets = starts - np.repeat(starts[firsts], lasts + 1 - firsts)
    return {
        "hash": np.add.reduceat(passages["hash"] * _BASE ** offsets.view("<u8"), firsts),
        "length": np.add.reduceat(passages["length"], firsts),
        "end": passages["end"][lasts],
    }


@functools.lru_cache(1)
def _line_ends(tokenizer: Tokenizer) -> Array:
    return np.array(["\n" in tokenizer.decode([index]) for index in range(len(tokenizer.vocabulary))])
