"""An index of a text's tokens by passage: a line, a document or a file, each with a hash that finds its copies.

The hash is a polynomial in the tokens, so that of a passage follows from those of its pieces, wherever they were cut.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

import numpy as np

from raytrain.data.arrays import Array, Columns, concatenate_rows, select_rows
from raytrain.data.text.tokenizers.base import Tokenizer

_BASE = np.uint64(0x9E3779B97F4A7C15)
_TOKENS_AT_ONCE = 1 << 16


class End(IntEnum):
    """This says what a passage ends with. Only running text has passages that end with a line or a file."""

    NOTHING = 0
    LINE = 1
    DOCUMENT = 2
    FILE = 3


END_OF_FILE: Columns = {
    "hash": np.zeros(1, "<u8"),
    "length": np.zeros(1, "<i8"),
    "end": np.full(1, End.FILE, "u1"),
}


def index_tokens(tokens: Array, tokenizer: Tokenizer, is_running: bool) -> Iterator[Columns]:
    """Yields the `hash`, `length` and `end` of each line of running text, or else of each document."""
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        block = tokens[start : start + _TOKENS_AT_ONCE]
        closes = _line_ends(tokenizer)[block] if is_running else block == tokenizer.end
        ends = np.zeros(len(block), "u1")
        ends[closes] = End.LINE if is_running else End.DOCUMENT
        yield _joined({"hash": block.astype("<u8") + 1, "length": np.ones(len(block), "<i8"), "end": ends}, closes)


def regrouped(blocks: Iterable[Columns], closes: Callable[[Columns], Array]) -> Iterator[Columns]:
    """Joins each passage to the next, across blocks, up to those that `closes` marks."""
    unfinished: Columns = {}
    for block in blocks:
        marks = closes(block)
        if not len(marks):
            continue
        if unfinished:
            block = concatenate_rows([unfinished, block])
            marks = np.concatenate([[False], marks])
        joined = _joined(block, marks)
        unfinished = {} if marks[-1] else select_rows(joined, slice(-1, None))
        yield select_rows(joined, slice(marks.sum()))


def _joined(passages: Columns, closes: Array) -> Columns:
    """Joins the passages up to each that the mask `closes` marks. Those after the last mark become one more."""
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
    """For each token id, whether its text holds a line break."""
    return np.array(["\n" in tokenizer.decode([index]) for index in range(len(tokenizer.vocabulary))])
