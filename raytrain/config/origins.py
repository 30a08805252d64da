"""Remembers where each setting was written, for messages."""

from dataclasses import dataclass, field

from raytrain.user_code.lifting import Lifter

Key = tuple[str, ...]


@dataclass
class Origins:
    """Remembers where each setting of a config was written, so that a message can name the file and line."""

    places: dict[Key, str] = field(default_factory=dict)
    """For each key, its `file:line`, or "command line" or "argument"."""
    spellings: dict[Key, str] = field(default_factory=dict)
    """Scalars as they were typed, so that a name such as 1.10 or 007 is not read back as a number."""
    file: str | None = None
    """The config's absolute path, or a shipped config's name."""
    folders: list[str] = field(default_factory=list)
    """The folders of the config's files, where its modules may lie."""
    lifter: Lifter = field(default_factory=Lifter)
    """Names the classes and functions that were passed as values."""

    def describe(self, key: Key, problem: str) -> str:
        """Words a problem with a key, led by the place where the key, or else the nearest section above it, stands."""
        known = key
        while known and known not in self.places:
            known = known[:-1]
        return f"{self.places.get(known, 'config')}: {'.'.join(key) or 'The config'} {problem}"
