"""Reads and writes JSON files whose fields are checked."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from raytrain.errors import InputError
from raytrain.storage.location import Location


class DamagedError(InputError):
    """Stored bytes are not what was written."""


class DamagedFileError(DamagedError):
    """One stored file or folder is damaged. `problem` continues a sentence that starts with its location."""

    def __init__(self, location: Location, problem: str, advice: str = "") -> None:
        super().__init__(f"{location} {problem} {advice}".rstrip())
        self.location = location
        self.problem = problem
        self.advice = advice

    def __reduce__(self) -> tuple[Any, ...]:
        return DamagedFileError, (self.location, self.problem, self.advice)


class Record(BaseModel):
    """The base class of every JSON file that raytrain stores."""

    # Unknown keys are ignored, so that a later release can add some without a new format version.
    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)
    newest_format: ClassVar[int] = 1
    """The highest `format` that this release reads, for a record that has that field."""

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def read(cls, location: Location) -> Self | None:
        """Returns the record in that file, or None if there is no such file."""
        content = location.read()
        if content is None:
            return None
        try:
            return cls.model_validate(cls._precheck(json.loads(content), location))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedFileError(location, "is damaged.", "Restore it from a copy.") from None

    @classmethod
    def _precheck(cls, values: dict[str, Any], location: Location) -> dict[str, Any]:
        """Checks the raw values before their fields are validated, and refuses a newer format."""
        if "format" in cls.model_fields and values["format"] > cls.newest_format:
            raise InputError(
                f"{location} has format {values['format']}, and this raytrain reads up to {cls.newest_format}. "
                "Upgrade raytrain."
            )
        return values


class SealedRecord(Record):
    """A record that carries its own checksum, as a manifest must: nothing else vouches for it."""

    def to_bytes(self) -> bytes:
        values = json.loads(self.model_dump_json())
        return json.dumps({**values, "checksum": _checksum(values)}, indent=1).encode() + b"\n"

    @classmethod
    def _precheck(cls, values: dict[str, Any], location: Location) -> dict[str, Any]:
        if values.pop("checksum") != _checksum(values):
            raise ValueError("wrong checksum")
        return super()._precheck(values, location)


def finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _checksum(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
