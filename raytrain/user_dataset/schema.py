"""The schema of a user's Dataset."""

from dataclasses import asdict, dataclass
from typing import Any

from raytrain.data.images.schema import ImageSchema, Shape
from raytrain.data.prepared.schema import Schema


@dataclass(frozen=True)
class DatasetSchema(Schema):
    """This is what is known of a user's Dataset without running it."""

    kind = "dataset"
    fields: list[dict[str, Any]]
    """The `key`, `dtype` and `shape` of each tensor in a sample."""
    classes: list[str] | None
    class_counts: list[int] | None
    is_weighted: bool

    def images(self) -> ImageSchema | None:
        """Describes labelled images for the built-in image tasks. The Dataset does its own normalisation."""
        if not (self.classes and self.class_counts and self.fields) or len(self.fields[0]["shape"]) != 3:
            return None
        channels, height, width = self.fields[0]["shape"]
        return ImageSchema(
            Shape(height, width, channels), self.classes, self.class_counts, [0.0] * channels, [1.0] * channels
        )

    def facts(self) -> dict[str, Any]:
        if images := self.images():
            return images.facts()
        return {"class_count": len(self.classes)} if self.classes else {}

    def offered(self) -> dict[str, Any]:
        return {**self.facts(), "schema": self.images() or self}

    def summary(self) -> dict[str, Any]:
        return {"classes": self.classes} if self.classes else {}

    def labels(self) -> tuple[str, list[str]] | None:
        return ("label", self.classes) if self.classes else None

    def weights(self) -> str | None:
        return "weight" if self.is_weighted else None

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "DatasetSchema":
        return cls(values["fields"], values["classes"], values["class_counts"], values["is_weighted"])
