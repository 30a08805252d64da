"""JSON files with a checked shape."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from raytrain.errors import InputError
from raytrain.storage.location import Location


class DamagedError(InputError):
    """Stored bytes are not what was written."""


class Record(BaseModel):
    # Unknown keys are ignored, so that a later release can add some without a new format version.
    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def read(cls, location: Location) -> Self | None:
        """The record in that file, or None if there is no such file."""
        if (content := location.read()) is None:
            return None
        try:
            return cls.model_validate(cls._admit(json.loads(content), location))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedError(f"{location} is damaged. Restore it from a copy.") from None

    @classmethod
    def _admit(cls, values: dict[str, Any], location: Location) -> dict[str, Any]:
        if "format" in cls.model_fields and values["format"] > (newest := cls.model_fields["format"].default):
            raise InputError(
                f"{location} has format {values['format']}, and this raytrain reads up to {newest}. Upgrade raytrain."
            )
        return values


class SealedRecord(Record):
    """A record that carries its own checksum, as a manifest must: nothing else vouches for it."""

    def to_bytes(self) -> bytes:
        values = json.loads(self.model_dump_json())
        return json.dumps({**values, "checksum": _checksum(values)}, indent=1).encode() + b"\n"

    @classmethod
    def _admit(cls, values: dict[str, Any], location: Location) -> dict[str, Any]:
        if values.pop("checksum") != _checksum(values):
            raise ValueError("wrong checksum")
        return super()._admit(values, location)


def _checksum(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
