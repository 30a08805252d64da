"""The schema of a user's Dataset."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from raytrain.data.images.schema import ImageSchema, Shape
from raytrain.data.labels import MultiLabel
from raytrain.data.prepared.schema import Schema
from raytrain.user_dataset.samples import Field, Key, usual_label_key


@dataclass(frozen=True)
class DatasetSchema(Schema):
    """This is what is known of a user's Dataset without running it."""

    kind = "dataset"
    fields: list[Field]
    """Each tensor in a sample. Where `label_key` is set, they are instead all that a sample has beside its label."""
    classes: list[str] | None
    class_counts: list[int] | None
    is_weighted: bool
    multi_label: MultiLabel | None = None
    label_key: Key | None = None
    """Where a batch has its labels, unless that is the usual place among its tensors."""

    @property
    def label_at(self) -> Key | None:
        if self.label_key is not None:
            return self.label_key
        return usual_label_key([field["key"] for field in self.fields])

    @property
    def inputs(self) -> list[Field]:
        return [field for field in self.fields if field["key"] != self.label_at]

    def images(self) -> ImageSchema | None:
        """Describes labelled images for the built-in image tasks. The Dataset does its own normalisation."""
        if not (self.classes and self.class_counts and self.inputs) or len(self.inputs[0]["shape"]) != 3:
            return None
        channels, height, width = self.inputs[0]["shape"]
        shape = Shape(height, width, channels)
        return ImageSchema(
            shape, self.classes, self.class_counts, [0.0] * channels, [1.0] * channels, None, self.multi_label
        )

    def facts(self) -> dict[str, Any]:
        images = self.images()
        facts = images.facts() if images else {}
        if self.classes:
            facts["class_count"] = len(self.classes)
        if self.inputs and "float" in self.inputs[0]["dtype"]:
            facts["feature_count"] = math.prod(self.inputs[0]["shape"])
        return facts

    def offered(self) -> dict[str, Any]:
        return {**self.facts(), "schema": self.images() or self, "dataset_schema": self}

    def summary(self) -> dict[str, Any]:
        return {"classes": self.classes} if self.classes else {}

    def labels(self) -> tuple[str, list[str]] | None:
        return ("label", self.classes) if self.classes else None

    def weights(self) -> str | None:
        return "weight" if self.is_weighted else None

    def to_json(self) -> dict[str, Any]:
        unset = [key for key in ("multi_label", "label_key") if getattr(self, key) is None]
        return {"kind": self.kind, **{key: value for key, value in asdict(self).items() if key not in unset}}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "DatasetSchema":
        return cls(
            values["fields"],
            values["classes"],
            values["class_counts"],
            values["is_weighted"],
            MultiLabel.from_json(values.get("multi_label")),
            values.get("label_key"),
        )
