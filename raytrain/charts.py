"""Draws charts as PNG files, without a display and without touching pyplot's state."""

import io
import logging
import math
from typing import Any

_COLUMNS = 3
_PANEL_INCHES = (4.8, 3.6)


def panels(count: int) -> list[Any]:
    """Returns the axes of a new figure, which share their vertical scale."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from matplotlib.figure import Figure

    columns = min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    figure = Figure((_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows), dpi=130, layout="constrained")
    axes = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for panel in axes:
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    for unused in axes[count:]:
        unused.remove()
    return axes[:count]


def literal(text: str) -> str:
    """Keeps matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


def png_of(panel: Any) -> bytes:
    """Renders the whole figure that this panel belongs to."""
    file = io.BytesIO()
    panel.figure.savefig(file, format="png")
    return file.getvalue()
