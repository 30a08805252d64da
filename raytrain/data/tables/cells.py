"""Finds what kind of value a cell holds, and its number. Cells are taken as text, so every format reads alike."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.arrays import Array

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_ZONE = r"(Z|[-+]\d\d(:?\d\d)?)"
# A cell is of the first kind that fits, or else a name. The unclear kinds are refused, since as names they would train.
_KINDS = {
    "whole": r"[-+]?(0|[1-9]\d*)",
    "decimal": r"[-+]?(((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf(inity)?)",
    "missing": r"|nan|nat|na|n/a|#n/a|null",
    "bool": r"true|false",
    "comma": r"[-+]?((0|[1-9]\d{3,}),\d+|[1-9]\d*,(\d\d?|\d{4,}))(e[-+]?\d+)?",
    "time": rf"\d{{4}}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?{_ZONE}?)?",
    "list": r"(?s)\[\s*([-\d\[\]'\"]|true|false|nan)(.*\])?",
    "name": r"\d+",
    "unclear date": r"(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d\d|\d\d?:\d\d|-?\d+ days?,? \d).*|\d{4}[-/]\d\d"
    rf"|([a-z]+,? )?(\d\d?[a-z]{{0,2}}[-/. ]+{_MONTH}|{_MONTH} \d\d?[a-z]{{0,2}})[-/, ]+\d\d.*|{_MONTH}[- ]\d{{4}}",
    "unclear number": r"[-+(]?[$€£]?\pZ?-?\d+([,.'\pZ]\d{3})*([.,]\d+)?\pZ?[%€)-]?",
}


def classified(values: Sequence[Any]) -> tuple[Any, Array]:
    """Returns the cells as an Arrow array of text, and the kind of each."""
    text = pa.array(map(_written, values), pa.large_string())
    text = pc.replace_substring(pc.utf8_trim_whitespace(text), "−", "-")
    kinds = np.full(len(text), "name", object)
    left = np.arange(len(text))
    for kind, pattern in _KINDS.items():
        if left.size:
            fits = np.asarray(pc.match_substring_regex(text.take(left), f"^({pattern})$", ignore_case=True))
            kinds[left[fits]] = kind
            left = left[~fits]
    return text, kinds


def _written(value: Any) -> bytes:
    if isinstance(value, list | dict) or (isinstance(value, np.ndarray) and value.ndim):
        return b"[]"
    return b"" if value is None else str(value).encode(errors="replace")  # JSON allows half an emoji.


def as_numbers(text: Any, kinds: Array) -> Array:
    """Parses cells, or raises ValueError. A time gives its seconds since 1970, in UTC unless it has a zone."""
    present = set(kinds)
    text = pc.if_else(kinds == "missing", None, pc.utf8_ltrim(text, "+"))
    if "time" in present:
        text = pc.replace_substring_regex(pc.utf8_upper(text), r"^(.{10})$", r"\1T00:00")
        text = pc.replace_substring_regex(text, r"^(.{10}[T ][\d:.]+)$", r"\1Z")
        microseconds = text.cast(pa.timestamp("us", "UTC")).cast("int64").to_numpy(False)
        return np.asarray(microseconds / 1e6 if (microseconds % 10**6).any() else microseconds // 10**6)
    if present == {"bool"}:
        return np.asarray(text.cast("bool"))
    if "bool" in present:
        text = pc.replace_substring(pc.replace_substring(pc.utf8_lower(text), "true", "1"), "false", "0")
    dtype = "int64" if present <= {"whole", "bool"} else "float64"
    return np.asarray(pc.replace_substring(text, ",", ".").cast(dtype))


def as_array(value: Any) -> Array | None:
    """Parses a list of numbers, or of such lists of one length. Anything else gives None."""
    try:
        array = np.asarray(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        return None
    return array if array.dtype.kind in "biuf" and array.size else None
