"""What a cell means, whether a file gave it a type or holds it as text."""

import json
import math
import re
import unicodedata
from typing import Any

import numpy as np

_WHOLE = re.compile(r"[-+]?(0|[1-9]\d{0,17})")
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|[1-9]\d*,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?")
_WRITTEN_NUMBER = re.compile(r"[-+(]?[$€£]?\s?\d{1,3}([,.'\s]\d{3})*([.,]\d+)?\s?[%€)-]?")
_POINT_AND_THREE_DIGITS = re.compile(r"[-+−]?[1-9]\d{0,2}\.\d{3}")
_WORDS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null"}


def parse_cell(value: Any) -> Any:
    """A number, an array of numbers, None if it is missing, or else its text."""
    if isinstance(value, str):
        text = value.strip().replace("−", "-")
        if _WHOLE.fullmatch(text):
            return int(text)
        if _DECIMAL.fullmatch(text) and not re.match(r"[-+]?0\d", text):
            return float(text)
        if _DECIMAL_COMMA.fullmatch(text):
            return float(text.replace(",", "."))
        if not text.startswith("["):
            return None if text.lower() in _MISSING else _WORDS.get(text.lower(), _tidy(value))
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return text
    if isinstance(value, list | np.ndarray):
        try:
            array = np.asarray(value)
        except ValueError:
            return str(value)
        return array if array.dtype.kind in "biuf" and array.size else str(value)
    if value is None or isinstance(value, int | float):
        return None if value != value else value
    return parse_cell(str(value))


def as_name(value: Any) -> str:
    """The same for 3, 3.0 and "3"."""
    cell = parse_cell(value)
    if cell is None:
        return value.strip() if isinstance(value, str) else ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def looks_like_a_number(text: str) -> bool:
    """As 1,234 or 15% does. Taken for names, such values would train without a complaint."""
    return bool(_WRITTEN_NUMBER.fullmatch(text)) and not text.isdigit()


def has_decimal_comma(text: str) -> bool:
    return "," in text and isinstance(parse_cell(text), float)


def may_have_thousands_point(text: str) -> bool:
    return bool(_POINT_AND_THREE_DIGITS.fullmatch(text.strip()))


def _tidy(name: str) -> str:
    """Forms that look the same are the same name."""
    return unicodedata.normalize("NFC", name.strip()).replace("\xa0", " ")
