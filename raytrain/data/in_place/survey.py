"""Counts all the shards, and gathers what they hold: the classes, the images' statistics and the damaged samples."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from raytrain.config.in_place import InPlaceSettings
from raytrain.config.section import SettingError
from raytrain.data.arrays import Array
from raytrain.data.files.sources import Files
from raytrain.data.images.classes import ClassMap, KnownClasses, given_names
from raytrain.data.images.examples import Example, Label
from raytrain.data.images.preparation import choose_shape
from raytrain.data.images.schema import ImageSchema, Shape
from raytrain.data.in_place.counting import MAX_NUMBERED_CLASSES, Counting, Findings, summarize
from raytrain.data.labels import note_look_alikes
from raytrain.data.prepared.staging import Staging
from raytrain.errors import InputError

# Counting goes on this far beyond data.skip_damaged, so that the message can usually give the whole number.
_DAMAGE_TO_REPORT = 1000
_NAMED_IN_AN_ERROR = 5
_NAMED_IN_NOTES = 100
# Two builds of a decoder may differ in a pixel, and must give one fingerprint.
_DECIMALS = 2


@dataclass
class CountedSplit:
    """These are the shards that one key of the config names, with their totals."""

    shards: list[Counting]
    pieces: list[int] = field(default_factory=list)
    """How many each shard has."""
    size: int = 0
    samples: int = 0
    images: int = 0
    damaged: int = 0
    labels: dict[Label, str] = field(default_factory=dict)
    """Each label, and where it first occurs."""


class ShardSurvey:
    """Keeps only totals, so that its memory does not grow with the samples."""

    def __init__(self, settings: InPlaceSettings, sources: Files, staging: Staging, known: KnownClasses | None) -> None:
        """`known` has a trained model's classes."""
        self._settings = settings
        self._staging = staging
        self.classes = ClassMap(given_names(settings, staging.scratch), known, settings.multi_label)
        folder = staging.store / "counted"
        self.splits = {
            split: CountedSplit([Counting(file, settings, folder) for file in files])
            for split, files in sources.items()
        }
        self._damaged: list[str] = []
        self._sizes: Counter[tuple[int, int]] = Counter()
        self._moments = np.zeros(8)
        self._has_colour = False
        self._deep_image: str | None = None
        for name, split in self.splits.items():
            results = staging.map(summarize, split.shards, f"Counting data.{name}")
            for counting, (findings, pieces, size) in zip(split.shards, results, strict=True):
                self._add(name, counting, findings)
                split.pieces.append(pieces)
                split.size += size
        self._report_damage()
        for name, split in self.splits.items():
            if not split.samples:
                raise SettingError(name, "has no samples. In a tar shard, a sample's files are named KEY.EXTENSION.")
        self.is_labelled = settings.needs_labels or not any("" in split.labels for split in self.splits.values())
        if self.is_labelled and not self.classes.names:
            # Labels that nobody has asked for must not get another split refused.
            deciding = list(self.splits.values())[: 1 if settings.needs_labels else None]
            self._fit_classes({label: place for split in deciding for label, place in split.labels.items()})

    @property
    def has_images(self) -> bool:
        return all(split.images == split.samples for split in self.splits.values())

    def coded_labels(self, counting: Counting, findings: Findings) -> Array:
        """The class of each of a shard's labels (labels,), or with several its vector (labels, classes)."""
        if not self.is_labelled:
            return np.zeros(len(findings.labels), np.int32)
        labelled = self._labelled(counting, findings)
        places = dict(reversed(labelled))
        numbers = {label: number for number, label in enumerate(places)}
        return self.classes.coded(places)[[numbers[label] for label, _ in labelled]]

    def image_schema(self, classes: list[str], counts: list[int]) -> ImageSchema:
        self.require_eight_bits()
        channels = 3 if self._has_colour else 1
        shapes = Counter({Shape(*size, channels): count for size, count in self._sizes.items()})
        shape = choose_shape(self._settings, shapes, self._staging.note)
        mean, square = (
            self._moments.reshape(2, 4)[:, slice(0, 3) if shape.channels == 3 else slice(3, 4)] / shapes.total()
        )
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        statistics = mean.round(_DECIMALS).tolist(), deviation.round(_DECIMALS).tolist()
        return ImageSchema(shape, classes, counts, *statistics, crop=self._settings.center_crop)

    def require_eight_bits(self) -> None:
        if self._deep_image:
            raise InputError(
                f"{self._deep_image} has an image of over 8 bits, whose black and white are not known. Scale it in a "
                "data.transform, or use data.kind=images."
            )

    def _add(self, name: str, counting: Counting, findings: Findings) -> None:
        split = self.splits[name]
        split.samples += findings.samples
        split.images += findings.images
        split.damaged += len(findings.damaged)
        self._damaged += (
            f"{counting.shard}, {text}" for text in findings.damaged[: _NAMED_IN_NOTES - len(self._damaged)]
        )
        if self._damage_count() > self._settings.skip_damaged + _DAMAGE_TO_REPORT:
            raise self._too_damaged(" so far")
        for label, place in self._labelled(counting, findings):
            split.labels.setdefault(label, place)
        if findings.deep_key and not self._deep_image:
            self._deep_image = f"{counting.shard}, {findings.deep_key},"
        if name == "train":
            self._sizes.update({(height, width): count for height, width, count in findings.sizes})
            self._moments += findings.moments
            self._has_colour |= findings.has_colour

    def _labelled(self, counting: Counting, findings: Findings) -> list[tuple[Label, str]]:
        """A shard's labels, by their names if it has any, and where each first occurs."""
        shard = str(counting.shard)  # Hiding its credentials takes long, and it may have thousands of labels.
        places = [f"{shard}, {key}," for key in findings.label_keys]
        examples = (
            Example(place, b"", label, findings.classes) for label, place in zip(findings.labels, places, strict=True)
        )
        return [(self.classes.label(example), example.name) for example in examples]

    def _fit_classes(self, labels: dict[Label, str]) -> None:
        """A task of the user's reads the stored numbers, so there every number up to the highest is a class."""
        numbers = [label for label in labels if isinstance(label, int) and label >= 0]
        is_numbered = len(numbers) == len(labels) and max(numbers) < MAX_NUMBERED_CLASSES
        if is_numbered and not self._settings.for_built_in_task:
            labels = dict.fromkeys(range(max(numbers)), "") | labels
        self.classes.fit(labels)
        note_look_alikes("data.train", self.classes.names, self._staging.note)

    def _damage_count(self) -> int:
        return sum(split.damaged for split in self.splits.values())

    def _report_damage(self) -> None:
        count = self._damage_count()
        if count > self._settings.skip_damaged:
            raise self._too_damaged("")
        for text in self._damaged:
            self._staging.note(f"Left out: {text}")
        if count > len(self._damaged):
            self._staging.note(f"Left out {count - len(self._damaged):,} more damaged samples.")

    def _too_damaged(self, so_far: str) -> InputError:
        count = self._damage_count()
        subject = "1 sample is" if count == 1 else f"{count:,} samples are"
        lines = [f"  {text}" for text in self._damaged[:_NAMED_IN_AN_ERROR]]
        advice = (
            f"Mend the shards, or leave such samples out with data.skip_damaged={count}{' or more' if so_far else ''}."
        )
        return InputError(
            "\n".join(
                [f"{subject} damaged{so_far}, and data.skip_damaged is {self._settings.skip_damaged}:", *lines, advice]
            )
        )
