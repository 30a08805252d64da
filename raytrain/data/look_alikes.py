"""Classes or categories that may be one name, typed in two ways."""

import unicodedata
from collections.abc import Callable, Iterable


def note_look_alikes(owner: str, names: Iterable[str], note: Callable[[str], None]) -> None:
    """They stay apart, because case can matter, as it does in a set of handwritten letters."""
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            note(
                f"{owner} has both {first!r} and {name!r}, which count as two names. If they are one, write it one way."
            )
            return
