"""A digest of bytes that can be put together from the digests of their parts, wherever the cuts are.

It reads the bytes as one number, modulo a prime (Karp and Rabin, 1987). It names data; SHA-256 guards each shard.
"""

from collections.abc import Iterable
from typing import NamedTuple

_PRIME = 0xD1B54A32D192ED038CB92BA72F3D8EEB
_STEP = 1 << 20


class Digest(NamedTuple):
    value: int = 0
    length: int = 0

    @classmethod
    def of(cls, content: memoryview) -> "Digest":
        steps = (content[start : start + _STEP] for start in range(0, len(content), _STEP))
        return cls.joined(cls(int.from_bytes(step) % _PRIME, len(step)) for step in steps)

    @classmethod
    def joined(cls, parts: Iterable["Digest"]) -> "Digest":
        value = length = 0
        for part in parts:
            value, length = (value * pow(256, part.length, _PRIME) + part.value) % _PRIME, length + part.length
        return cls(value, length)
