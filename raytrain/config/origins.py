"""Remembers where each setting was written, for messages."""

from dataclasses import dataclass, field

from raytrain.user_code.lifting import Lifter

Key = tuple[str, ...]


@dataclass
class Origins:
    places: dict[Key, str] = field(default_factory=dict)
    spellings: dict[Key, str] = field(default_factory=dict)
    """Scalars as they were typed, so that a name such as 1.10 or 007 is not read back as a number."""
    file: str | None = None
    """The config's absolute path, or a shipped config's name."""
    folders: list[str] = field(default_factory=list)
    lifter: Lifter = field(default_factory=Lifter)
    """Names the classes and functions that were passed as values."""

    def describe(self, key: Key, problem: str) -> str:
        nearest = (self.places[key[:length]] for length in range(len(key), -1, -1) if key[:length] in self.places)
        return f"{next(nearest, 'config')}: {'.'.join(key) or 'The config'} {problem}"
