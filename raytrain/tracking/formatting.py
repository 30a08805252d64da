"""Metrics as people read them."""

import math
import re
from collections.abc import Mapping

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BARS = " ▁▂▃▄▅▆▇█"
_FIRST = ("lr", "loss", "perplexity", "accuracy")


def printable(text: str) -> str:
    """Without the control characters by which a corpus or a file name could drive the terminal."""
    return _CONTROL.sub("\ufffd", text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def value_text(name: str, value: float) -> str:
    if not math.isfinite(value):
        return str(value)
    if "accuracy" in name or name in ("data_wait", "flop_utilisation"):
        return f"{value:.1%}"
    if name.endswith("lr") or abs(value) >= 1e9:
        return f"{value:.3g}"
    if name.endswith(("count", "_updates", "_per_second")) or abs(value) >= 1e4:
        return f"{value:,.0f}"
    return f"{value:.2f}" if name.endswith("perplexity") else f"{value:.4f}"


def metrics_text(metrics: Mapping[str, float]) -> str:
    """Names without their group, the usual ones first. Figures for single classes are too many for a line."""
    short = {name.partition("/")[2]: value for name, value in metrics.items() if "/class_accuracy/" not in name}
    names = sorted(short, key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST))
    return "  ".join(
        f"{value_text(name, short[name])} {name.removesuffix('_per_second')}/s"
        if name.endswith("_per_second")
        else f"{name} {value_text(name, short[name])}"
        for name in names
    )


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"


def plot_text(points: list[tuple[int, float]], height: int = 6) -> str:
    """A column for each point, from 0 to the highest value."""
    top = max(value for _, value in points) or 1.0
    repeat = max(1, 60 // len(points))
    levels = [round(8 * height * value / top) for _, value in points for _ in range(repeat)]
    labels = {height - 1: f"{top:.3g}", 0: "0"}
    bars = {row: "".join(_BARS[min(8, max(0, level - 8 * row))] for level in levels) for row in reversed(range(height))}
    rows = [f"{labels.get(row, ''):>9} |{bar}".rstrip() for row, bar in bars.items()]
    first, last = f"step {points[0][0]:,}", f"{points[-1][0]:,}"
    return "\n".join([*rows, f"{'':>11}{first}{last:>{len(levels) - len(first)}}"])
