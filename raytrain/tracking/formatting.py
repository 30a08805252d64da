"""Formats metrics, durations and plots as text for people."""

import math
import re
from collections.abc import Mapping

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BARS = " ▁▂▃▄▅▆▇█"
_LEADING_METRICS = ("lr", "loss", "perplexity", "accuracy")


def printable(text: str) -> str:
    """Replaces the control characters by which a corpus or a file name could drive the terminal."""
    return _CONTROL.sub("\ufffd", text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def value_text(name: str, value: float) -> str:
    """Formats a metric's value in the style that its name calls for."""
    if not math.isfinite(value):
        return str(value)
    if "accuracy" in name or name in ("data_wait", "flop_utilisation"):
        return f"{value:.1%}"
    if name.endswith("lr") or abs(value) >= 1e9:
        return f"{value:.3g}"
    if name.endswith(("count", "_updates", "_spikes", "rollbacks", "_per_second")) or abs(value) >= 1e4:
        return f"{value:,.0f}"
    return f"{value:.2f}" if name.endswith("perplexity") else f"{value:.4f}"


def metrics_text(metrics: Mapping[str, float]) -> str:
    """Formats metrics on one line, the usual ones first, without their group or the accuracies of single classes."""
    values = {name.partition("/")[2]: value for name, value in metrics.items() if "/class_accuracy/" not in name}
    leading = [name for name in _LEADING_METRICS if name in values]
    parts = []
    for name in dict.fromkeys([*leading, *values]):
        text = value_text(name, values[name])
        if name.endswith("_per_second"):
            parts.append(f"{text} {name.removesuffix('_per_second')}/s")
        else:
            parts.append(f"{name} {text}")
    return "  ".join(parts)


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"


def age_text(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def size_text(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 0.9995e9 else f"{count / 1e6:.3g} MB"


def plot_text(points: list[tuple[int, float]], height: int = 6) -> str:
    """Draws a bar chart of (step, value) pairs, from 0 to the highest value."""
    top = max(value for _, value in points) or 1.0
    bar_width = max(1, 60 // len(points))
    eighths = [round(8 * height * value / top) for _, value in points]
    labels = {height - 1: f"{top:.3g}", 0: "0"}
    lines = []
    for row in reversed(range(height)):
        bars = "".join(_BARS[min(8, max(0, level - 8 * row))] * bar_width for level in eighths)
        lines.append(f"{labels.get(row, ''):>9} |{bars}".rstrip())
    first = f"step {points[0][0]:,}"
    last = f"{points[-1][0]:,}".rjust(bar_width * len(points) - len(first))
    return "\n".join([*lines, f"{'':>11}{first}{last}"])
