"""The schema of prepared images."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from raytrain.data.labels import MultiLabel
from raytrain.data.prepared.schema import Schema

Levels = tuple[float, float]
"""The values of a 16-bit or float image that become black and white."""


class Shape(NamedTuple):
    """Images are stored in this shape, with the channels last."""

    height: int
    width: int
    channels: int


@dataclass(frozen=True)
class ImageSchema(Schema):
    """This gives the shape and the classes of a set of images, and the statistics of its training split."""

    kind = "images"
    shape: Shape
    classes: list[str]
    class_counts: list[int]
    mean: list[float]
    """For each channel, on a scale of 0 to 1, as is the standard deviation."""
    deviation: list[float]
    levels: Levels | None = None
    multi_label: MultiLabel | None = None
    crop: float | None = None
    """The share of each side that is kept around an image's centre, if it is not all that fits."""

    def facts(self) -> dict[str, Any]:
        return {
            **self.shape._asdict(),
            "class_count": len(self.classes),
            "mean": self.mean,
            "deviation": self.deviation,
        }

    def summary(self) -> dict[str, Any]:
        return {"classes": self.classes, **self.shape._asdict(), "mean": self.mean, "deviation": self.deviation}

    def labels(self) -> tuple[str, list[str]]:
        return "label", self.classes

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **{key: value for key, value in asdict(self).items() if value is not None}}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ImageSchema":
        levels = tuple(values.get("levels", ())) or None
        return cls(
            Shape(*values["shape"]),
            values["classes"],
            values["class_counts"],
            values["mean"],
            values["deviation"],
            levels,
            MultiLabel.from_json(values.get("multi_label")),
            values.get("crop"),
        )
